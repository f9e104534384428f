#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

#include "gpu/device.h"

namespace kvferry::kernels {

enum class Memory { kHost, kGpu, kPinned };

inline void transfer(Memory memory, void* to, const void* from, size_t bytes) {
  if (memory == Memory::kGpu) {
    gpu::memcpy_async(to, from, bytes, nullptr);
    gpu::synchronize(nullptr);
  } else {
    std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
  }
}

inline gpu::Buffer allocate(Memory memory, size_t bytes) {
  if (memory == Memory::kPinned) return gpu::Buffer::pinned(bytes);
  return gpu::Buffer::on(memory == Memory::kGpu ? Device::cuda() : Device::host(), bytes);
}

template <class Value>
gpu::Buffer upload(Memory memory, const std::vector<Value>& values) {
  gpu::Buffer buffer = allocate(memory, values.size() * sizeof(Value));
  transfer(memory, buffer.data(), values.data(), buffer.size());
  return buffer;
}

/// Random bytes in some memory, and on the host what they should be.
class Arena {
 public:
  Arena(Memory memory, size_t bytes, std::mt19937_64& random) : memory_(memory), expected_(bytes) {
    for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
      const uint64_t word = random();
      std::memcpy(&expected_[at], &word, std::min(sizeof(word), bytes - at));
    }
    buffer_ = upload(memory, expected_);
  }

  std::byte* data() const { return buffer_.data(); }
  /// The expected value of the byte at `address`, which must lie in the arena.
  std::byte& expected(const std::byte* address) {
    return expected_.at(static_cast<size_t>(address - data()));
  }

  testing::AssertionResult is_as_expected() const {
    std::vector<std::byte> actual(expected_.size());
    transfer(memory_, actual.data(), data(), actual.size());
    const auto wrong = std::mismatch(actual.begin(), actual.end(), expected_.begin()).first;
    if (wrong == actual.end()) return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << "byte " << wrong - actual.begin() << " of " << actual.size() << " is wrong";
  }

 private:
  Memory memory_;
  std::vector<std::byte> expected_;
  gpu::Buffer buffer_;
};

}  // namespace kvferry::kernels
