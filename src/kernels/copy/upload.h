#pragma once

#include <cstddef>

#include "gpu/device.h"
#include "kernels/index/divisor.h"

// Brings a launch's tables to the GPU. It is a kernel, because a copy engine takes several times as
// long to hand a small copy over to the kernel that follows, and longer still on a GPU that
// processes share.

namespace kvferry::kernels::cuda {

inline constexpr size_t kUploadUnitBytes = 16;

/// Loads the kernels onto the current GPU. Left to the first launch, that can wait for the whole
/// GPU.
void load_upload();

/// Both addresses are aligned to a unit, and both buffers have room for `bytes` rounded up to one.
void upload(const std::byte* pinned, std::byte* on_gpu, size_t bytes,
            const gpu::Executor& executor);

/// Two block tables in pinned memory, of which either may be null, become a slot for each token.
struct SlotUpload {
  struct Table {
    const int32_t* starts = nullptr;
    Divisor block_tokens;
    uint32_t offset = 0;
    int32_t* on_gpu = nullptr;
  };

  Table tables[2];  // NOLINT(*-avoid-c-arrays): a kernel reads it
  uint32_t tokens = 0;
};

void upload(const SlotUpload& slots, const gpu::Executor& executor);

}  // namespace kvferry::kernels::cuda
