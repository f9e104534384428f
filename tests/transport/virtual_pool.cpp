#include "transport/virtual_pool.h"

#include <stdexcept>

#ifdef KVFERRY_WITH_CUDA
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#endif

#include <algorithm>
#include <bit>

#include "gpu/device.h"

namespace kvferry::test {

#ifdef KVFERRY_WITH_CUDA
namespace {

constexpr size_t kMappingBytes = size_t{2} << 20;

template <typename... Parameters, typename... Args>
void call_driver(CUresult (* /*type*/)(Parameters...), const char* name, Args... args) {
  static void* const kDriver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (reinterpret_cast<CUresult (*)(Parameters...)>(dlsym(kDriver, name))(args...) !=
      CUDA_SUCCESS) {
    throw std::runtime_error(std::string(name) + " failed");
  }
}

#define KVFERRY_DRIVER(call, ...) call_driver(decltype(&(call)){}, #call, __VA_ARGS__)

}  // namespace

VirtualPool::VirtualPool(const CacheLayout& image) {
  const std::byte* end = nullptr;
  for (const Part& part : image.parts) {
    for (const auto& [layer, plane] : part.planes) {
      const auto* const start = static_cast<const std::byte*>(plane.base);
      image_ = image_ == nullptr ? start : std::min(image_, start);
      end = std::max(end, start + part.num_pages * plane.page_stride);
    }
  }
  image_bytes_ = end - image_;

  const gpu::DeviceScope scope(Device::cuda());
  CUdeviceptr base = 0;
  KVFERRY_DRIVER(cuMemAddressReserve, &base, (image_bytes_ / kMappingBytes + 1) * kMappingBytes, 0,
                 0, 0);
  base_ = std::bit_cast<std::byte*>(base);
  CacheLayout layout = image;
  layout.device = Device::cuda();
  for (Part& part : layout.parts) {
    for (auto& [layer, plane] : part.planes)
      plane.base = base_ + (static_cast<const std::byte*>(plane.base) - image_);
  }
  cache_.emplace(layout);
  remap_and_upload();
}

VirtualPool::~VirtualPool() {
  KVFERRY_DRIVER(cuMemUnmap, std::bit_cast<CUdeviceptr>(base_), mapped_bytes_);
  KVFERRY_DRIVER(cuMemAddressFree, std::bit_cast<CUdeviceptr>(base_), mapped_bytes_);
}

void VirtualPool::remap_and_upload() {
  const gpu::DeviceScope scope(Device::cuda());
  const auto base = std::bit_cast<CUdeviceptr>(base_);
  if (mapped_bytes_ > 0) KVFERRY_DRIVER(cuMemUnmap, base, mapped_bytes_);
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  for (mapped_bytes_ = 0; mapped_bytes_ <= image_bytes_; mapped_bytes_ += kMappingBytes) {
    CUmemGenericAllocationHandle memory = 0;
    KVFERRY_DRIVER(cuMemCreate, &memory, kMappingBytes, &properties, 0);
    KVFERRY_DRIVER(cuMemMap, base + mapped_bytes_, kMappingBytes, 0, memory, 0);
    KVFERRY_DRIVER(cuMemRelease, memory);
  }
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  KVFERRY_DRIVER(cuMemSetAccess, base, mapped_bytes_, &access, 1);
  gpu::memcpy_async(base_, image_, image_bytes_, nullptr);
  gpu::synchronize(nullptr);
}

#else

VirtualPool::VirtualPool(const CacheLayout& /*image*/) {
  throw std::runtime_error("built without CUDA");
}
VirtualPool::~VirtualPool() = default;
void VirtualPool::remap_and_upload() { throw std::runtime_error("built without CUDA"); }

#endif

}  // namespace kvferry::test
