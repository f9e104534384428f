// The request lengths of a trace, moved back to back.

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "bench/pool.h"
#include "bench/sections.h"
#include "bench/stopwatch.h"
#include "bench/trace.h"
#include "cli/progress.h"

namespace kvferry::bench {
namespace {

/// The user's shape, or else the largest of which the longest request fits the budget for a pool.
Shape shape_for_trace(const Run& run, int64_t longest) {
  if (run.settings.model || !run.settings.shapes.empty()) return run.shapes().front();
  for (const Shape& shape : {kLlama8b, kLlama70bTp8}) {
    if (shape.token_bytes() * longest <= run.machine.pool_budget_bytes()) return shape;
  }
  return kQwen05b;
}

/// Cuts the requests, in order, into batches that fill the pool.
std::vector<Batch> pack(const std::vector<int64_t>& lengths, const Scenario& scenario) {
  std::vector<Batch> batches;
  int64_t free_slots = 0;
  for (const int64_t tokens : lengths) {
    const int64_t slots = whole_pages(tokens, scenario.shape.page_size);
    if (slots > free_slots) {
      batches.push_back({.in_flight = kRequestsInFlight});
      free_slots = scenario.pool_slots;
    }
    batches.back().tokens.push_back(tokens);
    free_slots -= slots;
  }
  return batches;
}

}  // namespace

void replay_trace(Run& run, Results& results) {
  const std::vector<int64_t> lengths =
      read_trace(run.settings.trace.value(), run.settings.requests);
  const int64_t longest = std::ranges::max(lengths);
  const int64_t total = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});

  const Shape shape = shape_for_trace(run, longest);
  const int64_t roomy = std::min(run.machine.pool_budget_bytes() / shape.token_bytes(),
                                 total + std::ssize(lengths) * shape.page_size);
  Scenario scenario = run.scenario(shape, std::max(longest, roomy));
  scenario.data = run.settings.data;
  run.machine.require_room_for_pools(
      scenario.pool_slots * shape.token_bytes(),
      fmt::format("the longest request has {} tokens, so choose a smaller --shape", longest));
  const int64_t mean = total / std::ssize(lengths);
  const Measurement::Baseline ceiling = run.ceiling(shape, mean);

  run.fleet.deploy(scenario);
  run.fleet.run({.tokens = {mean}});
  Outcome all;
  {
    cli::ProgressBar progress(std::ssize(lengths), "requests");
    for (const Batch& batch : pack(lengths, scenario)) {
      const Outcome outcome = run.fleet.run(batch);
      all.path = outcome.path;
      all.payload_bytes += outcome.payload_bytes;
      all.seconds += outcome.seconds;
      all.latency_s.insert(all.latency_s.end(), outcome.latency_s.begin(), outcome.latency_s.end());
      progress.advance(std::ssize(batch.tokens));
    }
  }

  const Measurement row =
      rate_row(fmt::format("{} requests", lengths.size()), scenario, total, all);
  results.add(row.beside(ceiling));
  results.add(row.with("p50 latency", median(all.latency_s) * 1e3, "ms"));
  results.add(row.with("p99 latency", percentile(all.latency_s, 0.99) * 1e3, "ms"));
}

}  // namespace kvferry::bench
