#pragma once

#include "gpu/cuda_check.h"

// From Hopper on, a kernel can be set up while the one before it in its stream is finishing
// (programmatic dependent launch), which is a good part of a small copy's time.

namespace kvferry::kernels::cuda {

/// Every kernel that goes through launch_kernel calls this before it touches memory.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel be set up from now on, rather than when this one ends. That one's wait
/// still lasts until this one has ended.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Loads a kernel onto the current GPU. Left to its first launch, that can wait for the whole GPU.
template <class Kernel>
cudaFuncAttributes load_kernel(Kernel kernel) {
  cudaFuncAttributes attributes{};
  gpu::check(cudaFuncGetAttributes(&attributes, kernel), "loading the kernels");
  return attributes;
}

/// Whether the code that the current GPU runs for a kernel has that wait in it.
template <class Parameter>
bool may_start_early(void (*kernel)(Parameter), Device device) {
  // Graphs have captured such launches since CUDA 12.3.
  if (CUDART_VERSION < 12030) return false;
  thread_local Device known = Device::host();
  thread_local bool waits = false;
  if (device != known) {
    waits = load_kernel(kernel).ptxVersion >= 90;
    known = device;
  }
  return waits;
}

/// Queues a kernel that takes its whole input as one parameter.
template <class Parameter>
void launch_kernel(void (*kernel)(Parameter), dim3 grid, int threads, const Parameter& parameter,
                   const gpu::Executor& executor) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid,   dim3(threads),
                                  0,      executor.stream,
                                  &early, may_start_early(kernel, executor.device) ? 1U : 0U};
  gpu::check(cudaLaunchKernelEx(&config, kernel, parameter), "launching a kernel");
}

}  // namespace kvferry::kernels::cuda
