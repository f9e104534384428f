#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/codec/chunk.h"

// What PackLauncher asks of the kernels.

namespace kvferry::kernels::codec::on_gpu {

/// The most warps in a launch that codes.
inline constexpr uint32_t kMaxWarps = 8192;

/// Where the thread blocks of a launch meet. It starts as zeros.
struct alignas(16) Totals {
  unsigned long long checksum_terms;
  uint32_t finished_thread_blocks;
  uint32_t malformed;
};

/// In pinned memory. The last thread block to finish writes it.
struct Outcome {
  uint32_t packed_bytes;
  Verdict verdict;
};

/// What measuring a block tells the pass that writes its record.
struct alignas(2) BlockNote {
  uint8_t base;
  uint8_t record_units;
};

/// What measuring tells the same warps about where their records go.
struct Shares {
  uint32_t warp_bytes[kMaxWarps];
  uint32_t thread_block_bytes[kMaxWarps];
};

/// Every pointer is one that the GPU can use.
struct Job {
  const PieceRows* pieces;
  uint32_t piece_count;
  SlotBlocks slots;
  Extent extent;
  bool checksum;
  uint64_t checksum_seed;
  Totals* totals;
  Outcome* outcome;
  /// One for each block.
  BlockNote* notes;
  Shares* shares;
};

struct Budget {
  /// 0 is all of `gpu_sms`.
  int max_sms;
  int gpu_sms;
  Stream stream;
};

/// Loads the kernels onto the current GPU. Left to the first launch, that can wait for the whole
/// GPU.
void load_kernels();

void pack(const Job& job, bool compress, std::byte* out, const Budget& budget);
void unpack(const Job& job, const Sections& sections, const std::byte* packed,
            const Budget& budget);

}  // namespace kvferry::kernels::codec::on_gpu
