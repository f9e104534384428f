// Stands in for cublas.cpp in a build without its header.

#include <stdexcept>

#include "bench/decode_step.h"

namespace kvferry::bench {

std::optional<std::string> cublas_obstacle() { return "this kvferry was built without cuBLAS"; }

std::function<void()> matrix_products(std::span<const std::byte> /*weights*/, Stream /*stream*/) {
  throw std::runtime_error(cublas_obstacle().value_or(""));
}

}  // namespace kvferry::bench
