#pragma once

#include <cuda_runtime_api.h>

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

}  // namespace kvferry::kernels
