#pragma once

#include <cuda_runtime_api.h>

#include <cstdio>
#include <string>

#include "kernels/device.h"

namespace kvferry::kernels {

/// Throws CudaError, saying what was being done, unless `status` is a success.
inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  // Or the next caller of cudaGetLastError would take the error for its own.
  static_cast<void>(cudaGetLastError());
  throw CudaError(std::string("CUDA error while ") + doing + ": " + cudaGetErrorString(status));
}

/// For destructors, which can only say so. At exit the runtime may have gone first.
inline void report(cudaError_t status, const char* doing) noexcept {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  if (status == cudaErrorCudartUnloading) return;
  std::fprintf(stderr, "kvferry: CUDA error while %s: %s\n", doing, cudaGetErrorString(status));
}

/// Frees memory from any thread, even while another one captures a graph.
inline void release(cudaError_t (*free)(void*), void* memory) noexcept {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  report(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture mode");
  report(free(memory), "freeing memory");
  report(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture mode");
}

}  // namespace kvferry::kernels
