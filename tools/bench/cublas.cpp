// A compute-bound decode step. cuBLAS's kernels each fill a multiprocessor, as a serving engine's
// do. The library is loaded only here, so that the program runs without it.

#include <cublas_v2.h>
#include <dlfcn.h>

#include <memory>
#include <stdexcept>

#include "bench/decode_step.h"

namespace kvferry::bench {
namespace {

// The three products of each of llama3-8b's 32 feed-forward blocks, for a batch of 512.
constexpr int kBatch = 512;
constexpr int kInputs = 4096;
constexpr int kOutputs = 14336;
constexpr size_t kProducts = 96;
constexpr size_t kBf16Bytes = 2;
constexpr size_t kWorkspaceBytes = size_t{32} << 20;

/// cuBLAS overloads the name in C++.
using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*,
                              cudaDataType, int, const void*, void*, cudaDataType, int,
                              cublasComputeType_t, cublasGemmAlgo_t);

template <typename Call>
Call* find_call(const char* name) {
  const std::string file = "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR);
  void* const library = dlopen(file.c_str(), RTLD_LAZY);
  if (library == nullptr) throw std::runtime_error(file + " is not on the library path");
  void* const call = dlsym(library, name);
  if (call == nullptr) throw std::runtime_error(file + " lacks " + name);
  return reinterpret_cast<Call*>(call);
}

void check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error("cuBLAS error " + std::to_string(status) + " while " + doing);
}

}  // namespace

std::optional<std::string> cublas_obstacle() {
  try {
    find_call<GemmEx>("cublasGemmEx");
    return std::nullopt;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

std::function<void()> matrix_products(std::span<const std::byte> weights, Stream stream) {
  const gpu::Buffer workspace = gpu::Buffer::on(gpu::current(), kWorkspaceBytes);
  const gpu::Buffer output = gpu::Buffer::on(gpu::current(), kBf16Bytes * kBatch * kOutputs);
  cublasHandle_t created = nullptr;
  check(find_call<decltype(cublasCreate_v2)>("cublasCreate_v2")(&created), "starting");
  const std::shared_ptr<cublasContext> handle(
      created, find_call<decltype(cublasDestroy_v2)>("cublasDestroy_v2"));
  check(find_call<decltype(cublasSetStream_v2)>("cublasSetStream_v2")(created, stream),
        "choosing a stream");
  // With none, a graph would have nodes that allocate.
  check(find_call<decltype(cublasSetWorkspace_v2)>("cublasSetWorkspace_v2")(
            created, workspace.data(), workspace.size()),
        "taking its workspace");

  return [weights, workspace, output, handle, multiply = find_call<GemmEx>("cublasGemmEx")] {
    constexpr size_t kMatrixBytes = kBf16Bytes * kInputs * kOutputs;
    const std::byte* const input = weights.last(kBf16Bytes * kBatch * kInputs).data();
    const float one = 1;
    const float zero = 0;
    for (size_t product = 0; product < kProducts; ++product) {
      const std::byte* const matrix =
          &weights[product % (weights.size() / kMatrixBytes) * kMatrixBytes];
      check(multiply(handle.get(), CUBLAS_OP_T, CUBLAS_OP_N, kOutputs, kBatch, kInputs, &one,
                     matrix, CUDA_R_16BF, kInputs, input, CUDA_R_16BF, kInputs, &zero,
                     output.data(), CUDA_R_16BF, kOutputs, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
            "multiplying");
    }
  };
}

}  // namespace kvferry::bench
