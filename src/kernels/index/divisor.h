#pragma once

#include <bit>
#include <cstdint>

#include "kernels/portable.h"

namespace kvferry::kernels {

/// Division by a number known before the launch, as a multiplication and a shift (Granlund and
/// Montgomery). Both operands are below 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value)
      : value_(static_cast<uint32_t>(value)),
        shift_(static_cast<uint32_t>(std::bit_width(value_ - 1))),
        multiplier_(
            static_cast<uint32_t>((((uint64_t{1} << shift_) - value_) << 32) / value_ + 1)) {}

  KVFERRY_HOST_DEVICE uint32_t value() const { return value_; }

  KVFERRY_HOST_DEVICE friend uint32_t operator/(uint32_t dividend, const Divisor& divisor) {
#ifdef __CUDA_ARCH__
    const uint32_t high = __umulhi(dividend, divisor.multiplier_);
#else
    const auto high = static_cast<uint32_t>(uint64_t{dividend} * divisor.multiplier_ >> 32);
#endif
    return (high + dividend) >> divisor.shift_;
  }

  KVFERRY_HOST_DEVICE friend uint32_t operator%(uint32_t dividend, const Divisor& divisor) {
    return dividend - dividend / divisor * divisor.value_;
  }

 private:
  uint32_t value_ = 1;
  uint32_t shift_ = 0;
  uint32_t multiplier_ = 1;
};

constexpr int64_t divide_up(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

}  // namespace kvferry::kernels
