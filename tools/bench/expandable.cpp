// GPU memory as PyTorch's expandable segments lay it out.

#include <bit>
#include <string>

#include "bench/pool.h"
#include "gpu/driver.h"

namespace kvferry::bench {
namespace {

constexpr size_t kMappingBytes = size_t{20} << 20;

#define KVFERRY_DRIVER(call) gpu::find_driver_call<decltype(call)>(#call)

void check(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  throw gpu::CudaError("CUDA driver error " + std::to_string(result) + " while " + doing);
}

/// A range of addresses, of which the first `mapped` bytes have memory.
struct Segment {
  CUdeviceptr base = 0;
  size_t reserved = 0;
  size_t mapped = 0;
  decltype(&cuMemUnmap) unmap = KVFERRY_DRIVER(cuMemUnmap);
  decltype(&cuMemAddressFree) free_addresses = KVFERRY_DRIVER(cuMemAddressFree);

  Segment() = default;
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment() {
    for (size_t offset = 0; offset < mapped; offset += kMappingBytes) {
      static_cast<void>(unmap(base + offset, kMappingBytes));
    }
    if (base != 0) static_cast<void>(free_addresses(base, reserved));
  }
};

}  // namespace

gpu::Buffer expandable_buffer(Device device, size_t bytes) {
  const gpu::DeviceScope scope(device);
  const auto segment = std::make_shared<Segment>();
  segment->reserved = (bytes + kMappingBytes - 1) / kMappingBytes * kMappingBytes;
  check(KVFERRY_DRIVER(cuMemAddressReserve)(&segment->base, segment->reserved, 0, 0, 0),
        "reserving addresses");

  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device.cuda_index;
  while (segment->mapped < segment->reserved) {
    CUmemGenericAllocationHandle handle = 0;
    check(KVFERRY_DRIVER(cuMemCreate)(&handle, kMappingBytes, &properties, 0), "allocating memory");
    const CUresult result =
        KVFERRY_DRIVER(cuMemMap)(segment->base + segment->mapped, kMappingBytes, 0, handle, 0);
    if (result == CUDA_SUCCESS) segment->mapped += kMappingBytes;
    // The mapping keeps the memory.
    check(KVFERRY_DRIVER(cuMemRelease)(handle), "releasing a handle");
    check(result, "mapping memory");
  }
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(KVFERRY_DRIVER(cuMemSetAccess)(segment->base, segment->reserved, &access, 1),
        "allowing access");
  return {{segment, std::bit_cast<std::byte*>(segment->base)}, bytes};
}

}  // namespace kvferry::bench
