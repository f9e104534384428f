#include "bench/run.h"

#include <algorithm>
#include <cmath>

#include "bench/players/player.h"
#include "bench/stopwatch.h"

namespace kvferry::bench {
namespace {

constexpr size_t kMostBatches = 9;

Outcome median_by_rate(std::vector<Outcome> outcomes) {
  std::ranges::sort(outcomes, {}, &Outcome::bytes_per_s);
  return outcomes.at((outcomes.size() - 1) / 2);
}

int64_t pool_bytes(const Shape& shape, int64_t tokens, int requests) {
  return requests * whole_pages(tokens, shape.page_size) * shape.token_bytes();
}

}  // namespace

std::vector<Shape> Run::shapes() const {
  if (settings.model) return {*settings.model};
  if (settings.shapes.empty()) return {kStandardShapes.begin(), kStandardShapes.end()};
  std::vector<Shape> chosen(settings.shapes.size());
  std::transform(settings.shapes.begin(), settings.shapes.end(), chosen.begin(), shape_named);
  return chosen;
}

Path Run::chosen_path(Path usual) const {
  const Path asked{settings.tuning.transport, settings.tuning.tcp_only, settings.tuning.tls};
  return asked == kAuto ? usual : asked;
}

std::vector<Path> Run::chosen_paths(std::vector<Path> usual) const {
  if (chosen_path() != kAuto) return {chosen_path()};
  if (!on_gpu() || nccl_obstacle()) std::erase(usual, kNccl);
  return usual;
}

int64_t Run::usual_tokens(const Shape& shape, int requests) const {
  int64_t count = kStandardTokens;
  while (count > shape.page_size &&
         pool_bytes(shape, count, requests) > machine.pool_budget_bytes())
    count /= 2;
  return settings.tokens.value_or(count);
}

int64_t Run::tokens(const Shape& shape, int requests) const {
  const int64_t count = usual_tokens(shape, requests);
  machine.require_room_for_pools(pool_bytes(shape, count, requests),
                                 "lower --tokens, or choose a smaller --shape");
  return count;
}

int64_t Run::tokens_to_compare(const Shape& shape, bool slow) const {
  return slow && !settings.tokens ? std::min(tokens(shape), kStandardTokens / 4) : tokens(shape);
}

Scenario Run::scenario(const Shape& shape, int64_t tokens, int requests,
                       std::optional<Path> path) const {
  Scenario result{.shape = shape,
                  .device = machine.device,
                  .pool_slots = requests * whole_pages(tokens, shape.page_size),
                  .prefill = {.page_size = shape.page_size},
                  .decode = {.page_size = shape.page_size},
                  .tuning = settings.tuning};
  if (path) {
    result.tuning.transport = path->transport;
    result.tuning.tcp_only = path->tcp_only;
    result.tuning.tls = path->tls;
  }
  return result;
}

std::vector<Outcome> Run::repeat(const Batch& batch, size_t most) {
  std::vector<Outcome> outcomes;
  for (double spent_s = 0; spent_s < settings.seconds && outcomes.size() < most;) {
    spent_s += std::max(outcomes.emplace_back(fleet.run(batch)).seconds, batch.decode_s);
  }
  return outcomes;
}

Batch Run::warm_up(const Scenario& scenario, int64_t tokens) {
  // Four of these touch the host's staging, and are enough for "auto" to have measured the link.
  constexpr int64_t kWarmUpBytes = 32 << 20;
  const Shape& shape = scenario.shape;
  fleet.deploy(scenario);
  fleet.run({.tokens = {1}});
  const int64_t few = std::clamp<int64_t>(kWarmUpBytes / shape.token_bytes(), 1, tokens);
  const Outcome warm = fleet.run({std::vector(kRequestsInFlight, few), kRequestsInFlight});

  const double request_s = static_cast<double>(tokens * shape.token_bytes()) / warm.bytes_per_s();
  const int64_t requests =
      std::clamp<int64_t>(std::llround(std::ceil(settings.seconds / request_s)), kRequestsInFlight,
                          scenario.pool_slots / whole_pages(tokens, shape.page_size));
  return {std::vector(requests, tokens), kRequestsInFlight};
}

Outcome Run::sustain(const Scenario& scenario, int64_t tokens) {
  Outcome outcome = median_by_rate(repeat(warm_up(scenario, tokens), kMostBatches));
  fleet.withdraw();
  return outcome;
}

Measurement Run::rate(std::string name, const Scenario& scenario, int64_t tokens) {
  return rate_row(std::move(name), scenario, tokens, sustain(scenario, tokens));
}

Outcome Run::typical(const Batch& batch) {
  fleet.run(batch);
  return median_by_rate(repeat(batch, kMostBatches));
}

Outcome Run::alone(const Scenario& scenario, int64_t tokens) {
  fleet.deploy(scenario);
  Outcome outcome = typical({.tokens = {tokens}});
  fleet.withdraw();
  return outcome;
}

double Run::bare_rate(const Scenario& scenario, int64_t tokens) {
  return alone(scenario, tokens).bytes_per_s() / 1e9;
}

Measurement::Baseline Run::ceiling(const Shape& shape, int64_t tokens) {
  const double seconds = Stopwatch(shape, tokens, machine.device).ceiling_seconds();
  const double rate = static_cast<double>(shape.token_bytes() * tokens) / seconds / 1e9;
  if (!on_gpu()) return {"memcpy", rate};
  double& best = best_ceilings[shape.token_bytes() * tokens];
  best = std::max(best, rate);
  return {"cudaMemcpyAsync", best};
}

void Run::measure_idle_ceilings() {
  if (!on_gpu() || settings.trace) return;
  for (const Shape& shape : shapes()) {
    // A count that does not fit is for the section that uses it to refuse.
    const int64_t count = usual_tokens(shape, kRequestsPerPool);
    if (count * shape.token_bytes() <= machine.pool_budget_bytes()) ceiling(shape, count);
  }
}

Scenario with_page_size(Scenario scenario, int page_size) {
  scenario.prefill.page_size = scenario.decode.page_size = page_size;
  return scenario;
}

Scenario converting(Scenario scenario) {
  scenario.prefill.values = Values::kInFp8Range;
  scenario.decode.values = Values::kFp8;
  return scenario;
}

Measurement rate_row(std::string name, const Scenario& scenario, int64_t tokens,
                     const Outcome& outcome) {
  return {.name = std::move(name),
          .shape = scenario.shape.name,
          .page_size = scenario.prefill.page_size,
          .tokens = tokens,
          .path = outcome.path,
          .value = outcome.bytes_per_s() / 1e9,
          .unit = "GB/s"};
}

std::vector<double> joined(const std::vector<Outcome>& outcomes,
                           std::vector<double> Outcome::*list) {
  std::vector<double> all;
  for (const Outcome& outcome : outcomes) {
    all.insert(all.end(), (outcome.*list).begin(), (outcome.*list).end());
  }
  return all;
}

}  // namespace kvferry::bench
