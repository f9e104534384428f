#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kvferry/cache.h"
#include "kvferry/device.h"
#include "kvferry/export.h"
#include "kvferry/slots.h"

// Copies within one process. A destination may overlap neither itself nor, unless slot for slot,
// the source. Slots on the host that a pending transfer is receiving are not written.
//
// Staging is dense: layer, part, token, head, dim, with the layers in ascending order and the parts
// in the layout's. A negative slot leaves its token out, and the rows of the others do not shift.
//
// Caches and staging may be on the host or on one GPU. If a GPU takes part, the copy is queued on
// the stream. Slots on the host are read and checked during the call, which throws
// std::invalid_argument for any misuse and then changes nothing. Slots in GPU memory are read when
// the copy runs, which lets a CUDA graph capture it; see check_indices.

namespace kvferry {

struct CopyOptions {
  Stream stream = nullptr;
  /// The most multiprocessors to occupy. 0 leaves it to the copy.
  int max_sms = 0;
};

KVFERRY_API size_t staging_bytes(const KvCache& cache, size_t tokens);

KVFERRY_API void gather(const KvCache& cache, Slots slots, std::span<std::byte> out,
                        const CopyOptions& options = {});

KVFERRY_API void scatter(std::span<const std::byte> staging, const KvCache& cache, Slots slots,
                         const CopyOptions& options = {});

/// The caches have the same parts, layers and heads, in any layouts. They may be one cache, if no
/// slot is both read and written.
KVFERRY_API void copy(const KvCache& src, Slots src_slots, const KvCache& dst, Slots dst_slots,
                      const CopyOptions& options = {});

/// A kernel leaves out each token whose slot lies outside its buffer. Once it has run, the next
/// copy or operator on that GPU throws std::out_of_range in place of its own work. This waits for
/// the stream, and throws the same if no call has yet.
KVFERRY_API void check_indices(Device device, Stream stream = nullptr);

}  // namespace kvferry
