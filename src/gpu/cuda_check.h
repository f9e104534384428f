#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "gpu/device.h"

namespace kvferry::gpu {

/// Throws CudaError, saying what was being done, unless `status` is a success.
inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  // Or the next caller of cudaGetLastError would take the error for its own.
  static_cast<void>(cudaGetLastError());
  throw CudaError(std::string("CUDA error while ") + doing + ": " + cudaGetErrorString(status));
}

/// For destructors, which can only say so. At exit the runtime may have gone first.
void report(cudaError_t status, const char* doing) noexcept;

/// Frees memory from any thread, even while another one captures a graph.
inline void release(cudaError_t (*free)(void*), void* memory) noexcept {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  report(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture mode");
  report(free(memory), "freeing memory");
  report(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture mode");
}

}  // namespace kvferry::gpu
