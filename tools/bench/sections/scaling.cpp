// How time and memory grow with requests and pools.

#include <algorithm>

#include "bench/sections.h"
#include "bench/stopwatch.h"

namespace kvferry::bench {
namespace {

/// A batch's median time, and the memory that the two ranks have needed besides their pools.
struct Cost {
  Measurement time;
  double host_mb = 0;
  double gpu_mb = 0;
};

void compare_growth(Run& run, Results& results, Path path) {
  constexpr int kTimes = 10;
  constexpr size_t kMostRepeats = 7;
  const int64_t quarter = whole_pages((run.tokens(kLlama8b) + 3) / 4, kLlama8b.page_size);
  const Scenario scenario = run.scenario(kLlama8b, 4 * quarter, kTimes, path);
  const int64_t pools_bytes = 2 * scenario.pool_slots * kLlama8b.token_bytes();

  // A peak is the whole life of a process.
  run.fleet.dismiss();
  const auto gpu_free = [&] { return run.on_gpu() ? free_gpu_bytes(scenario.device) : 0; };
  const int64_t free_before = gpu_free();
  const auto cost = [&](std::string name, int requests, int64_t tokens) {
    const std::vector<Outcome> outcomes =
        run.repeat({std::vector(requests, tokens), requests}, kMostRepeats);
    std::vector<double> seconds(outcomes.size());
    std::ranges::transform(outcomes, seconds.begin(), &Outcome::seconds);
    const int64_t host_bytes = outcomes.back().peak_host_bytes - (run.on_gpu() ? 0 : pools_bytes);
    return Cost{rate_row("", scenario, requests * tokens, outcomes.back())
                    .with(std::move(name), median(seconds) * 1e3, "ms"),
                static_cast<double>(host_bytes) / 1e6,
                static_cast<double>(free_before - gpu_free() - pools_bytes) / 1e6};
  };

  run.warm_up(scenario, 4 * quarter);
  const Cost one = cost("1 request", 1, 4 * quarter);
  const Cost few = cost("4 requests", 4, quarter);
  const Cost longer = cost("10 times the tokens", 1, 4 * quarter * kTimes);
  const Cost many = cost("40 requests", 4 * kTimes, quarter);
  results.add(longer.time.beside(one.time, at_most(11)));
  results.add(many.time.beside(few.time, at_most(11)));
  const auto add_memory = [&](const char* name, double Cost::*megabytes) {
    results.add(many.time.with(name, many.*megabytes, "MB")
                    .beside(Measurement::Baseline{"before both", few.*megabytes}));
  };
  add_memory("host memory but pools", &Cost::host_mb);
  if (run.on_gpu()) add_memory("GPU memory but pools", &Cost::gpu_mb);
}

}  // namespace

void measure_scaling(Run& run, Results& results) {
  for (const Path path : run.chosen_paths({kMapped, kUcx})) {
    results.attempt([&] { compare_growth(run, results, path); });
  }
}

void measure_startup(Run& run, Results& results) {
  constexpr int kTimesLarger = 60;
  constexpr int64_t kMostSideBytes = int64_t{30} << 30;
  const int64_t side_bytes = std::min(run.machine.pool_budget_bytes(), kMostSideBytes);
  const int64_t tokens = run.settings.tokens ? run.tokens(kLlama8b, kTimesLarger)
                                             : side_bytes / kTimesLarger / kLlama8b.token_bytes();
  Scenario small = run.scenario(kLlama8b, tokens);
  small.prefill.tp = small.decode.tp = 4;
  Scenario large = small;
  large.pool_slots *= kTimesLarger;

  run.fleet.dismiss();
  const double cold_s = run.fleet.deploy(small);
  run.fleet.run({.tokens = {1}});
  const double small_s = run.fleet.deploy(small);
  const double small_connect_s = run.fleet.run({.tokens = {1}}).seconds;
  const double large_s = run.fleet.deploy(large);
  const double large_connect_s = run.fleet.run({.tokens = {1}}).seconds;
  const Outcome first = run.fleet.run({.tokens = {tokens}});
  const std::vector<Outcome> later = run.repeat({.tokens = {tokens}}, 7);

  const Measurement request = rate_row("", large, tokens, first);
  const auto add = [&](const char* name, double seconds, const char* other, double other_s,
                       std::optional<Measurement::Target> target = {}) {
    results.add(request.with(name, seconds * 1e3, "ms")
                    .beside(Measurement::Baseline{other, other_s * 1e3}, target));
  };
  results.add(request.with("ready, in new processes", cold_s * 1e3, "ms"));
  add("ready, 60 times the pages", large_s, "small pools", small_s);
  add("connected, the same", large_connect_s, "small pools", small_connect_s);
  add("first request after that", first.seconds, "later ones",
      median(joined(later, &Outcome::latency_s)), at_most(2));
  run.fleet.dismiss();
}

}  // namespace kvferry::bench
