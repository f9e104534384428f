#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/codec/format.h"

// Packing on the CPU. Everything but its tests and benchmarks goes through pack.h.

namespace kvferry::kernels::codec {

/// Room for a tail in which every key escapes, and for a vector that runs past its end.
inline constexpr uint32_t kTailRoom = kBlockBytes + 32;

/// The work on one whole block, in one instruction set. `tail` has kTailRoom bytes. Both `encode`
/// and `decode` return the number of escapes.
struct BlockCoder {
  const char* name;
  uint64_t (*sum)(const std::byte* block);
  uint32_t (*encode)(Element element, const std::byte* block, std::byte* fixed, std::byte* tail);
  uint32_t (*decode)(Element element, const std::byte* fixed, const std::byte* tail,
                     std::byte* block);
};

const BlockCoder& portable_coder();
/// Null if this processor cannot run it.
const BlockCoder* avx2_coder();
/// Those that this processor can run, the best last.
std::span<const BlockCoder> block_coders();

int64_t pack(const Chunk& chunk, std::byte* out, const BlockCoder& coder);
Verdict unpack(const Chunk& chunk, std::span<const std::byte> packed, const BlockCoder& coder);

}  // namespace kvferry::kernels::codec
