// What the arrangement of a cache costs: each hard case beside the easy one.

#include "bench/sections.h"
#include "bench/stopwatch.h"

namespace kvferry::bench {
namespace {

Scenario contiguous(Scenario scenario) {
  scenario.prefill.shuffled = scenario.decode.shuffled = false;
  return scenario;
}

Shape largest_to_fit(const Run& run, int64_t tokens) {
  for (const Shape& shape : {kLlama8b, kLlama70bTp8, kQwen05b}) {
    if (shape.token_bytes() * tokens <= run.machine.pool_budget_bytes()) return shape;
  }
  return kNarrow;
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

void measure_context(Run& run, Results& results) {
  constexpr int64_t kTokens = 131072;
  const int64_t tokens = run.settings.tokens.value_or(kTokens);
  const Shape shape = largest_to_fit(run, tokens);
  run.machine.require_room_for_pools(tokens * shape.token_bytes(), "lower --tokens");
  for (const Path path : run.chosen_paths({kMapped, kUcx})) {
    // Both have four senders and two receivers, each of which reads from two. In the matched case
    // every rank holds every token, of some of the layers.
    Scenario matched = run.scenario(shape, tokens, 1, path);
    Scenario interleaved = matched;
    matched.prefill.pp = interleaved.prefill.cp = 4;
    matched.decode.pp = interleaved.decode.cp = 2;
    results.attempt([&] {
      const Measurement whole = rate_row("matched", matched, tokens, run.alone(matched, tokens));
      results.add(rate_row("CP4 to CP2", interleaved, tokens, run.alone(interleaved, tokens))
                      .beside(whole, at_least(0.85)));
    });
  }
}

void measure_fragments(Run& run, Results& results) {
  constexpr int kTimesLonger = 4;
  const int64_t tokens =
      kTimesLonger * run.tokens(run.main_shape(), kTimesLonger * kRequestsInFlight);
  const Scenario standard =
      run.scenario(run.main_shape(), tokens, kRequestsInFlight, run.chosen_path(kUcx));
  const Measurement unbroken = run.rate("contiguous", contiguous(standard), tokens);
  for (const int page_size : {run.main_shape().page_size, 1}) {
    const Scenario scenario = with_page_size(standard, page_size);
    const Outcome outcome = run.sustain(scenario, tokens);
    const Measurement row = rate_row("shuffled", scenario, tokens, outcome);
    results.add(row.beside(unbroken, only_if(run.on_gpu(), at_least(0.90))));
    results.add(row.with("send returns", median(outcome.send_call_s) * 1e6, "us", at_most(1000)));
  }
}

void measure_expandable(Run& run, Results& results) {
  if (!run.on_gpu()) return results.skip("it needs a GPU");
  const int64_t tokens = run.tokens(run.main_shape());
  Scenario scenario =
      run.scenario(run.main_shape(), tokens, kRequestsPerPool, run.chosen_path(kUcx));
  // The default depends on the transport, and the pools alone are to differ.
  if (scenario.tuning.staging_bytes == 0) scenario.tuning.staging_bytes = 513 << 20;
  const Measurement plain = run.rate("cudaMalloc", scenario, tokens);
  // Left to itself, the engine must find that it cannot map these pools.
  scenario.tuning.transport = run.chosen_path().transport;
  scenario.prefill.expandable = scenario.decode.expandable = true;
  results.add(run.rate("mappings of 20 MiB", scenario, tokens).beside(plain, at_least(0.90)));
}

}  // namespace kvferry::bench
