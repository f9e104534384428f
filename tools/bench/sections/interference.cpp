// What arriving requests cost the decode steps of the receiving process.

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "bench/decode_step.h"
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

/// Deploys the scenario. Returns a batch that arrives at 25 GB/s, or as fast as the path goes, and
/// a row with the latter rate.
std::pair<Batch, Measurement> pace(Run& run, const Scenario& scenario, const std::string& label) {
  const int64_t tokens = scenario.pool_slots / kRequestsPerPool;
  Batch batch = run.warm_up(scenario, tokens);
  const Measurement full = rate_row(label + "full rate", scenario, tokens, run.fleet.run(batch));
  // On the host, the step and the engine share the cores.
  const double bytes_per_s =
      std::min(kArrivingBytesPerS, full.value * 1e9 / (run.on_gpu() ? 1 : 4));
  batch.interval_s = static_cast<double>(tokens * scenario.shape.token_bytes()) / bytes_per_s;
  batch.decode_s = batch.interval_s * static_cast<double>(batch.tokens.size());
  return {batch, full};
}

/// The batch takes turns with spells in which nothing arrives, since a busy GPU's clock drifts.
void time_steps(Run& run, Results& results, const Batch& batch, const Measurement& row,
                const std::string& label, bool judged) {
  const Batch quiet{.decode_s = batch.decode_s, .step = batch.step};
  std::vector<Outcome> without;
  std::vector<Outcome> with;
  double bytes = 0;
  double spent_s = 0;
  while (spent_s < run.settings.seconds && with.size() < kMostDecodeBatches) {
    without.push_back(run.fleet.run(quiet));
    const Outcome& outcome = with.emplace_back(run.fleet.run(batch));
    bytes += static_cast<double>(outcome.payload_bytes);
    spent_s += std::max(batch.decode_s, outcome.seconds);
  }
  const StepTimes alone(joined(without, &Outcome::decode_step_s));
  const StepTimes busy(joined(with, &Outcome::decode_step_s));

  // It shows if the engine could not keep up.
  if (batch.late_s == 0) results.add(row.with(label + "arriving", bytes / spent_s / 1e9, "GB/s"));
  results.add(
      row.with(label + "mean step", busy.mean_ms, "ms")
          .beside(Measurement::Baseline{"alone", alone.mean_ms}, only_if(judged, at_most(1.03))));
  results.add(
      row.with(label + "p99 step", busy.p99_ms, "ms")
          .beside(Measurement::Baseline{"alone", alone.p99_ms}, only_if(judged, at_most(1.10))));
}

void measure_steps(Run& run, Results& results, const Scenario& scenario, Step step,
                   const std::string& label) {
  results.attempt([&] {
    auto [batch, full] = pace(run, scenario, label);
    results.add(full);
    batch.step = step;
    // The targets are for a sender that launches nothing on this GPU, as a remote one does not.
    const bool judged = scenario.prefill.on_host || full.path == "mapped/gpu";
    time_steps(run, results, batch, full, label, judged);
  });
}

Scenario arrivals(const Run& run, Path path, bool from_host) {
  const Shape shape = run.main_shape();
  const int64_t tokens = run.tokens_to_compare(shape, from_host || path.over_sockets());
  Scenario scenario = run.scenario(shape, tokens, kRequestsPerPool, path);
  scenario.prefill.on_host = from_host;
  return scenario;
}

void measure_late_sender(Run& run, Results& results, const Scenario& scenario, Step step) {
  run.fleet.deploy(scenario);
  const Measurement row = rate_row("", scenario, 1, run.fleet.run({.tokens = {1}}));
  const double late_s = run.settings.seconds;
  time_steps(run, results, {.tokens = {1}, .late_s = late_s, .decode_s = late_s, .step = step}, row,
             "sender late: ", /*judged=*/false);
}

}  // namespace

void measure_interference(Run& run, Results& results) {
  Step step = Step::kReads;
  if (run.on_gpu()) {
    if (const auto obstacle = cublas_obstacle()) {
      results.skip("matrix products, since " + *obstacle + "; these steps only read memory");
    } else {
      step = Step::kProducts;
    }
  }
  for (const Path path : run.chosen_paths({kMapped, kUcx, kNccl, kTcp})) {
    measure_steps(run, results, arrivals(run, path, /*from_host=*/false), step, "");
  }
  Scenario usual = arrivals(run, run.chosen_path(kMapped), /*from_host=*/false);
  results.attempt([&] { measure_late_sender(run, results, usual, step); });
  if (!run.on_gpu()) return;

  for (const Path path : run.chosen_paths({kMapped, kUcx, kTcp, kTls})) {
    if (path == kNccl) continue;
    measure_steps(run, results, arrivals(run, path, /*from_host=*/true), step, "from the host: ");
  }
  if (step != Step::kReads) measure_steps(run, results, usual, Step::kReads, "memory-bound: ");
  if (usual.tuning.max_sms != 0) return;
  for (const int max_sms : {4, 16}) {
    usual.tuning.max_sms = max_sms;
    measure_steps(run, results, usual, step, fmt::format("{} SMs: ", max_sms));
  }
}

}  // namespace kvferry::bench
