#include <bit>
#include <mutex>

#include "gpu/driver.h"
#include "gpu/ipc.h"

namespace kvferry::gpu {
namespace {

/// CUDA counts the opens of a handle, but of two threads that open it at once, one can be told that
/// it is already mapped.
std::mutex import_mutex;

}  // namespace

Allocation allocation_of(const void* address) {
  static const auto kAddressRange =
      find_driver_call<decltype(cuMemGetAddressRange)>("cuMemGetAddressRange");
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
  {
    const std::lock_guard lock(import_mutex);
    check(cudaIpcOpenMemHandle(&base, std::bit_cast<cudaIpcMemHandle_t>(handle),
                               cudaIpcMemLazyEnablePeerAccess),
          "mapping another process's GPU memory");
  }
  const std::shared_ptr<std::byte> mapping(static_cast<std::byte*>(base), [](std::byte* start) {
    release(cudaIpcCloseMemHandle, start);
  });
  return {mapping, allocation_of(base).bytes};
}

Link link_to(const std::string& address) {
  const Device own = current();
  Link link;
  check(cudaDeviceGetAttribute(&link.generation, cudaDevAttrComputeCapabilityMajor, own.cuda_index),
        "asking what the GPU is");
  if (address == pci_address(own)) return link;

  int peer = 0;
  int atomics = 0;  // which only NVLink carries between GPUs
  if (cudaDeviceGetByPCIBusId(&peer, address.c_str()) != cudaSuccess ||
      cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, own.cuda_index,
                                peer) != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
  }
  link.kind = atomics != 0 ? Link::Kind::kNvLink : Link::Kind::kPcie;
  return link;
}

}  // namespace kvferry::gpu
