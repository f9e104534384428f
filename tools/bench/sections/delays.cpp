// How long one request keeps its callers waiting.

#include <algorithm>

#include "bench/sections.h"
#include "bench/stopwatch.h"

namespace kvferry::bench {

void measure_streaming(Run& run, Results& results) {
  constexpr int kRequests = 3;
  const int64_t tokens = run.tokens(kLlama8b, kRequests);
  const Scenario scenario = run.scenario(kLlama8b, tokens, kRequests, run.chosen_path(kTcp));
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
  constexpr int kRequests = 5;
  for (const int page_size : {kNarrow.page_size, 1}) {
    const Scenario scenario = with_page_size(run.scenario(kNarrow, kTokens, kRequests), page_size);
    run.fleet.deploy(scenario);
    run.fleet.run({.tokens = {1}});
    const Outcome outcome = run.fleet.run({.tokens = std::vector(kRequests, kTokens)});

    const Measurement row = rate_row("", scenario, kTokens, outcome);
    results.add(row.with("send", median(outcome.send_call_s) * 1e6, "us", at_most(300)));
    results.add(row.with("receive", median(outcome.receive_call_s) * 1e6, "us", at_most(300)));
  }
}

void measure_latency(Run& run, Results& results) {
  constexpr int kRequests = 25;
  constexpr size_t kMostBatches = 40;
  // Long enough for the next reservation to be in place, and for both engines to fall asleep.
  constexpr double kLeastIntervalS = 0.002;
  const int64_t tokens = std::min<int64_t>(run.tokens(kLlama8b, kRequests), 128);
  const double copy_us = Stopwatch(kLlama8b, tokens, run.machine.device).ceiling_seconds() * 1e6;
  for (const Path path : run.chosen_paths({kMapped, kUcx})) {
    const Scenario scenario = run.scenario(kLlama8b, tokens, kRequests, path);
    run.fleet.deploy(scenario);
    Batch batch{.tokens = std::vector(kRequests, tokens)};
    batch.interval_s = std::max(kLeastIntervalS, 2 * median(run.fleet.run(batch).latency_s));
    const std::vector<Outcome> outcomes = run.repeat(batch, kMostBatches);

    const std::vector<double> latency_s = joined(outcomes, &Outcome::latency_s);
    const Measurement row = rate_row("", scenario, tokens, outcomes.back());
    const auto target = only_if(run.on_gpu() && path == kMapped, at_most(250));
    results.add(row.with("p50", median(latency_s) * 1e6, "us", target));
    results.add(row.with("p99", percentile(latency_s, 0.99) * 1e6, "us"));
  }
  results.add({.name = run.on_gpu() ? "cudaMemcpyAsync alone" : "memcpy alone",
               .shape = kLlama8b.name,
               .page_size = kLlama8b.page_size,
               .tokens = tokens,
               .value = copy_us,
               .unit = "us"});
}

}  // namespace kvferry::bench
