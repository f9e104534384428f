#pragma once

#include <cstddef>

#include "gpu/device.h"

// Brings a launch's tables to the GPU. It is a kernel, because a copy engine takes several times as
// long to hand a small copy over to the kernel that follows, and longer still on a GPU that
// processes share.

namespace kvferry::kernels::cuda {

inline constexpr size_t kUploadUnitBytes = 16;

/// Loads the kernel onto the current GPU. Left to the first launch, that can wait for the whole
/// GPU.
void load_upload();

/// Both addresses are aligned to a unit, and both buffers have room for `bytes` rounded up to one.
void upload(const std::byte* pinned, std::byte* on_gpu, size_t bytes,
            const gpu::Executor& executor);

}  // namespace kvferry::kernels::cuda
