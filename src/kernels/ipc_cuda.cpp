#include <cuda.h>
#include <cuda_runtime_api.h>

#include <bit>

#include "kernels/cuda_check.h"
#include "kernels/ipc.h"

namespace kvferry::kernels {
namespace {

/// The runtime has no such call, and linking the driver would keep machines without one out.
decltype(&cuMemGetAddressRange) find_address_range_call() {
  void* call = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion("cuMemGetAddressRange", &call, 12000, cudaEnableDefault),
        "looking up cuMemGetAddressRange");
#else
  check(cudaGetDriverEntryPoint("cuMemGetAddressRange", &call, cudaEnableDefault),
        "looking up cuMemGetAddressRange");
#endif
  if (call == nullptr) throw CudaError("the CUDA driver lacks cuMemGetAddressRange");
  return reinterpret_cast<decltype(&cuMemGetAddressRange)>(call);
}

}  // namespace

Allocation allocation_of(const void* address) {
  static const auto kAddressRange = find_address_range_call();
  CUdeviceptr base = 0;
  size_t bytes = 0;
  if (kAddressRange(&base, &bytes, std::bit_cast<CUdeviceptr>(address)) != CUDA_SUCCESS) {
    throw CudaError("the address is in no allocation that CUDA knows");
  }
  return {std::bit_cast<std::byte*>(base), bytes};
}

IpcHandle export_allocation(const Allocation& allocation) {
  cudaIpcMemHandle_t handle{};
  check(cudaIpcGetMemHandle(&handle, allocation.base), "exporting GPU memory");
  return std::bit_cast<IpcHandle>(handle);
}

Buffer import_allocation(const IpcHandle& handle) {
  void* base = nullptr;
  check(cudaIpcOpenMemHandle(&base, std::bit_cast<cudaIpcMemHandle_t>(handle),
                             cudaIpcMemLazyEnablePeerAccess),
        "mapping another process's GPU memory");
  const std::shared_ptr<std::byte> mapping(static_cast<std::byte*>(base), [](std::byte* start) {
    release(cudaIpcCloseMemHandle, start);
  });
  return {mapping, allocation_of(base).bytes};
}

}  // namespace kvferry::kernels
