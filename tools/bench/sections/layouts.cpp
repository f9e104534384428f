// What the arrangement of a cache costs: each hard case beside the easy one.

#include "bench/sections.h"
#include "bench/stopwatch.h"

namespace kvferry::bench {
namespace {

Scenario contiguous(Scenario scenario) {
  scenario.prefill.shuffled = scenario.decode.shuffled = false;
  return scenario;
}

}  // namespace

void measure_layouts(Run& run, Results& results) {
  const Path path = run.chosen_path(kUcx);
  const bool judged = run.on_gpu() && path == kUcx;
  const int64_t tokens = run.tokens(kLlama8b);
  const Scenario standard = run.scenario(kLlama8b, tokens, kRequestsPerPool, path);

  const Measurement unbroken = run.rate("contiguous", contiguous(standard), tokens);
  results.add(run.rate("shuffled", with_page_size(standard, 1), tokens)
                  .beside(unbroken, only_if(judged, at_least(0.90))));

  // Both have two senders and four receivers, each of which reads a quarter from one sender. In the
  // matched case the quarter is whole rows of half the layers, so no row is split or reordered.
  Scenario matched = standard;
  matched.prefill.tp = matched.decode.tp = matched.decode.pp = 2;
  Scenario resharded = standard;
  resharded.prefill.tp = 2;
  resharded.decode.tp = 4;
  resharded.decode.heads_first = true;
  const Measurement whole_rows = run.rate("matched", matched, tokens);
  results.add(run.rate("TP2 NHD to TP4 HND", resharded, tokens)
                  .beside(whole_rows, only_if(judged, at_least(0.85))));
}

void measure_fragments(Run& run, Results& results) {
  constexpr int kTimesLonger = 4;
  const int64_t tokens = kTimesLonger * run.tokens(kLlama8b, kTimesLonger * kRequestsInFlight);
  const Scenario standard =
      run.scenario(kLlama8b, tokens, kRequestsInFlight, run.chosen_path(kUcx));
  const Measurement unbroken = run.rate("contiguous", contiguous(standard), tokens);
  for (const int page_size : {kLlama8b.page_size, 1}) {
    const Scenario scenario = with_page_size(standard, page_size);
    const Outcome outcome = run.sustain(scenario, tokens);
    const Measurement row = rate_row("shuffled", scenario, tokens, outcome);
    results.add(row.beside(unbroken, only_if(run.on_gpu(), at_least(0.90))));
    results.add(row.with("send returns", median(outcome.send_call_s) * 1e6, "us", at_most(1000)));
  }
}

void measure_expandable(Run& run, Results& results) {
  if (!run.on_gpu()) return results.skip("it needs a GPU");
  const int64_t tokens = run.tokens(kLlama8b);
  Scenario scenario = run.scenario(kLlama8b, tokens, kRequestsPerPool, run.chosen_path(kUcx));
  // The default depends on the transport, and the pools alone are to differ.
  if (scenario.tuning.staging_bytes == 0) scenario.tuning.staging_bytes = 513 << 20;
  const Measurement plain = run.rate("cudaMalloc", scenario, tokens);
  // Left to itself, the engine must find that it cannot map these pools.
  scenario.tuning.transport = run.chosen_path().transport;
  scenario.prefill.expandable = scenario.decode.expandable = true;
  results.add(run.rate("mappings of 20 MiB", scenario, tokens).beside(plain, at_least(0.90)));
}

}  // namespace kvferry::bench
