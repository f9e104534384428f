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

/// A pool of ten requests, and the engine's copy between it and a dense buffer.
class Copies {
 public:
  Copies(const Run& run, const Shape& shape, int page_size, int64_t tokens, Values values)
      : scope_(run.machine.device),
        shape_(shape),
        device_(run.machine.device),
        max_sms_(run.settings.tuning.max_sms),
        page_size_(page_size),
        tokens_(tokens),
        paged_(shape, {.page_size = page_size, .values = values}, 0,
               kRequestsPerPool * whole_pages(tokens, page_size), device_),
        requests_(paged_.place(std::vector(kRequestsPerPool, tokens), 1)),
        stopwatch_(shape, tokens, device_) {
    if (device_.is_cuda()) launcher_.emplace(shape.layers * shape.parts, tokens);
  }

  Pool dense_pool(Values values) const {
    return {shape_, {.shuffled = false, .values = values}, 0, tokens_, device_};
  }

  // Each gives the median over the requests, in GB/s of the pool's bytes.

  double gather_rate(Pool& dense, bool to_fp8 = false) {
    const std::vector<kernels::PlanePair> pairs = pair_planes(paged_.layout(), dense.layout());
    std::vector<kernels::ConvertedPair> converted;
    converted.reserve(pairs.size());
    for (const kernels::PlanePair& pair : pairs) {
      converted.push_back(
          {pair, {core::Number::kBfloat16, core::Number::kFloat8E4m3, 1, kFp8Scale}});
    }
    kernels::RowCopy copy{.tokens = tokens_};
    if (to_fp8) {
      copy.converted = converted;
    } else {
      copy.pairs = pairs;
    }

    const SlotList in_order = dense.place({&tokens_, 1}, 0).front();
    std::vector<double> seconds(kRequestsPerPool);
    for (int i = 0; i < kRequestsPerPool; ++i) paged_.fill(i, requests_[i]);
    for (int i = 0; i < kRequestsPerPool; ++i) {
      const std::vector<int32_t> starts = first_slots(requests_[i]);
      copy.source_slots = {starts.data(), page_size_};
      seconds[i] = timed(copy);
      dense.verify(i, in_order);
    }
    return rate(seconds);
  }

  double scatter_rate(Pool& dense) {
    const std::vector<kernels::PlanePair> pairs = pair_planes(dense.layout(), paged_.layout());
    const SlotList in_order = dense.place({&tokens_, 1}, 0).front();
    std::vector<double> seconds(kRequestsPerPool);
    for (int i = 0; i < kRequestsPerPool; ++i) {
      dense.fill(kRequestsPerPool + i, in_order);
      const std::vector<int32_t> starts = first_slots(requests_[i]);
      seconds[i] = timed(
          {.pairs = pairs, .destination_slots = {starts.data(), page_size_}, .tokens = tokens_});
    }
    for (int i = 0; i < kRequestsPerPool; ++i) paged_.verify(kRequestsPerPool + i, requests_[i]);
    return rate(seconds);
  }

  Measurement row(std::string name, double gigabytes_per_s) const {
    return {std::move(name), shape_.name, page_size_, tokens_, launcher_ ? "kernel" : "one thread",
            gigabytes_per_s, "GB/s"};
  }

 private:
  /// Of each page.
  std::vector<int32_t> first_slots(const SlotList& slots) const {
    std::vector<int32_t> starts = block_table(slots, page_size_);
    for (int32_t& start : starts) start *= page_size_;
    return starts;
  }

  double timed(const kernels::RowCopy& copy) {
    return stopwatch_.seconds([&](Stream stream) {
      if (launcher_) {
        launcher_->launch(copy, max_sms_, stream);
      } else {
        kernels::copy_on_host(copy);
      }
    });
  }

  double rate(const std::vector<double>& seconds) const {
    return static_cast<double>(shape_.token_bytes() * tokens_) / median(seconds) / 1e9;
  }

  gpu::DeviceScope scope_;
  Shape shape_;
  Device device_;
  int max_sms_;
  int page_size_;
  int64_t tokens_;
  Pool paged_;
  std::vector<SlotList> requests_;
  Stopwatch stopwatch_;
  std::optional<kernels::CopyLauncher> launcher_;
};

bool has_whole_gpu(const Run& run) { return run.on_gpu() && run.settings.tuning.max_sms == 0; }

}  // namespace

void measure_copies(Run& run, Results& results) {
  const auto target = only_if(has_whole_gpu(run), at_least(0.95));
  for (const Shape& shape : run.shapes()) {
    const int64_t tokens = run.tokens(shape);
    for (const int page_size : {shape.page_size, 1}) {
      const Measurement::Baseline ceiling = run.ceiling(shape, tokens);
      Copies copies(run, shape, page_size, tokens, Values::kAnyBits);
      Pool dense = copies.dense_pool(Values::kAnyBits);
      results.add(copies.row("gather", copies.gather_rate(dense)).beside(ceiling, target));
      results.add(copies.row("scatter", copies.scatter_rate(dense)).beside(ceiling, target));
    }
  }
}

void measure_conversion(Run& run, Results& results) {
  for (const Shape& shape : run.shapes()) {
    Copies copies(run, shape, shape.page_size, run.tokens(shape), Values::kInFp8Range);
    Pool wide = copies.dense_pool(Values::kInFp8Range);
    Pool narrow = copies.dense_pool(Values::kFp8);
    const Measurement plain = copies.row("plain gather", copies.gather_rate(wide));
    results.add(copies.row("gather to FP8", copies.gather_rate(narrow, /*to_fp8=*/true))
                    .beside(plain, only_if(has_whole_gpu(run), at_least(0.85))));
  }
}

}  // namespace kvferry::bench
