#include "ops/operator.h"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "kernels/index/flag.h"

namespace kvferry::ops {
namespace {

std::span<const Tensor> tensors_in(const Argument& argument) {
  if (const auto* tensor = std::get_if<Tensor>(&argument)) return {tensor, 1};
  if (const auto* list = std::get_if<TensorList>(&argument)) return *list;
  return {};
}

}  // namespace

Operator::Operator(std::string_view name, std::string_view names, std::initializer_list<Kind> kinds,
                   Call call)
    : name_(name), call_(call) {
  for (const Kind kind : kinds) {
    std::string_view word = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(word.size() + 1, names.size()));
    const bool written = word.ends_with('!');
    if (written) word.remove_suffix(1);
    parameters_.push_back({std::string(word), kind, written});
  }
  if (!names.empty() || parameters_.back().name.empty()) {
    throw std::logic_error(name_ + " needs one name for each parameter");
  }
}

std::string Operator::schema() const {
  constexpr const char* kTypes[] = {"Tensor", "Tensor", "SymInt", "float", "bool", "str"};
  std::string list;
  char alias = 'a';
  for (const auto& [name, kind, written] : parameters_) {
    list += fmt::format("{}{}{}{} {}", list.empty() ? "" : ", ", kTypes[static_cast<int>(kind)],
                        written ? fmt::format("({}!)", alias++) : "",
                        kind == Kind::kTensorList ? "[]" : "", name);
  }
  return fmt::format("{}({}) -> ()", name_, list);
}

std::vector<gpu::Executor> Operator::operator()(const CurrentStream& current_stream,
                                                std::span<const Argument> arguments) const {
  // Flags are read ahead of all work. One that a kernel sets later must not cut this call short.
  bool names_gpu = false;
  for (const Argument& argument : arguments) {
    for (const Tensor& tensor : tensors_in(argument)) {
      kernels::throw_if_flagged(tensor.device);
      names_gpu |= tensor.device.is_cuda();
    }
  }
  std::vector<gpu::Executor> used;
  const auto stream_on = [&](Device device) {
    const auto known = std::ranges::find(used, device, &gpu::Executor::device);
    if (known != used.end()) return known->stream;
    // Where only addresses lead to the GPU, it is not known before this.
    if (!names_gpu) kernels::throw_if_flagged(device);
    return used.emplace_back(gpu::Executor{device, current_stream(device)}).stream;
  };
  call_(std::cref(stream_on), arguments);
  return used;
}

const std::vector<Operator>& operators() {
  static const std::vector<Operator> kAll = [] {
    std::vector<Operator> all;
    for (const auto family : {flashinfer_operators, lmcache_operators, paged_operators,
                              sglang_operators, sglang_hicache_operators, vllm_operators}) {
      for (Operator& entry : family()) all.push_back(std::move(entry));
    }
    return all;
  }();
  return kAll;
}

const Operator& operator_named(std::string_view name) {
  for (const Operator& entry : operators()) {
    if (entry.name() == name) return entry;
  }
  throw std::logic_error(fmt::format("there is no operator {}", name));
}

}  // namespace kvferry::ops
