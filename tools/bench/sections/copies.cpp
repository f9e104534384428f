// Gather and scatter alone, in this process.

#include "bench/pool.h"
#include "bench/sections.h"
#include "bench/stopwatch.h"
#include "kernels/copy/copy.h"

namespace kvferry::bench {
namespace {

std::vector<kernels::PlanePair> pair_planes(const CacheLayout& from, const CacheLayout& to) {
  std::vector<kernels::PlanePair> pairs;
  for (int layer = 0; layer < from.total_layers; ++layer) {
    for (size_t part = 0; part < from.parts.size(); ++part) {
      pairs.push_back({.source = from.parts[part].planes.at(layer),
                       .destination = to.parts[part].planes.at(layer),
                       .source_page_size = from.parts[part].page_size,
                       .destination_page_size = to.parts[part].page_size,
                       .head_bytes = from.parts[part].head_bytes,
                       .heads = from.parts[part].heads});
    }
  }
  return pairs;
}

struct CopySeconds {
  double gather = 0;
  double scatter = 0;
};

/// Medians over the requests that fill a pool, each copied once in either direction.
CopySeconds time_copies(const Run& run, const Shape& shape, int page_size, int64_t tokens) {
  const Device device = run.machine.device;
  const gpu::DeviceScope scope(device);
  Pool paged(shape, {.page_size = page_size}, 0, kRequestsPerPool * whole_pages(tokens, page_size),
             device);
  Pool dense(shape, {.page_size = static_cast<int>(tokens), .shuffled = false}, 0, tokens, device);
  const std::vector<SlotList> requests = paged.place(std::vector(kRequestsPerPool, tokens), 1);
  const SlotList in_order = dense.place({&tokens, 1}, 0).front();

  Stopwatch stopwatch(shape, tokens, device);
  std::optional<kernels::CopyLauncher> launcher;
  if (device.is_cuda()) launcher.emplace(shape.layers * shape.parts, tokens);
  const auto timed = [&](const kernels::RowCopy& copy) {
    return stopwatch.seconds([&](Stream stream) {
      if (launcher) {
        launcher->launch(copy, run.settings.tuning.max_sms, stream);
      } else {
        kernels::copy_on_host(copy);
      }
    });
  };

  std::vector<double> gather_s(kRequestsPerPool);
  const auto gather = pair_planes(paged.layout(), dense.layout());
  for (int i = 0; i < kRequestsPerPool; ++i) paged.fill(i, requests[i]);
  for (int i = 0; i < kRequestsPerPool; ++i) {
    gather_s[i] = timed({.pairs = gather, .source_slots = requests[i].data(), .tokens = tokens});
    dense.verify(i, in_order);
  }

  std::vector<double> scatter_s(kRequestsPerPool);
  const auto scatter = pair_planes(dense.layout(), paged.layout());
  for (int i = 0; i < kRequestsPerPool; ++i) {
    dense.fill(kRequestsPerPool + i, in_order);
    scatter_s[i] =
        timed({.pairs = scatter, .destination_slots = requests[i].data(), .tokens = tokens});
  }
  for (int i = 0; i < kRequestsPerPool; ++i) paged.verify(kRequestsPerPool + i, requests[i]);
  return {median(gather_s), median(scatter_s)};
}

}  // namespace

void measure_copies(Run& run, Results& results) {
  const auto target = only_if(run.on_gpu() && run.settings.tuning.max_sms == 0, at_least(0.85));
  for (const Shape& shape : run.shapes()) {
    const int64_t tokens = run.tokens(shape, kRequestsPerPool);
    const double gigabytes = static_cast<double>(shape.token_bytes() * tokens) / 1e9;
    for (const int page_size : {shape.page_size, 1}) {
      const CopySeconds seconds = time_copies(run, shape, page_size, tokens);
      const Measurement row{.shape = shape.name,
                            .page_size = page_size,
                            .tokens = tokens,
                            .path = run.on_gpu() ? "kernel" : "one thread"};
      const Measurement::Baseline ceiling = run.ceiling(shape, tokens);
      results.add(row.with("gather", gigabytes / seconds.gather, "GB/s").beside(ceiling, target));
      results.add(row.with("scatter", gigabytes / seconds.scatter, "GB/s").beside(ceiling, target));
    }
  }
}

}  // namespace kvferry::bench
