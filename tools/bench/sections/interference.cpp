// What arriving requests cost the decode steps of the receiving process.

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "bench/sections.h"
#include "bench/stopwatch.h"

namespace kvferry::bench {
namespace {

constexpr double kArrivingBytesPerS = 25e9;
constexpr size_t kMostDecodeBatches = 20;

struct StepTimes {
  explicit StepTimes(const std::vector<double>& seconds)
      : mean_ms(std::reduce(seconds.begin(), seconds.end()) * 1e3 /
                static_cast<double>(seconds.size())),
        p99_ms(percentile(seconds, 0.99) * 1e3) {}

  double mean_ms;
  double p99_ms;
};

/// `usual` is for the user's or the engine's own `max_sms`, which the target is for.
void measure_steps(Run& run, Results& results, const Scenario& scenario, int64_t tokens,
                   bool usual) {
  const std::string label = usual ? "" : fmt::format("{} SMs: ", scenario.tuning.max_sms);
  Batch batch = run.warm_up(scenario, tokens);
  const Measurement full = rate_row(label + "full rate", scenario, tokens, run.fleet.run(batch));
  results.add(full);

  // A host reaches nothing like a GPU's rate.
  const double bytes_per_s = run.on_gpu() ? kArrivingBytesPerS : full.value * 1e9 / 4;
  batch.interval_s = static_cast<double>(tokens * scenario.shape.token_bytes()) / bytes_per_s;
  batch.decode_s = batch.interval_s * static_cast<double>(batch.tokens.size());
  const StepTimes alone(run.fleet.run({.decode_s = batch.decode_s}).decode_step_s);
  const std::vector<Outcome> outcomes = run.repeat(batch, kMostDecodeBatches);
  const StepTimes busy(joined(outcomes, &Outcome::decode_step_s));

  // It shows if the engine could not keep up.
  const double window_s =
      std::max(batch.decode_s, std::ranges::max(outcomes, {}, &Outcome::seconds).seconds);
  results.add(full.with(label + "arriving",
                        static_cast<double>(outcomes.back().payload_bytes) / window_s / 1e9,
                        "GB/s"));
  const Measurement::Baseline mean_alone{"alone", alone.mean_ms};
  results.add(full.with(label + "mean step", busy.mean_ms, "ms")
                  .beside(mean_alone, only_if(usual && full.path == "mapped/gpu", at_most(1.03))));
  results.add(full.with(label + "p99 step", busy.p99_ms, "ms")
                  .beside(Measurement::Baseline{"alone", alone.p99_ms}));
  if (!usual) return;

  const double late_s = std::min(2 * run.settings.seconds, 1.0);
  const StepTimes waiting(
      run.fleet.run({.tokens = {tokens}, .late_s = late_s, .decode_s = late_s}).decode_step_s);
  results.add(full.with("mean step, sender late", waiting.mean_ms, "ms").beside(mean_alone));
}

}  // namespace

void measure_interference(Run& run, Results& results) {
  const int64_t tokens = run.tokens(kLlama8b);
  Scenario scenario = run.scenario(kLlama8b, tokens, kRequestsPerPool, run.chosen_path(kMapped));
  measure_steps(run, results, scenario, tokens, /*usual=*/true);
  if (!run.on_gpu() || scenario.tuning.max_sms != 0) return;
  for (const int max_sms : {2, 4, 8, 16, 32, 64, gpu::multiprocessor_count(scenario.device)}) {
    scenario.tuning.max_sms = max_sms;
    measure_steps(run, results, scenario, tokens, /*usual=*/false);
  }
}

}  // namespace kvferry::bench
