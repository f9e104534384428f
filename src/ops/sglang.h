#pragma once

#include <cstdint>

#include "ops/call_context.h"
#include "ops/listed_copy.h"

// What the two generations of SGLang's transfers share.

namespace kvferry::ops {

/// Copies the buffers with one slot of each list for each token, on at most `block_quota`
/// multiprocessors.
void transfer_by_kernel(CallContext& call, const BufferPairs& buffers, const Tensor& src_indices,
                        const Tensor& dst_indices, int64_t block_quota);

/// Reads the two lists of a direct transfer, which hold whole pages.
SlotPairs read_pairs(const CurrentStream& current_stream, const Tensor& src_indices,
                     const Tensor& dst_indices, int64_t page_size);

/// Where the run of slots starts that stands for a group of indices.
enum class RunStart : uint8_t { kAtFirstIndex, kAtItsPage };

/// Replaces each group of `page_size` indices with a run of consecutive slots.
void fill_pages(std::vector<int64_t>& indices, int64_t page_size, RunStart start);

}  // namespace kvferry::ops
