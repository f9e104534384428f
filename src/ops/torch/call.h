#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "kvferry/device.h"

// The way from libtorch's types into the table of operators.

namespace kvferry::torch {

Device device_of(const c10::Device& device, const char* name);
Stream current_stream(Device device);

using Value = std::variant<const at::Tensor*, const std::vector<at::Tensor>*, c10::Device, int64_t,
                           double, bool, std::string_view>;

void call_with(std::string_view name, std::initializer_list<Value> values);

template <class Type>
Value value_of(const Type& value) {
  if constexpr (std::is_same_v<Type, at::Tensor> || std::is_same_v<Type, std::vector<at::Tensor>>) {
    return &value;
  } else if constexpr (std::is_enum_v<Type> || std::is_same_v<Type, size_t>) {
    return static_cast<int64_t>(value);
  } else if constexpr (std::is_same_v<Type, std::string>) {
    return std::string_view(value);
  } else {
    return value;
  }
}

template <class... Types>
void call(std::string_view name, const Types&... values) {
  call_with(name, {value_of(values)...});
}

}  // namespace kvferry::torch
