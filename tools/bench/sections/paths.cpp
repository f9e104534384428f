// Each path on the standard shapes, beside its ceiling.

#include <fmt/core.h>

#include <algorithm>
#include <functional>

#include "bench/players/player.h"
#include "bench/sections.h"
#include "bench/stopwatch.h"

namespace kvferry::bench {
namespace {

/// A GPU copies ten requests in a few milliseconds, of which the start of the batch would be a
/// good part. So its mapped pools are larger.
int requests_per_pool(const Run& run, Path path, int64_t request_bytes) {
  constexpr int kMostRequests = 128;
  if (!run.on_gpu() || path != kMapped) return kRequestsPerPool;
  return static_cast<int>(std::clamp<int64_t>(run.machine.pool_budget_bytes() / request_bytes,
                                              kRequestsPerPool, kMostRequests));
}

/// Hands over the path's sustained rate for each shape at both page sizes.
void for_each_rate(Run& run, Path path,
                   const std::function<void(const Scenario&, const Measurement&)>& judge) {
  for (const Shape& shape : run.shapes()) {
    const int64_t tokens = run.tokens(shape);
    const int requests = requests_per_pool(run, path, tokens * shape.token_bytes());
    for (const int page_size : {shape.page_size, 1}) {
      const Scenario scenario =
          with_page_size(run.scenario(shape, tokens, requests, path), page_size);
      judge(scenario, run.rate("shuffled", scenario, tokens));
    }
  }
}

/// A yardstick whose pools are one contiguous request of llama3-8b.
Scenario one_buffer(const Run& run, Carrier carrier, Device device, int64_t tokens, Path path) {
  Scenario scenario = run.scenario(kLlama8b, tokens, 1, path);
  scenario.prefill = scenario.decode = {.shuffled = false};
  scenario.pool_slots = tokens;
  scenario.device = device;
  scenario.carrier = carrier;
  return scenario;
}

/// The rate of one contiguous buffer of up to `most_tokens` of llama3-8b.
double buffer_rate(Run& run, Carrier carrier, Device device, int64_t most_tokens = 2048) {
  const int64_t tokens = std::min(run.tokens(kLlama8b, 1), most_tokens);
  const Path path = carrier == Carrier::kUcxBuffer ? kUcxTcp : kNccl;
  return run.bare_rate(one_buffer(run, carrier, device, tokens, path), tokens);
}

/// What bare TCP carries between host buffers, by the best number of sockets. The buffers have
/// 1 GiB, which no cache holds, unless the engine's pools are smaller too.
Measurement::Baseline sockets_ceiling(Run& run, int64_t most_tokens = kStandardTokens) {
  const int64_t tokens = std::min(kRequestsPerPool * run.tokens(kLlama8b), most_tokens);
  const Scenario scenario = one_buffer(run, Carrier::kSockets, Device::host(), tokens, kTcp);
  Measurement::Baseline best;
  run.fleet.deploy(scenario);
  for (const int count : kSocketCounts) {
    const double rate = run.typical({.tokens = {tokens}, .in_flight = count}).bytes_per_s() / 1e9;
    if (rate > best.value) best = {fmt::format("{} socket{}", count, count > 1 ? "s" : ""), rate};
  }
  run.fleet.withdraw();
  return best;
}

/// Both kinds of the engine's own TCP, unless the user has asked for one way over TCP.
std::vector<Path> tcp_paths(const Run& run) {
  if (run.chosen_path().over_tcp()) return {run.chosen_path()};
  return {kTcp, kTls};
}

/// How engines that take a list of descriptors move the same pages. Their rate does not depend on
/// the number of pages, so a sample will do.
Measurement::Baseline get_per_page(Run& run, Scenario scenario, int64_t tokens) {
  constexpr int64_t kPagesPerPlane = 32;
  const int page_size = scenario.decode.page_size;
  const int64_t sample = std::min(whole_pages(tokens, page_size), kPagesPerPlane * page_size);
  scenario.pool_slots = kRequestsPerPool * sample;
  scenario.carrier = Carrier::kUcxGets;
  return {"a get per page", run.bare_rate(scenario, sample)};
}

std::optional<Measurement::Target> mapped_target(const Run& run, const Measurement& row) {
  if (run.on_gpu()) return at_least(0.90);
  if (row.page_size == 1) return std::nullopt;
  if (row.shape == kLlama8b.name) return at_least(0.60);
  return only_if(row.shape == kLlama70bTp8.name, at_least(0.35));
}

/// What a link of so many GB/s carries.
int64_t tokens_a_second(const Measurement::Baseline& link, const Shape& shape) {
  return std::max<int64_t>(static_cast<int64_t>(link.value * 1e9) / shape.token_bytes(), 1);
}

/// The rates count bf16, of which twice as much keeps the link busy for as long.
void measure_fp8_on_link(Run& run, Results& results, Path path, const Measurement::Baseline& link) {
  const Shape shape = run.shapes().front();
  const int64_t tokens = std::clamp<int64_t>(2 * tokens_a_second(link, shape) / kRequestsInFlight,
                                             1, run.tokens(shape));
  Scenario scenario = converting(run.scenario(shape, tokens, kRequestsPerPool, path));
  scenario.tuning.compression = "off";
  results.add(run.rate("to FP8", scenario, tokens).beside(link, at_least(1.9)));
  if (run.settings.data.empty()) return;
  scenario.data = run.settings.data;
  scenario.tuning.compression = "on";
  results.add(run.rate("real KV to FP8, compressed", scenario, tokens).beside(link, at_least(2.1)));
}

/// A short request is sent at several moments of the first half of four long ones.
void measure_overtaking(Run& run, Results& results, Path path, const Measurement::Baseline& link) {
  constexpr int kMoments = 5;
  constexpr int64_t kShortTokens = (64 << 10) / kNarrow.token_bytes();
  constexpr int64_t kLongTokens = (15 << 20) / kNarrow.token_bytes();
  const int64_t tokens = run.settings.tokens.value_or(
      std::min(kLongTokens, tokens_a_second(link, kNarrow) / kRequestsInFlight));
  Batch batch{std::vector(kRequestsInFlight, tokens), kRequestsInFlight + 1};
  const Scenario scenario =
      run.scenario(kNarrow, std::max(tokens, kShortTokens), batch.in_flight, path);
  run.fleet.deploy(scenario);
  run.fleet.run(batch);
  const Outcome long_ones = run.fleet.run(batch);

  batch.tokens.push_back(kShortTokens);
  std::vector<double> latency_s;
  for (int moment = 1; moment <= kMoments; ++moment) {
    batch.last_late_s = long_ones.seconds / 2 * moment / kMoments;
    latency_s.push_back(run.fleet.run(batch).latency_s.back());
  }
  const Measurement row = rate_row("", scenario, kShortTokens, long_ones);
  const auto target = only_if(link.value >= 0.125, at_most(50));
  results.add(row.with("short behind long, median", median(latency_s) * 1e3, "ms", target));
  results.add(
      row.with("short behind long, worst", std::ranges::max(latency_s) * 1e3, "ms", target));
  results.add(rate_row("", scenario, tokens, long_ones)
                  .with("the four long ones", long_ones.seconds * 1e3, "ms"));
}

}  // namespace

void measure_mapped(Run& run, Results& results) {
  for_each_rate(run, kMapped, [&](const Scenario& scenario, const Measurement& row) {
    results.add(row.beside(run.ceiling(scenario.shape, row.tokens), mapped_target(run, row)));
  });
}

void measure_blocks(Run& run, Results& results) {
  const int64_t tokens = run.tokens(kVllmBlocks);
  const auto blocks =
      static_cast<int>(whole_pages(tokens, kVllmBlocks.page_size) / kVllmBlocks.page_size);
  const Measurement::Baseline ceiling = run.ceiling(kVllmBlocks, tokens);
  Scenario scenario =
      run.scenario(kVllmBlocks, tokens,
                   requests_per_pool(run, kMapped, tokens * kVllmBlocks.token_bytes()), kMapped);
  for (const auto& [name, run_pages] : {std::pair("runs of 4", 4), {"one run", blocks}}) {
    scenario.prefill.run_pages = scenario.decode.run_pages = run_pages;
    results.add(run.rate(name, scenario, tokens).beside(ceiling));
  }
}

void measure_ucx(Run& run, Results& results) {
  std::vector<std::pair<Scenario, Measurement>> llamas;
  for_each_rate(run, kUcx, [&](const Scenario& scenario, const Measurement& row) {
    results.add(row.beside(run.ceiling(scenario.shape, row.tokens),
                           only_if(run.on_gpu() && row.shape == kLlama8b.name, at_least(0.22))));
    if (row.shape.starts_with("llama")) llamas.emplace_back(scenario, row);
  });
  for (const auto& [scenario, row] : llamas) {
    results.add(
        row.beside(get_per_page(run, scenario, row.tokens), only_if(run.on_gpu(), at_least(50))));
  }
  // UCX keeps a peer's pool mapped, and so allocated, for as long as the process lives.
  if (run.on_gpu()) run.fleet.dismiss();
}

void measure_nccl(Run& run, Results& results) {
  if (!run.on_gpu()) return results.skip("NCCL needs a GPU");
  if (const auto obstacle = nccl_obstacle()) return results.skip(*obstacle);
  Measurement::Baseline bare{"one buffer"};
  results.attempt([&] { bare.value = buffer_rate(run, Carrier::kNcclBuffer, run.machine.device); });
  for_each_rate(run, kNccl, [&](const Scenario& /*scenario*/, const Measurement& row) {
    results.add(bare.value > 0 ? row.beside(bare, at_least(0.90)) : row);
  });
}

void measure_tcp(Run& run, Results& results) {
  const bool by_ucx = run.chosen_path() == kUcxTcp;
  const Measurement::Baseline bare =
      by_ucx ? Measurement::Baseline{"one host buffer",
                                     buffer_rate(run, Carrier::kUcxBuffer, Device::host())}
             : sockets_ceiling(run);
  for (const Path path : tcp_paths(run)) {
    // From host pools, the copies take the cores that the sockets would have.
    const auto target =
        by_ucx ? at_least(0.85) : only_if(run.on_gpu(), at_least(path.tls ? 0.60 : 0.80));
    for_each_rate(run, path, [&](const Scenario& /*scenario*/, const Measurement& row) {
      results.add(row.beside(bare, target));
    });
  }
}

void measure_link(Run& run, Results& results) {
  if (!run.settings.link_gbps) {
    return results.skip(
        "it needs --link-gbps and a shaped link, which benchmarks/shaped-link makes");
  }
  const Measurement::Baseline link{fmt::format("{:g} Gb/s", *run.settings.link_gbps),
                                   *run.settings.link_gbps / 8};
  const Measurement::Baseline bare = sockets_ceiling(run, tokens_a_second(link, kLlama8b));
  for (const Path path : tcp_paths(run)) {
    for (const Shape& shape : run.shapes()) {
      const int64_t tokens = std::clamp<int64_t>(tokens_a_second(link, shape) / kRequestsInFlight,
                                                 1, run.tokens(shape));
      Scenario scenario = run.scenario(shape, tokens, kRequestsPerPool, path);
      const Measurement random = run.rate("random data", scenario, tokens);
      results.add(random.beside(link, at_least(0.95)));
      results.add(random.beside(bare));
      if (run.settings.data.empty()) continue;
      scenario.data = run.settings.data;
      results.add(run.rate("real KV", scenario, tokens).beside(link, at_least(1.25)));
    }
    measure_fp8_on_link(run, results, path, link);
    measure_overtaking(run, results, path, link);
  }
}

}  // namespace kvferry::bench
