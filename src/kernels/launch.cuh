#pragma once

#include "kernels/cuda_check.h"

namespace kvferry::kernels::cuda {

/// Queues a kernel that takes its whole input as one parameter.
template <class Parameter>
void launch_kernel(void (*kernel)(Parameter), dim3 grid, int threads, const Parameter& parameter,
                   Stream stream) {
  void* parameters[] = {const_cast<Parameter*>(&parameter)};
  check(cudaLaunchKernel(kernel, grid, threads, parameters, 0, stream), "launching a kernel");
}

}  // namespace kvferry::kernels::cuda
