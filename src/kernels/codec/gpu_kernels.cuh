#pragma once

#include <cstdint>

#include "kernels/codec/gpu.h"
#include "kernels/codec/warp_coder.cuh"

// Each warp takes an equal stretch of consecutive blocks. Coding takes two launches of one shape:
// the first measures the records, which tells the second where each goes and whether the chunk
// shrinks at all. So no warp ever waits for another thread block, and the packed bytes, which may
// lie across PCIe, are written once and never read.

namespace kvferry::kernels::codec::on_gpu {

inline constexpr int kMaxThreads = 1024;

extern __shared__ uint4 workspaces[];

__device__ __forceinline__ uint32_t warps_per_thread_block() { return blockDim.x / kWarpSize; }

/// Through a shuffle, the compiler knows that the whole warp agrees on it.
__device__ __forceinline__ uint32_t warp_in_thread_block() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
}

__device__ __forceinline__ uint32_t warp_in_launch() {
  return blockIdx.x * warps_per_thread_block() + warp_in_thread_block();
}

__device__ __forceinline__ Workspace own_workspace() {
  return Workspace(workspaces + warp_in_thread_block() * (Workspace::kBytes / kUnitBytes));
}

/// A warp's blocks, and the one that it is at.
struct Stretch {
  __device__ __forceinline__ Stretch(const Job& job, uint32_t blocks_per_warp)
      : index(warp_in_launch() * blocks_per_warp),
        first(index),
        end(min(first + blocks_per_warp, job.extent.blocks)) {
    if (done()) return;
    // The lanes look at every 32nd piece, and then at the 32 that follow the last one not too late.
    uint32_t found = 0;
    uint32_t stride = 1;
    while (stride * kWarpSize < job.piece_count) stride *= kWarpSize;
    for (; stride > 0; stride /= kWarpSize) {
      const uint32_t piece = found + lane_index() * stride;
      const bool reached = piece < job.piece_count && job.pieces[piece].first_block <= first;
      found += (__popc(__ballot_sync(kAllLanes, reached)) - 1) * stride;
    }
    block = {job.pieces + found, (first - job.pieces[found].first_block) * kBlockBytes};
  }

  __device__ bool done() const { return index >= end; }
  __device__ void advance() { ++index, block.advance(); }
  /// The directory moves 32 entries at a time. This lane holds the block's.
  __device__ uint32_t entry_lane() const { return (index - first) % kWarpSize; }

  uint32_t index;
  uint32_t first;
  uint32_t end;
  Block block = {};
};

/// The sum of a value from each warp, for the first warp. Once in a kernel, by all its threads.
__device__ __forceinline__ uint64_t sum_over_warps(uint64_t value) {
  __shared__ uint64_t values[kMaxThreads / kWarpSize];
  if (lane_index() == 0) values[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return 0;
  return warp_sum(lane_index() < warps_per_thread_block() ? values[lane_index()] : 0);
}

/// Adds each warp's terms to the totals. One thread of the launch then gets true, once all are in.
__device__ __forceinline__ bool is_last_to_finish(const Job& job, uint64_t checksum_terms) {
  const uint64_t sum = sum_over_warps(checksum_terms);
  if (threadIdx.x != 0) return false;
  atomicAdd(&job.totals->checksum_terms, sum);
  __threadfence();
  if (atomicAdd(&job.totals->finished_thread_blocks, 1) != gridDim.x - 1) return false;
  __threadfence();
  return true;
}

__device__ __forceinline__ uint64_t final_checksum(const Job& job) {
  return job.checksum_seed + __ldcg(&job.totals->checksum_terms);
}

static __global__ void __launch_bounds__(kMaxThreads)
    measure_blocks(const __grid_constant__ Job job, uint32_t blocks_per_warp) {
  uint32_t units = 0;
  for (Stretch at(job, blocks_per_warp); !at.done(); at.advance()) {
    const Element element = at.block.piece->element;
    BlockNote note{0, static_cast<uint8_t>(padded(at.block.bytes()) / kUnitBytes)};
    if (coding_of(element).covers(at.block.bytes())) {
      const Units block = gather(at.block, job.slots);
      note = with_coder<WarpCoder>(element, [&](auto coder) { return coder.measure(block); });
    }
    if (lane_index() == 0) job.notes[at.index] = note;
    units += note.record_units;
  }
  const uint32_t warp = warp_in_launch();
  if (lane_index() == 0) job.shares->warp_bytes[warp] = units * kUnitBytes;
  const uint64_t total = sum_over_warps(units * kUnitBytes);
  if (threadIdx.x == 0) job.shares->thread_block_bytes[blockIdx.x] = total;
}

struct Placement {
  /// Of this warp's first record.
  uint32_t offset = 0;
  uint32_t records_bytes = 0;
};

__device__ __forceinline__ Placement place_records(const Shares& shares) {
  const bool earlier = lane_index() < warp_in_thread_block();
  uint32_t before =
      earlier ? shares.warp_bytes[blockIdx.x * warps_per_thread_block() + lane_index()] : 0;
  uint32_t all = 0;
#pragma unroll 8
  for (uint32_t other = lane_index(); other < gridDim.x; other += kWarpSize) {
    const uint32_t bytes = shares.thread_block_bytes[other];
    all += bytes;
    before += other < blockIdx.x ? bytes : 0;
  }
  return {__reduce_add_sync(kAllLanes, before), __reduce_add_sync(kAllLanes, all)};
}

template <bool kMeasured>
__global__ void __launch_bounds__(kMaxThreads)
    pack_blocks(const __grid_constant__ Job job, uint32_t blocks_per_warp, std::byte* out) {
  Placement placement = kMeasured ? place_records(*job.shares) : Placement{};
  const bool coded = kMeasured && job.extent.shrinks_to(placement.records_bytes);
  auto* const directory = reinterpret_cast<uint32_t*>(out + placement.records_bytes);
  uint32_t entry = 0;
  uint64_t checksum_terms = 0;

  for (Stretch at(job, blocks_per_warp); !at.done(); at.advance()) {
    const BlockNote note = coded ? job.notes[at.index] : BlockNote{};
    const Units block = gather(at.block, job.slots);
    if (job.checksum) checksum_terms += block_term(block_sum(block), at.index);
    if (!coded) {
      write_raw(block, out + at.block.plain_offset(), at.block.bytes());
      continue;
    }

    std::byte* const record = out + placement.offset;
    const uint32_t bytes = note.record_units * kUnitBytes;
    if (bytes == padded(at.block.bytes())) {
      write_raw(block, record, bytes);
    } else {
      with_coder<WarpCoder>(at.block.piece->element, [&](auto coder) {
        coder.encode(block, note, own_workspace(), record);
      });
    }
    placement.offset += bytes;
    if (lane_index() == at.entry_lane()) entry = placement.offset;
    const bool flush = at.entry_lane() == kWarpSize - 1 || at.index + 1 == at.end;
    if (flush && lane_index() <= at.entry_lane()) {
      directory[at.index - at.entry_lane() + lane_index()] = entry;
    }
  }

  if (!is_last_to_finish(job, checksum_terms)) return;
  uint32_t bytes =
      coded ? placement.records_bytes + job.extent.directory_bytes() : job.extent.plain_bytes;
  if (job.checksum) {
    // After a directory, it is aligned only to four bytes.
    const uint64_t checksum = final_checksum(job);
    reinterpret_cast<uint32_t*>(out + bytes)[0] = checksum;
    reinterpret_cast<uint32_t*>(out + bytes)[1] = checksum >> 32;
    bytes += kChecksumBytes;
  }
  job.outcome->packed_bytes = bytes;
}

/// Reads a warp's records, and checks each against the directory before it touches one.
class RecordReader {
 public:
  __device__ RecordReader(const std::byte* packed, uint32_t records_bytes, const Stretch& at)
      : packed_(packed), records_bytes_(records_bytes) {
    if (!at.done() && at.first > 0) end_ = __ldcg(directory() + at.first - 1);
  }

  /// False if the record is malformed. Blocks must come in order.
  __device__ __forceinline__ bool read(const Stretch& at, uint32_t blocks, Units& block) {
    if (at.entry_lane() == 0 && at.index + lane_index() < at.end) {
      entry_ = __ldcg(directory() + at.index + lane_index());
    }
    const uint32_t begin = end_;
    end_ = __shfl_sync(kAllLanes, entry_, static_cast<int>(at.entry_lane()));
    if (at.index + 1 == blocks && end_ != records_bytes_) return false;

    const Element element = at.block.piece->element;
    const RecordForm form =
        record_form(coding_of(element), at.block.bytes(), begin, end_, records_bytes_);
    if (form == RecordForm::kMalformed) return false;
    if (form == RecordForm::kRaw) {
      block = read_raw(packed_ + begin, end_ - begin);
      return true;
    }
    return with_coder<WarpCoder>(element, [&](auto coder) {
      return coder.decode(packed_ + begin, end_ - begin, own_workspace(), block);
    });
  }

 private:
  __device__ const uint32_t* directory() const {
    return reinterpret_cast<const uint32_t*>(packed_ + records_bytes_);
  }

  const std::byte* packed_;
  uint32_t records_bytes_;
  uint32_t entry_ = 0;
  uint32_t end_ = 0;
};

template <bool kHasDirectory>
__global__ void __launch_bounds__(kMaxThreads)
    unpack_blocks(const __grid_constant__ Job job, uint32_t blocks_per_warp, Sections sections,
                  const std::byte* packed) {
  uint64_t checksum_terms = 0;
  Stretch at(job, blocks_per_warp);
  const auto deliver = [&](const Units& block) {
    scatter(block, at.block, job.slots);
    if (job.checksum) checksum_terms += block_term(block_sum(block), at.index);
  };

  if constexpr (kHasDirectory) {
    RecordReader reader(packed, sections.records_bytes, at);
    for (Units block; !at.done() && reader.read(at, job.extent.blocks, block); at.advance()) {
      deliver(block);
    }
    if (!at.done() && lane_index() == 0) atomicOr(&job.totals->malformed, 1);
  } else {
    for (; !at.done(); at.advance()) {
      deliver(read_raw(packed + at.block.plain_offset(), at.block.bytes()));
    }
  }

  if (!is_last_to_finish(job, checksum_terms)) return;
  Verdict verdict = Verdict::kIntact;
  if (__ldcg(&job.totals->malformed) != 0) {
    verdict = Verdict::kMalformed;
  } else if (job.checksum) {
    const auto* const sent = reinterpret_cast<const uint32_t*>(packed + sections.body_bytes);
    if ((uint64_t{sent[1]} << 32 | sent[0]) != final_checksum(job)) {
      verdict = Verdict::kWrongChecksum;
    }
  }
  job.outcome->verdict = verdict;
}

}  // namespace kvferry::kernels::codec::on_gpu
