// cub::DeviceMemcpy::Batched behind a C function, as a peer for operators.py.

#include <cub/device/device_memcpy.cuh>

#include <cstdint>

/// With a null `scratch`, only sets `scratch_bytes`. Returns a cudaError_t.
extern "C" __attribute__((visibility("default"))) int cub_batched_copy(
    void* scratch, size_t* scratch_bytes, void** sources, void** destinations, uint32_t* sizes,
    uint32_t count, cudaStream_t stream) {
  return cub::DeviceMemcpy::Batched(scratch, *scratch_bytes, sources, destinations, sizes, count,
                                    stream);
}
