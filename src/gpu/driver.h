#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string>

#include "gpu/cuda_check.h"

namespace kvferry::gpu {

/// For what the runtime has no call for. Linking the driver would keep machines without one out.
template <typename Call>
Call* find_driver_call(const char* name) {
  void* call = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &call, 12000, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &call, cudaEnableDefault), name);
#endif
  if (call == nullptr) throw CudaError(std::string("the CUDA driver lacks ") + name);
  return reinterpret_cast<Call*>(call);
}

}  // namespace kvferry::gpu
