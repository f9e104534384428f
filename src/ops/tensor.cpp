#include "ops/tensor.h"

#include <algorithm>

#include "base/require.h"

namespace kvferry::ops {
namespace {

struct KnownType {
  DType dtype;
  const char* name;
  std::optional<kernels::NumberType> element;
};

constexpr KnownType kKnownTypes[] = {
    {kUint8, "uint8", kernels::NumberType::kUint8},
    {{DType::kInt, 8}, "int8", kernels::NumberType::kInt8},
    {{DType::kInt, 16}, "int16", kernels::NumberType::kInt16},
    {kInt32, "int32", kernels::NumberType::kInt32},
    {kInt64, "int64", kernels::NumberType::kInt64},
    {kUint64, "uint64", std::nullopt},
    {{DType::kFloat8E4m3, 8}, "float8_e4m3fn", kernels::NumberType::kFloat8E4m3},
    {{DType::kFloat8E5m2, 8}, "float8_e5m2", kernels::NumberType::kFloat8E5m2},
    {{DType::kFloat, 16}, "float16", kernels::NumberType::kFloat16},
    {{DType::kBfloat, 16}, "bfloat16", kernels::NumberType::kBfloat16},
    {kFloat32, "float32", kernels::NumberType::kFloat32},
    {{DType::kFloat, 64}, "float64", kernels::NumberType::kFloat64},
};

const KnownType* find_type(DType dtype) {
  const auto* found = std::find_if(std::begin(kKnownTypes), std::end(kKnownTypes),
                                   [&](const KnownType& known) { return known.dtype == dtype; });
  return found == std::end(kKnownTypes) ? nullptr : found;
}

}  // namespace

std::optional<kernels::NumberType> DType::element() const {
  const KnownType* known = find_type(*this);
  return known != nullptr ? known->element : std::nullopt;
}

std::string DType::name() const {
  const KnownType* known = find_type(*this);
  return known != nullptr ? known->name : fmt::format("another {}-byte type", bytes());
}

Tensor Tensor::of(const char* name, void* data, Device device, DType dtype, int64_t rank,
                  const int64_t* sizes, const int64_t* strides) {
  // One axis is left for a split.
  KVFERRY_REQUIRE(rank < kMaxRank, "{} has {} dimensions; the limit is {}", name, rank,
                  kMaxRank - 1);
  KVFERRY_REQUIRE(dtype.bytes() > 0, "{} has elements of less than a byte", name);
  Tensor tensor{name, static_cast<std::byte*>(data), device, dtype, static_cast<int>(rank)};
  for (int axis = 0; axis < rank; ++axis) {
    tensor.axes[axis] = {sizes[axis], strides[axis] * dtype.bytes()};
  }
  KVFERRY_REQUIRE(data != nullptr || tensor.empty(), "{} has no memory", name);
  return tensor;
}

int64_t Tensor::numel() const {
  int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= size(axis);
  return count;
}

int64_t Tensor::span_bytes() const {
  // A view made from a caller's numbers may describe more than 64 bits can count.
  __extension__ __int128 bytes = dtype.bytes();
  for (int axis = 0; axis < rank; ++axis) {
    if (size(axis) == 0) return 0;
    bytes += decltype(bytes){size(axis) - 1} * stride(axis);
  }
  return static_cast<int64_t>(std::min<decltype(bytes)>(bytes, 2 * kMaxBytes));
}

std::string Tensor::shape() const {
  std::string text;
  for (int axis = 0; axis < rank; ++axis) {
    text += fmt::format("{}{}", axis > 0 ? ", " : "", size(axis));
  }
  return "[" + text + "]";
}

Tensor Tensor::select(int axis, int64_t index) const {
  Tensor view = slice(axis, index, 1);
  std::copy(axes.begin() + axis + 1, axes.end(), view.axes.begin() + axis);
  view.axes[--view.rank] = {};
  return view;
}

Tensor Tensor::slice(int axis, int64_t first, int64_t count) const {
  Tensor view = *this;
  if (data != nullptr) view.data += first * stride(axis);
  view.axes[axis].size = count;
  return view;
}

Tensor Tensor::split(int axis, int64_t outer, int64_t inner) const {
  Tensor view = *this;
  std::copy(axes.begin() + axis, axes.end() - 1, view.axes.begin() + axis + 1);
  view.axes[axis] = {outer, inner * stride(axis)};
  view.axes[axis + 1].size = inner;
  ++view.rank;
  return view;
}

Tensor Tensor::transposed(int first, int second) const {
  Tensor view = *this;
  std::swap(view.axes[first], view.axes[second]);
  return view;
}

Tensor Tensor::as_bytes(std::initializer_list<Axis> byte_axes) const {
  Tensor view{name, data, device, kUint8, static_cast<int>(byte_axes.size())};
  std::copy(byte_axes.begin(), byte_axes.end(), view.axes.begin());
  return view;
}

void Tensor::require_shape(std::initializer_list<int64_t> sizes, std::string_view meaning) const {
  const auto agrees = [](int64_t wanted, Axis axis) {
    return wanted == kAny || wanted == axis.size;
  };
  if (std::equal(sizes.begin(), sizes.end(), axes.begin(), axes.begin() + rank, agrees)) return;
  std::string wanted;
  for (const int64_t size : sizes) {
    wanted += (wanted.empty() ? "" : ", ") + (size == kAny ? "*" : std::to_string(size));
  }
  throw std::invalid_argument(
      fmt::format("{} has shape {}, but must be [{}] = [{}]", name, shape(), meaning, wanted));
}

void Tensor::require_dtype_of(const Tensor& other) const {
  KVFERRY_REQUIRE(dtype == other.dtype, "the dtypes differ: {} is {} and {} is {}", name,
                  dtype.name(), other.name, other.dtype.name());
}

kernels::Indices Tensor::as_indices() const {
  if (empty()) return {};
  KVFERRY_REQUIRE(dtype == kInt32 || dtype == kInt64, "{} must be int32 or int64, not {}", name,
                  dtype.name());
  KVFERRY_REQUIRE(numel() <= kernels::kMaxSlots, "{} has {} entries; the limit is {}", name,
                  numel(), kernels::kMaxSlots);
  int64_t step = dtype.bytes();
  int64_t inner = 1;
  for (int axis = rank - 1; axis >= 0; inner *= size(axis--)) {
    if (size(axis) == 1) continue;
    if (inner == 1) step = stride(axis);
    KVFERRY_REQUIRE(stride(axis) == step * inner && step / dtype.bytes() <= kernels::kMaxSlots,
                    "{} must be contiguous", name);
  }
  return {data, static_cast<int32_t>(step / dtype.bytes()), dtype == kInt64};
}

std::string to_string(Device device) {
  return device.is_cuda() ? fmt::format("cuda:{}", device.cuda_index) : "the CPU";
}

int64_t require_in_range(const char* name, int64_t value, int64_t least, int64_t most) {
  KVFERRY_REQUIRE(value >= least, "{} must be at least {}, not {}", name, least, value);
  KVFERRY_REQUIRE(value <= most, "{} must be at most {}, not {}", name, most, value);
  return value;
}

}  // namespace kvferry::ops
