// The way from libtorch's types into the table of operators.

#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#include "base/require.h"
#include "gpu/keep_alive.h"
#include "kernels/index/flag.h"  // exports the flags from this library
#include "kvferry/copy.h"
#include "kvferry/torch.h"
#include "ops/operator.h"

namespace kvferry::torch {
namespace {

ops::DType dtype_of(const at::Tensor& tensor) {
  const auto bits = static_cast<uint8_t>(8 * tensor.element_size());
  const c10::ScalarType type = tensor.scalar_type();
  if (type == c10::kByte || type == c10::kUInt64) return {ops::DType::kUint, bits};
  if (type == c10::kChar || type == c10::kShort || type == c10::kInt || type == c10::kLong) {
    return {ops::DType::kInt, bits};
  }
  if (type == c10::kHalf || type == c10::kFloat || type == c10::kDouble) {
    return {ops::DType::kFloat, bits};
  }
  if (type == c10::kBFloat16) return {ops::DType::kBfloat, bits};
  if (type == c10::kFloat8_e4m3fn) return {ops::DType::kFloat8E4m3, bits};
  if (type == c10::kFloat8_e5m2) return {ops::DType::kFloat8E5m2, bits};
  return {static_cast<uint8_t>(ops::DType::kFirstUnnamed + static_cast<int>(type)), bits};
}

Device device_of(const c10::Device& device, const char* name) {
  KVFERRY_REQUIRE(device.is_cpu() || device.is_cuda(),
                  "{} must be on the CPU or on a CUDA GPU, not on {}", name, device.str());
  if (device.is_cpu()) return Device::host();
  if (device.has_index()) return Device::cuda(device.index());
  return Device::cuda(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index());
}

ops::Tensor view_of(const at::Tensor& tensor, const char* name) {
  KVFERRY_REQUIRE(tensor.defined() && tensor.layout() == c10::kStrided && !tensor.is_nested(),
                  "{} must be a strided tensor", name);
  const Device device = device_of(tensor.device(), name);
  return ops::Tensor::of(name, tensor.data_ptr(), device, dtype_of(tensor), tensor.dim(),
                         tensor.sizes().data(), tensor.strides().data());
}

struct ToArgument {
  const char* name;
  std::vector<gpu::OwnedMemory>& on_host;

  ops::Tensor view(const at::Tensor& tensor) const {
    const ops::Tensor found = view_of(tensor, name);
    if (tensor.is_cpu()) on_host.push_back({found.data, std::make_shared<at::Tensor>(tensor)});
    return found;
  }

  ops::Argument operator()(const at::Tensor* tensor) const { return view(*tensor); }
  ops::Argument operator()(const std::vector<at::Tensor>* tensors) const {
    ops::TensorList views;
    for (const at::Tensor& tensor : *tensors) views.push_back(view(tensor));
    return views;
  }
  ops::Argument operator()(const c10::Device* device) const {
    return int64_t{device_of(*device, name).cuda_index};
  }
  ops::Argument operator()(const std::string* text) const { return std::string_view(*text); }
  ops::Argument operator()(auto scalar) const { return scalar; }
};

Stream current_stream(Device device) {
  // Part of torch's stable ABI. It is looked up, so that one build serves a libtorch with CUDA and
  // one without.
  using GetStream = int32_t (*)(int32_t, void**);
  static const auto kGetStream = [] {
    void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* const symbol =
        library != nullptr ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (symbol == nullptr) throw std::runtime_error("libtorch_cuda.so is not loaded");
    return reinterpret_cast<GetStream>(symbol);
  }();
  void* stream = nullptr;
  if (kGetStream(device.cuda_index, &stream) != 0) {
    throw std::runtime_error("torch has no current stream for " + ops::to_string(device));
  }
  return static_cast<Stream>(stream);
}

}  // namespace

void detail::call_with(std::string_view name, std::initializer_list<Value> values) {
  const ops::Operator& entry = ops::operator_named(name);
  if (values.size() != entry.parameters().size()) {
    throw std::logic_error("the arguments must be those of " + entry.schema());
  }
  std::vector<gpu::OwnedMemory> on_host;
  std::vector<ops::Argument> arguments;
  arguments.reserve(values.size());
  for (const Value& value : values) {
    const ops::Parameter& parameter = entry.parameters()[arguments.size()];
    arguments.push_back(std::visit(ToArgument{parameter.name.c_str(), on_host}, value));
  }
  for (const gpu::Executor& used : entry(current_stream, arguments)) {
    gpu::keep_until_passed(used, on_host);
  }
}

void check_indices(const c10::Device& device) {
  const Device own = device_of(device, "device");
  kvferry::check_indices(own, own.is_cuda() ? current_stream(own) : nullptr);
}

void sglang::copy_all_layer_kv_cache(const Tensor& data_ptrs, const Tensor& strides,
                                     const Tensor& tgt_loc, const Tensor& src_loc) {
  KVFERRY_REQUIRE(tgt_loc.numel() == src_loc.numel(), "tgt_loc has {} entries, but src_loc has {}",
                  tgt_loc.numel(), src_loc.numel());
  detail::call("copy_all_layer_kv_cache", data_ptrs, strides, tgt_loc, src_loc, tgt_loc.numel(),
               int64_t{0});
}

void flashinfer::append_paged_kv_cache(const Tensor& append_key, const Tensor& append_value,
                                       const Tensor& batch_indices, const Tensor& positions,
                                       const Tensor& paged_k_cache, const Tensor& paged_v_cache,
                                       const Tensor& kv_indices, const Tensor& kv_indptr,
                                       const Tensor& kv_last_page_len, int64_t layout) {
  detail::call("append_paged_kv_cache", append_key, append_value, batch_indices, positions,
               std::vector{paged_k_cache, paged_v_cache}, kv_indices, kv_indptr, kv_last_page_len,
               layout);
}

}  // namespace kvferry::torch
