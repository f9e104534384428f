// GPU memory as PyTorch's expandable segments lay it out.

#include <cuda.h>
#include <dlfcn.h>

#include <bit>
#include <string>

#include "bench/pool.h"

namespace kvferry::bench {
namespace {

constexpr size_t kMappingBytes = size_t{20} << 20;

/// The runtime has none of these calls, and linking the driver would keep machines without one out.
template <typename Call, typename... Arguments>
CUresult call_driver(const char* name, Arguments... arguments) {
  static void* const kDriver = dlopen("libcuda.so.1", RTLD_LAZY);
  auto* const call = reinterpret_cast<Call*>(kDriver != nullptr ? dlsym(kDriver, name) : nullptr);
  return call != nullptr ? call(arguments...) : CUDA_ERROR_NOT_FOUND;
}

#define KVFERRY_DRIVER(call, ...) call_driver<decltype(call)>(#call, __VA_ARGS__)

void check(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  throw gpu::CudaError("CUDA driver error " + std::to_string(result) + " while " + doing);
}

/// A range of addresses, of which the first `mapped` bytes have memory.
struct Segment {
  CUdeviceptr base = 0;
  size_t reserved = 0;
  size_t mapped = 0;

  Segment() = default;
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment() {
    for (size_t offset = 0; offset < mapped; offset += kMappingBytes) {
      static_cast<void>(KVFERRY_DRIVER(cuMemUnmap, base + offset, kMappingBytes));
    }
    if (base != 0) static_cast<void>(KVFERRY_DRIVER(cuMemAddressFree, base, reserved));
  }
};

}  // namespace

gpu::Buffer expandable_buffer(Device device, size_t bytes) {
  const gpu::DeviceScope scope(device);
  const auto segment = std::make_shared<Segment>();
  segment->reserved = (bytes + kMappingBytes - 1) / kMappingBytes * kMappingBytes;
  check(KVFERRY_DRIVER(cuMemAddressReserve, &segment->base, segment->reserved, 0, 0, 0),
        "reserving addresses");

  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device.cuda_index;
  while (segment->mapped < segment->reserved) {
    CUmemGenericAllocationHandle handle = 0;
    check(KVFERRY_DRIVER(cuMemCreate, &handle, kMappingBytes, &properties, 0), "allocating memory");
    const CUresult result =
        KVFERRY_DRIVER(cuMemMap, segment->base + segment->mapped, kMappingBytes, 0, handle, 0);
    if (result == CUDA_SUCCESS) segment->mapped += kMappingBytes;
    // The mapping keeps the memory.
    check(KVFERRY_DRIVER(cuMemRelease, handle), "releasing a handle");
    check(result, "mapping memory");
  }
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(KVFERRY_DRIVER(cuMemSetAccess, segment->base, segment->reserved, &access, 1),
        "allowing access");
  return {{segment, std::bit_cast<std::byte*>(segment->base)}, bytes};
}

}  // namespace kvferry::bench
