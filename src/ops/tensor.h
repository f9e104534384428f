#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "kernels/convert/numbers.h"
#include "kernels/index/routes.h"
#include "kvferry/device.h"

namespace kvferry::ops {

/// An element type, in DLPack's terms.
struct DType {
  enum Code : uint8_t {
    kInt = 0,
    kUint = 1,
    kFloat = 2,
    kBfloat = 4,
    kFloat8E4m3 = 10,
    kFloat8E5m2 = 12,
    /// From here on, a binding may number the types that can only be copied as it likes.
    kFirstUnnamed = 128,
  };

  uint8_t code = kUint;
  uint8_t bits = 8;
  uint16_t lanes = 1;

  int64_t bytes() const { return bits * lanes / 8; }
  /// Nothing for a type that cannot be converted.
  std::optional<kernels::NumberType> element() const;
  std::string name() const;
  friend bool operator==(DType, DType) = default;
};

inline constexpr DType kUint8{DType::kUint, 8};
inline constexpr DType kInt32{DType::kInt, 32};
inline constexpr DType kInt64{DType::kInt, 64};
inline constexpr DType kUint64{DType::kUint, 64};
inline constexpr DType kFloat32{DType::kFloat, 32};

/// The stride is in bytes, and never negative.
struct Axis {
  int64_t size = 1;
  int64_t stride = 0;

  friend bool operator==(Axis, Axis) = default;
};

/// A view of an operator's argument. Errors call it by `name`, as do those about views of it.
struct Tensor {
  static constexpr int kMaxRank = 8;

  const char* name = "";
  std::byte* data = nullptr;
  Device device = Device::host();
  DType dtype = {};
  int rank = 0;
  std::array<Axis, kMaxRank> axes = {};

  /// From a framework's description, whose strides count elements.
  static Tensor of(const char* name, void* data, Device device, DType dtype, int64_t rank,
                   const int64_t* sizes, const int64_t* strides);

  int64_t size(int axis) const { return axes[axis].size; }
  int64_t stride(int axis) const { return axes[axis].stride; }
  int64_t numel() const;
  bool empty() const { return numel() == 0; }
  /// From the first byte to just past the last.
  int64_t span_bytes() const;
  std::string shape() const;

  Tensor select(int axis, int64_t index) const;
  Tensor slice(int axis, int64_t first, int64_t count) const;
  /// Makes two axes of one, whose size is `outer * inner`.
  Tensor split(int axis, int64_t outer, int64_t inner) const;
  Tensor transposed(int first, int second) const;
  /// Bytes at the same address, with other axes.
  Tensor as_bytes(std::initializer_list<Axis> byte_axes) const;

  /// Throws unless there is a size for each axis and the two agree. `kAny` agrees with all.
  /// `meaning` is the shape in words.
  void require_shape(std::initializer_list<int64_t> sizes, std::string_view meaning) const;
  void require_dtype_of(const Tensor& other) const;
  /// All elements in order. Throws unless they are int32 or int64, and evenly spaced.
  kernels::Indices as_indices() const;
};

inline constexpr int64_t kAny = -1;

std::string to_string(Device device);

/// Throws unless `least <= value <= most`. The default keeps the product of two arguments in range.
int64_t require_in_range(const char* name, int64_t value, int64_t least,
                         int64_t most = kernels::kMaxSlots);

/// For strides and offsets, which may pass 32 bits. Nothing has more address space.
inline constexpr int64_t kMaxBytes = int64_t{1} << 56;

}  // namespace kvferry::ops
