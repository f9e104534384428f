#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/codec/chunk.h"

// Packing on the CPU. Everything but its tests and benchmarks goes through pack.h.

namespace kvferry::kernels::codec {

/// Room for a tail in which every key escapes, and for a vector that runs past its end.
inline constexpr uint32_t kTailRoom = kBlockBytes + 32;

inline constexpr uint32_t kBlockLines = kBlockBytes / kLineBytes;

/// Into the second-level cache. Any address will do.
[[gnu::always_inline]] inline void prefetch(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside any object
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

/// The `line`th line of the packed bytes that will be wanted two blocks after `record`.
[[gnu::always_inline]] inline void prefetch_packed(const std::byte* record, size_t line) {
  prefetch(reinterpret_cast<uintptr_t>(record) + (2 * size_t{kBlockLines} + line) * kLineBytes);
}

/// Lines of rows that are soon to be read. An encoder fetches them one by one as it works: asked
/// for all at once, the core would stand still until most had come.
using UpcomingLines = std::array<uintptr_t, kBlockLines>;

/// The work on one whole block, in one instruction set. `tail` has kTailRoom bytes. Both `encode`
/// and `decode` return the number of escapes.
struct BlockCoder {
  const char* name;
  uint64_t (*sum)(const std::byte* block);
  uint32_t (*encode)(Element element, const std::byte* block, std::byte* fixed, std::byte* tail,
                     const UpcomingLines& upcoming);
  uint32_t (*decode)(Element element, const std::byte* fixed, const std::byte* tail,
                     std::byte* block);
  /// Copies whole lines to an aligned place without reading what they replace. It may be null.
  void (*stream)(std::byte* to, const std::byte* from, uint32_t bytes);
  /// Orders streamed lines before later stores.
  void (*fence)();
};

/// A BlockCoder's entries, from a class that has them for each element.
template <template <Element> class Coder>
uint32_t encode_with(Element element, const std::byte* block, std::byte* fixed, std::byte* tail,
                     const UpcomingLines& upcoming) {
  return with_coder<Coder>(element,
                           [&](auto coder) { return coder.encode(block, fixed, tail, upcoming); });
}

template <template <Element> class Coder>
uint32_t decode_with(Element element, const std::byte* fixed, const std::byte* tail,
                     std::byte* block) {
  return with_coder<Coder>(element, [&](auto coder) { return coder.decode(fixed, tail, block); });
}

const BlockCoder& portable_coder();
/// Null if this processor cannot run it.
const BlockCoder* avx2_coder();
/// Those that this processor can run, the best last.
std::span<const BlockCoder> block_coders();

int64_t pack(const Chunk& chunk, std::byte* out, const BlockCoder& coder);
Verdict unpack(const Chunk& chunk, std::span<const std::byte> packed, const BlockCoder& coder);

}  // namespace kvferry::kernels::codec
