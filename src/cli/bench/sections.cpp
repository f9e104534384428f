#include "cli/bench/sections.h"

#include <fmt/core.h>

#include <algorithm>

#include "cli/bench/stopwatch.h"
#include "cli/commands.h"
#include "cli/json.h"
#include "cli/output.h"

namespace kvferry::bench {

std::vector<Shape> Run::shapes() const {
  if (settings.shapes.empty()) return {kStandardShapes.begin(), kStandardShapes.end()};
  std::vector<Shape> chosen(settings.shapes.size());
  std::transform(settings.shapes.begin(), settings.shapes.end(), chosen.begin(), shape_named);
  return chosen;
}

Scenario Run::scenario(const Shape& shape, int64_t pool_slots) const {
  return {.shape = shape,
          .device = machine.device,
          .pool_slots = pool_slots,
          .prefill = {.page_size = shape.page_size},
          .decode = {.page_size = shape.page_size},
          .tuning = settings.tuning};
}

int64_t Run::tokens(const Shape& shape, int requests) const {
  const auto pool_bytes = [&](int64_t count) {
    return requests * whole_pages(count, shape.page_size) * shape.token_bytes();
  };
  int64_t count = kStandardTokens;
  while (count > shape.page_size && pool_bytes(count) > machine.pool_budget_bytes()) count /= 2;
  count = settings.tokens.value_or(count);
  machine.require_room_for_pools(pool_bytes(count), "lower --tokens, or choose a smaller --shape");
  return count;
}

Measurement::Baseline measure_ceiling(const Shape& shape, int64_t tokens, Device device) {
  const double seconds = Stopwatch(shape, tokens, device).ceiling_seconds();
  return {device.is_cuda() ? "cudaMemcpyAsync" : "memcpy",
          static_cast<double>(shape.token_bytes() * tokens) / seconds / 1e9};
}

}  // namespace kvferry::bench

namespace kvferry::cli {

void run_bench(const bench::Settings& settings) {
  std::vector<bench::Section> sections;
  for (const bench::Section& section : bench::kSections) {
    const auto& chosen = settings.sections;
    if (chosen.empty() || std::find(chosen.begin(), chosen.end(), section.name) != chosen.end()) {
      sections.push_back(section);
    }
  }
  if (settings.trace) sections = {bench::kTraceSection};

  bench::Run run{settings, bench::Machine::probe(settings.device)};
  bench::Results results(run.machine, settings.json ? stderr : stdout);
  for (const bench::Section& section : sections) {
    results.begin_section(section.name, section.title);
    try {
      section.measure(run, results);
      run.fleet.withdraw();
    } catch (const std::exception& error) {
      results.add_error(error.what());
    }
  }
  if (settings.json) write(stdout, to_json(results) + '\n');
  if (!results.errors().empty()) throw std::runtime_error(results.errors().front());
  write(settings.json ? stderr : stdout, "\nEvery byte was verified.\n");
}

}  // namespace kvferry::cli
