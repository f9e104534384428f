// How long one request keeps its callers waiting.

#include <algorithm>

#include "bench/sections.h"
#include "bench/stopwatch.h"

namespace kvferry::bench {
namespace {

void time_hand_overs(Run& run, Results& results, const Scenario& scenario, const Batch& batch,
                     bool after_sleep) {
  constexpr size_t kMostLatencyBatches = 40;
  const std::vector<Outcome> outcomes = run.repeat(batch, kMostLatencyBatches);
  const std::vector<double> latency_s = joined(outcomes, &Outcome::latency_s);
  double cpu_s = 0;
  for (const Outcome& outcome : outcomes) cpu_s += outcome.cpu_s;

  const Measurement row = rate_row("", scenario, batch.tokens.front(), outcomes.back());
  const bool judged = row.path == "mapped/gpu" && !after_sleep;
  const bool named = batch.names_sender;
  const std::string label = after_sleep ? ", named, asleep" : named ? ", sender named" : "";
  results.add(row.with("p50" + label, median(latency_s) * 1e6, "us",
                       only_if(judged, at_most(named ? 150 : 300))));
  results.add(row.with("p99" + label, percentile(latency_s, 0.99) * 1e6, "us",
                       only_if(judged && named, at_most(400))));
  results.add(
      row.with("CPU time" + label, cpu_s / static_cast<double>(latency_s.size()) * 1e6, "us"));
}

}  // namespace

void measure_streaming(Run& run, Results& results) {
  constexpr int kRequests = 3;
  const Shape shape = run.main_shape();
  const int64_t tokens = run.tokens(shape, kRequests);
  const Scenario scenario = run.scenario(shape, tokens, kRequests, run.chosen_path(kTcp));
  run.fleet.deploy(scenario);
  run.fleet.run({.tokens = {tokens}});

  Batch batch{.tokens = std::vector(kRequests, tokens)};
  const double unstreamed_s = median(run.fleet.run(batch).latency_s);
  batch.prefill_s = 1.5 * unstreamed_s;
  const Outcome streamed = run.fleet.run(batch);
  results.add(rate_row("", scenario, tokens, streamed)
                  .with("last push to DONE", median(streamed.tail_s) * 1e3, "ms")
                  .beside(Measurement::Baseline{"unstreamed", unstreamed_s * 1e3},
                          only_if(run.chosen_path(kTcp).over_tcp(), at_most(0.10))));
}

void measure_calls(Run& run, Results& results) {
  constexpr int64_t kTokens = 32768;
  constexpr int kRequests = 11;
  for (const int page_size : {kNarrow.page_size, 1}) {
    const Scenario scenario = with_page_size(run.scenario(kNarrow, kTokens, kRequests), page_size);
    run.fleet.deploy(scenario);
    run.fleet.run({.tokens = {1}});
    const Outcome outcome = run.fleet.run({.tokens = std::vector(kRequests, kTokens)});

    const Measurement row = rate_row("", scenario, kTokens, outcome);
    const Measurement::Target target = at_most(page_size > 1 ? 25 : 300);
    results.add(row.with("send", median(outcome.send_call_s) * 1e6, "us", target));
    results.add(row.with("receive", median(outcome.receive_call_s) * 1e6, "us", target));
  }
}

void measure_latency(Run& run, Results& results) {
  constexpr int kRequests = 25;
  // Long enough for the next reservation to be in place; and for both nodes to fall asleep after
  // it.
  constexpr double kLeastIntervalS = 0.002;
  constexpr double kSleepS = 0.004;
  const Shape shape = run.main_shape();
  const int64_t tokens = std::min<int64_t>(run.tokens(shape, kRequests), 128);
  const double copy_us = Stopwatch(shape, tokens, run.machine.device).ceiling_seconds() * 1e6;
  for (const Path path : run.chosen_paths({kMapped, kUcx})) {
    const Scenario scenario = run.scenario(shape, tokens, kRequests, path);
    run.fleet.deploy(scenario);
    Batch batch{.tokens = std::vector(kRequests, tokens)};
    batch.interval_s = std::max(kLeastIntervalS, 2 * median(run.fleet.run(batch).latency_s));
    for (const bool named : {false, true}) {
      batch.names_sender = named;
      time_hand_overs(run, results, scenario, batch, /*after_sleep=*/false);
    }
    batch.interval_s += kSleepS;
    if (run.on_gpu()) time_hand_overs(run, results, scenario, batch, /*after_sleep=*/true);
  }
  results.add({.name = run.on_gpu() ? "cudaMemcpyAsync alone" : "memcpy alone",
               .shape = shape.name,
               .page_size = shape.page_size,
               .tokens = tokens,
               .value = copy_us,
               .unit = "us"});
}

}  // namespace kvferry::bench
