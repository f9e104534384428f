#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <map>
#include <mutex>

#include "gpu/cuda_check.h"
#include "gpu/scratch.h"

namespace kvferry::gpu {
namespace {

/// The default pool gives everything back at each synchronisation, and its settings belong to the
/// host program. These live as long as the process.
cudaMemPool_t pool_of(Device device) {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const std::scoped_lock lock(mutex);
  cudaMemPool_t& pool = pools[device.cuda_index];
  if (pool != nullptr) return pool;

  const cudaMemPoolProps properties{.allocType = cudaMemAllocationTypePinned,
                                    .location = {cudaMemLocationTypeDevice, device.cuda_index}};
  check(cudaMemPoolCreate(&pool, &properties), "creating a memory pool");
  uint64_t kept_bytes = uint64_t{64} << 20;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
        "creating a memory pool");
  return pool;
}

using GetAttributes = decltype(&cuPointerGetAttributes);

/// Null until someone else has loaded the driver.
GetAttributes pointer_query() {
  static std::atomic<GetAttributes> query = nullptr;
  if (query == nullptr) {
    if (void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
      query = reinterpret_cast<GetAttributes>(dlsym(driver, "cuPointerGetAttributes"));
    }
  }
  return query;
}

}  // namespace

Scratch::Scratch(int64_t bytes, const Executor& executor) {
  if (bytes == 0) return;
  void* memory = nullptr;
  check(cudaMallocFromPoolAsync(&memory, static_cast<size_t>(bytes), pool_of(executor.device),
                                executor.stream),
        "allocating scratch memory");
  memory_ = {static_cast<std::byte*>(memory), [stream = executor.stream](std::byte* start) {
               // It fails only in a broken stream, whose next synchronisation says so.
               if (cudaFreeAsync(start, stream) != cudaSuccess) cudaGetLastError();
             }};
}

Device device_holding(const void* address) {
  const GetAttributes query = pointer_query();
  if (query == nullptr) return Device::host();
  unsigned type = 0;
  int index = 0;
  CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                 CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void* answers[] = {&type, &index};
  // A driver that has not been started refuses, and then no memory is a GPU's.
  const bool known =
      query(2, asked, answers, reinterpret_cast<CUdeviceptr>(address)) == CUDA_SUCCESS;
  return known && type == CU_MEMORYTYPE_DEVICE ? Device::cuda(index) : Device::host();
}

}  // namespace kvferry::gpu
