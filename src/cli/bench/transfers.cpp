// The sections that move requests between processes.

#include "cli/bench/pool.h"
#include "cli/bench/sections.h"
#include "cli/bench/stopwatch.h"

namespace kvferry::bench {
namespace {

/// A scenario whose pools hold ten requests.
Scenario standard_scenario(const Run& run, const Shape& shape, int64_t tokens) {
  return run.scenario(shape, kRequestsPerPool * whole_pages(tokens, shape.page_size));
}

Scenario with_page_size(Scenario scenario, int page_size) {
  scenario.prefill.page_size = scenario.decode.page_size = page_size;
  return scenario;
}

Measurement row_for(std::string name, const Scenario& scenario, int64_t tokens) {
  return {.name = std::move(name),
          .shape = scenario.shape.name,
          .page_size = scenario.prefill.page_size,
          .tokens = tokens};
}

/// The targets for rates are set for a GPU's own path.
bool rate_targets_apply(const Run& run) {
  return run.machine.device.is_cuda() && !run.settings.tuning.tcp_only;
}

/// The median rate of up to seven batches, each of which rewrites the whole decode pool.
Measurement sustained(Run& run, std::string name, const Scenario& scenario, int64_t tokens) {
  constexpr size_t kMaxBatches = 7;
  constexpr double kEnoughS = 1;
  run.fleet.deploy(scenario);
  // Connects the ranks and touches their staging.
  run.fleet.run({std::vector(kRequestsInFlight, tokens), kRequestsInFlight});

  Measurement row = row_for(std::move(name), scenario, tokens);
  std::vector<double> rates;
  for (double spent_s = 0; spent_s < kEnoughS && rates.size() < kMaxBatches;) {
    const Outcome outcome =
        run.fleet.run({std::vector(kRequestsPerPool, tokens), kRequestsInFlight});
    rates.push_back(outcome.bytes_per_s() / 1e9);
    spent_s += outcome.seconds;
    row.path = outcome.path;
  }
  run.fleet.withdraw();
  row.value = median(rates);
  row.unit = "GB/s";
  return row;
}

}  // namespace

void measure_transfers(Run& run, Results& results) {
  for (const Shape& shape : run.shapes()) {
    const int64_t tokens = run.tokens(shape, kRequestsPerPool);
    for (const int page_size : {shape.page_size, 1}) {
      const Scenario scenario = with_page_size(standard_scenario(run, shape, tokens), page_size);
      Measurement row = sustained(run, "shuffled", scenario, tokens);
      row.baseline = measure_ceiling(shape, tokens, scenario.device);
      if (rate_targets_apply(run) && shape.name == kLlama8b.name) row.target = at_least(0.18);
      results.add(row);
    }
  }
}

void measure_layouts(Run& run, Results& results) {
  const int64_t tokens = run.tokens(kLlama8b, kRequestsPerPool);
  const auto compare = [&](const Measurement& easy, Measurement hard, double target) {
    hard.baseline = {easy.name, easy.value};
    if (rate_targets_apply(run)) hard.target = at_least(target);
    results.add(hard);
  };
  const Scenario standard = standard_scenario(run, kLlama8b, tokens);

  Scenario contiguous = standard;
  contiguous.prefill.shuffled = contiguous.decode.shuffled = false;
  const Measurement unbroken = sustained(run, "contiguous", contiguous, tokens);
  compare(unbroken, sustained(run, "shuffled", with_page_size(standard, 1), tokens), 0.90);

  // Both have two senders and four receivers, each of which reads a quarter from one sender. In the
  // matched case the quarter is whole rows of half the layers, so no row is split or reordered.
  Scenario matched = standard;
  matched.prefill.tp = matched.decode.tp = matched.decode.pp = 2;
  Scenario resharded = standard;
  resharded.prefill.tp = 2;
  resharded.decode.tp = 4;
  resharded.decode.heads_first = true;
  const Measurement whole_rows = sustained(run, "matched", matched, tokens);
  compare(whole_rows, sustained(run, "TP2 NHD to TP4 HND", resharded, tokens), 0.85);
}

void measure_streaming(Run& run, Results& results) {
  constexpr int kRequests = 3;
  const int64_t tokens = run.tokens(kLlama8b, kRequests);
  Scenario scenario = run.scenario(kLlama8b, kRequests * whole_pages(tokens, kLlama8b.page_size));
  scenario.tuning.tcp_only = true;
  run.fleet.deploy(scenario);
  run.fleet.run({.tokens = {tokens}});

  Batch batch{.tokens = std::vector(kRequests, tokens)};
  const double unstreamed_s = median(run.fleet.run(batch).latency_s);
  batch.prefill_s = 1.5 * unstreamed_s;
  const Outcome streamed = run.fleet.run(batch);

  Measurement row = row_for("last push to DONE", scenario, tokens);
  row.path = streamed.path;
  row.value = median(streamed.tail_s) * 1e3;
  row.unit = "ms";
  row.baseline = {"unstreamed", unstreamed_s * 1e3};
  row.target = at_most(0.10);
  results.add(row);
}

void measure_calls(Run& run, Results& results) {
  constexpr int64_t kTokens = 32768;
  for (const int page_size : {kNarrow.page_size, 1}) {
    const Scenario scenario = with_page_size(standard_scenario(run, kNarrow, kTokens), page_size);
    run.fleet.deploy(scenario);
    run.fleet.run({.tokens = {kTokens}});
    const Outcome outcome = run.fleet.run({.tokens = std::vector(kRequestsPerPool, kTokens)});

    Measurement row = row_for("send", scenario, kTokens);
    row.path = outcome.path;
    row.unit = "us";
    row.target = at_most(300);
    row.value = median(outcome.send_call_s) * 1e6;
    results.add(row);
    row.name = "receive";
    row.value = median(outcome.receive_call_s) * 1e6;
    results.add(row);
  }
}

}  // namespace kvferry::bench
