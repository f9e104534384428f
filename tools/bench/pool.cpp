#include "bench/pool.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <system_error>

#include "base/text.h"

namespace kvferry::bench {

std::vector<int32_t> block_table(const SlotList& slots, int page_size) {
  std::vector<int32_t> pages;
  for (size_t token = 0; token < slots.size(); token += page_size) {
    pages.push_back(slots[token] / page_size);
  }
  return pages;
}

std::vector<uint64_t> read_sample(const std::string& path) {
  // Less would repeat so often that misplaced rows could pass.
  constexpr size_t kLeastBytes = size_t{64} << 10;
  constexpr size_t kMostBytes = size_t{256} << 20;
  std::ifstream file(path, std::ios::binary);
  std::vector<uint64_t> words;
  for (uint64_t word = 0; words.size() * sizeof word < kMostBytes &&
                          file.read(reinterpret_cast<char*>(&word), sizeof word);) {
    words.push_back(word);
  }
  if (!file.is_open() || file.bad()) {
    throw std::system_error(errno, std::generic_category(), "cannot read " + quote(path));
  }
  if (words.size() * sizeof(uint64_t) < kLeastBytes) {
    throw std::runtime_error(quote(path) + " is too short: give 64 KiB of bf16 KV or more");
  }
  return words;
}

Pool::Pool(const Shape& shape, const Side& side, int rank, int64_t num_slots, Device device)
    : shape_(shape), side_(side), rank_(rank), device_(device) {
  const int layers = shape.layers / side.pp;
  const int heads = shape.heads / side.tp;
  const int64_t pages = whole_pages(num_slots, side.page_size * side.cp) / side.page_size / side.cp;
  const gpu::DeviceScope scope(device);
  const size_t size = pages * side.page_size * layers * shape.parts * heads * head_bytes();
  memory_ = side.expandable ? expandable_buffer(device, size) : gpu::Buffer::on(device, size);
  array_ = {.words = memory_.data(),
            .first_layer = rank / side.tp % side.pp * layers,
            .layers = layers,
            .parts = shape.parts,
            .first_head = rank % side.tp * heads,
            .heads = heads,
            .head_words = shape.head_bytes / static_cast<int>(sizeof(uint64_t)),
            .page_size = side.page_size,
            .pages = pages,
            .heads_first = side.heads_first,
            .values = side.values};
  if (device.is_cuda()) {
    gpu_slots_ = gpu::Buffer::on(device, pages * side.page_size * side.cp * sizeof(int32_t));
    gpu_count_ = gpu::Buffer::on(device, sizeof(uint64_t));
    stream_.emplace();
  } else {
    // A serving engine's pool is resident: page faults are no part of a transfer.
    std::memset(memory_.data(), 0, memory_.size());
  }
}

CacheLayout Pool::layout() const {
  const int64_t head_bytes = this->head_bytes();
  const bool fp8 = side_.values == Values::kFp8;
  Plane plane{.page_stride = head_bytes * array_.heads * side_.page_size,
              .token_stride = side_.heads_first ? head_bytes : head_bytes * array_.heads,
              .head_stride = side_.heads_first ? head_bytes * side_.page_size : head_bytes};
  CacheLayout layout{.device = device_,
                     .tp_rank = rank_ % side_.tp,
                     .tp_size = side_.tp,
                     .total_layers = shape_.layers,
                     .owner = std::make_shared<gpu::Buffer>(memory_),
                     .cp_rank = cp_rank(),
                     .cp_size = side_.cp};
  const auto names = shape_.parts == 1 ? std::vector{"latent"} : std::vector{"k", "v"};
  for (const char* name : names) {
    layout.parts.push_back({.name = name,
                            .dtype = fp8 ? "float8_e4m3fn" : "bfloat16",
                            .head_bytes = head_bytes,
                            .heads = array_.heads,
                            .total_heads = shape_.heads,
                            .page_size = side_.page_size,
                            .num_pages = array_.pages});
    if (fp8) layout.parts.back().scales = {kFp8Scale};
  }
  std::byte* next = memory_.data();
  for (int layer = 0; layer < array_.layers; ++layer) {
    for (Part& part : layout.parts) {
      plane.base = next;
      part.planes[array_.first_layer + layer] = plane;
      next += array_.pages * plane.page_stride;
    }
  }
  return layout;
}

void Pool::use_sample(std::span<const uint64_t> words) {
  const gpu::DeviceScope scope(device_);
  sample_ = gpu::Buffer::on(device_, words.size_bytes());
  if (stream_) {
    gpu::memcpy_async(sample_.data(), words.data(), words.size_bytes(), stream_->get());
    gpu::synchronize(stream_->get());
  } else {
    std::memcpy(sample_.data(), words.data(), words.size_bytes());
  }
}

std::vector<SlotList> Pool::place(std::span<const int64_t> tokens, uint64_t seed) const {
  std::vector<int32_t> pages(array_.pages);
  std::iota(pages.begin(), pages.end(), 0);
  if (side_.shuffled) {
    const int run = side_.run_pages;
    std::vector<int32_t> runs(pages.begin(), pages.begin() + array_.pages / run);
    std::shuffle(runs.begin(), runs.end(), std::mt19937_64(seed));
    for (int page = 0; page < std::ssize(runs) * run; ++page) {
      pages[page] = runs[page / run] * run + page % run;
    }
  }

  const int page_size = side_.page_size;
  std::vector<SlotList> lists;
  int64_t first_page = 0;
  for (const int64_t count : tokens) {
    SlotList& slots = lists.emplace_back(count, -1);
    int held = 0;
    for (int token = cp_rank(); token < count; token += side_.cp, ++held) {
      slots[token] = pages.at(first_page + held / page_size) * page_size + held % page_size;
    }
    first_page += whole_pages(held, page_size) / page_size;
  }
  return lists;
}

void Pool::fill(uint64_t request, const SlotList& slots) { sweep(Sweep::kFill, request, slots); }

void Pool::verify(uint64_t request, const SlotList& slots) {
  const uint64_t wrong = sweep(Sweep::kCountWrongWords, request, slots);
  if (wrong == 0) return;
  const int64_t words = std::ranges::count_if(slots, [](int32_t slot) { return slot >= 0; }) *
                        array_.layers * array_.parts * array_.heads * array_.head_words;
  throw std::runtime_error("wrong data in request " + std::to_string(request) + ": " +
                           std::to_string(wrong) + " of " + std::to_string(words) +
                           " words differ from those sent");
}

uint64_t Pool::sweep(Sweep kind, uint64_t request, const SlotList& slots) {
  const SampleRing ring{reinterpret_cast<const uint64_t*>(sample_.data()),
                        sample_.size() / shape_.head_bytes, shape_.heads};
  Pattern pattern{array_, slots.data(), static_cast<int>(slots.size()), request, ring};
  uint64_t wrong = 0;
  if (!stream_) {
    sweep_on_host(pattern, kind == Sweep::kFill ? nullptr : &wrong);
    return wrong;
  }
  const gpu::DeviceScope scope(device_);
  Stream stream = stream_->get();
  auto* count = reinterpret_cast<uint64_t*>(gpu_count_.data());
  pattern.slots = reinterpret_cast<const int32_t*>(gpu_slots_.data());
  gpu::memcpy_async(gpu_slots_.data(), slots.data(), slots.size() * sizeof(int32_t), stream);
  gpu::memcpy_async(count, &wrong, sizeof wrong, stream);
  sweep_on_gpu(pattern, kind == Sweep::kFill ? nullptr : count, stream);
  gpu::memcpy_async(&wrong, count, sizeof wrong, stream);
  gpu::synchronize(stream);
  return wrong;
}

gpu::Buffer random_bytes(const Shape& shape, int64_t tokens, Device device, Values values) {
  Pool pool(shape, {.shuffled = false, .values = values}, 0, tokens, device);
  pool.fill(0, pool.place({&tokens, 1}, 0).front());
  return pool.memory();
}

}  // namespace kvferry::bench
