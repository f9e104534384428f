#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "ops/call_context.h"
#include "ops/tensor.h"

// Every operator is one entry of a table. Both bindings call through it, and the schemas of
// torch.ops.kvferry are printed from it.
//
// An operator throws std::invalid_argument for a bad argument and std::out_of_range for a bad index
// that the host has seen, in both cases before it has written anything. The index may be one that
// the kernel of an earlier call has met on the same GPU.

namespace kvferry::ops {

using TensorList = std::vector<Tensor>;
using Argument = std::variant<Tensor, TensorList, int64_t, double, bool, std::string_view>;

/// In the order of Argument's alternatives.
enum class Kind : uint8_t { kTensor, kTensorList, kInteger, kFloat, kBool, kString };

struct Parameter {
  std::string name;
  Kind kind;
  bool written;
};

/// An operator that reads its indices on the host cannot be captured in a CUDA graph.
enum class IndicesAre : uint8_t { kReadByKernel, kReadOnHost };

class Operator {
 public:
  /// `names` has a word for each parameter of `kFunction` after its first. A "!" ends the name of a
  /// tensor that is written, or through whose addresses something is.
  template <auto kFunction>
  static Operator of(std::string_view name, std::string_view names,
                     IndicesAre indices = IndicesAre::kReadByKernel) {
    Operator made = from<kFunction>(kFunction, name, names);
    made.indices_ = indices;
    return made;
  }

  const std::string& name() const { return name_; }
  std::span<const Parameter> parameters() const { return parameters_; }
  bool can_be_captured() const { return indices_ == IndicesAre::kReadByKernel; }
  /// In torch's notation.
  std::string schema() const;

  /// There is an argument of the right kind for each parameter. Returns the streams that it used.
  std::vector<gpu::Executor> operator()(const CurrentStream& current_stream,
                                        std::span<const Argument> arguments) const;

 private:
  using Call = void (*)(const CurrentStream&, std::span<const Argument>);

  Operator(std::string_view name, std::string_view names, std::initializer_list<Kind> kinds,
           Call call);

  template <class Type>
  static constexpr Kind kind_of() {
    if constexpr (std::is_same_v<Type, Tensor>) return Kind::kTensor;
    if constexpr (std::is_same_v<Type, TensorList>) return Kind::kTensorList;
    if constexpr (std::is_same_v<Type, int64_t>) return Kind::kInteger;
    if constexpr (std::is_same_v<Type, double>) return Kind::kFloat;
    return std::is_same_v<Type, bool> ? Kind::kBool : Kind::kString;
  }

  template <auto kFunction, class... Types>
  static Operator from(void (*)(const CurrentStream&, Types...), std::string_view name,
                       std::string_view names) {
    const Call call = [](const CurrentStream& current_stream, std::span<const Argument> arguments) {
      [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
        kFunction(current_stream, std::get<std::decay_t<Types>>(arguments[kIndex])...);
      }
      (std::index_sequence_for<Types...>{});
    };
    return {name, names, {kind_of<std::decay_t<Types>>()...}, call};
  }

  std::string name_;
  std::vector<Parameter> parameters_;
  Call call_;
  IndicesAre indices_ = IndicesAre::kReadByKernel;
};

const std::vector<Operator>& operators();
/// Throws std::logic_error if there is none.
const Operator& operator_named(std::string_view name);

// Each family's part of the table.
std::vector<Operator> flashinfer_operators();
std::vector<Operator> lmcache_operators();
std::vector<Operator> paged_operators();
std::vector<Operator> sglang_operators();
std::vector<Operator> sglang_hicache_operators();
std::vector<Operator> vllm_operators();

}  // namespace kvferry::ops
