#pragma once

/// Marks what both back ends compile.
#ifdef __CUDACC__
#define KVFERRY_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define KVFERRY_HOST_DEVICE inline
#endif
