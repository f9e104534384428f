#include "ops/stored_parts.h"

#include <algorithm>

#include "base/require.h"

namespace kvferry::ops {

void StoredPart::divide_by(CallContext& call, const Tensor& scale, int64_t heads) {
  const int64_t count = scale.numel();
  KVFERRY_REQUIRE(scale.dtype == kFloat32 && (count == 1 || count == heads),
                  "{} must be one float32{}, not {} {}", scale.name,
                  heads > 1 ? fmt::format(", or one for each of {} heads", heads) : "",
                  scale.dtype.name(), scale.shape());
  KVFERRY_REQUIRE(scale.span_bytes() == count * kFloat32.bytes(), "{} must be contiguous",
                  scale.name);
  conversion = conversion_between(tokens.row, cache.row, kernels::Scaling::kDivideAndSaturate);
  if (count == 1 && !scale.device.is_cuda()) {
    conversion.scale = *reinterpret_cast<const float*>(scale.data);
    return;
  }
  conversion.stored_scales = reinterpret_cast<const float*>(call.reachable(scale));
  if (count > 1) conversion.elements_per_scale = tokens.row.size(1);
}

StoredParts::StoredParts(std::initializer_list<StoredPart> parts) {
  batches_.reserve(parts.size());
  std::vector<kernels::PlaneBatch> paired;
  const Rows& first = parts.begin()->cache;
  for (const auto& [tokens, cache, conversion] : parts) {
    KVFERRY_REQUIRE(cache.page_size == first.page_size,
                    "{} has pages of {} tokens, but {} has pages of {}", cache.row.name,
                    cache.page_size, first.row.name, first.page_size);
    paired.clear();
    pair_rows(tokens, cache, paired);
    for (const kernels::PlaneBatch& batch : paired) batches_.push_back({batch, conversion});
    capacity_ = static_cast<int32_t>(std::min<int64_t>(capacity_, cache.capacity));
  }
}

void StoredParts::run(const CallContext& call, const kernels::Routes& routes, int64_t tokens,
                      const char* slots_name, bool last_wins) const {
  call.check_routes(routes, tokens, slots_name, slots_name);
  kernels::run(kernels::Store{batches_, routes, tokens, last_wins}, call.executor());
}

void StoredParts::run(CallContext& call, const Tensor& slot_mapping, int64_t tokens,
                      bool last_wins) const {
  if (tokens == 0) return;
  run(call, kernels::ListedRoutes{.destination = {call.indices(slot_mapping), capacity_}}, tokens,
      slot_mapping.name, last_wins);
}

bool is_quantized(std::string_view kv_cache_dtype) {
  return kv_cache_dtype != "auto" && kv_cache_dtype != "float16" && kv_cache_dtype != "bfloat16";
}

Tensor as_stored(Tensor cache, const Tensor& tokens, std::string_view kv_cache_dtype) {
  if (!is_quantized(kv_cache_dtype)) {
    cache.require_dtype_of(tokens);
    return cache;
  }
  constexpr DType kE4m3{DType::kFloat8E4m3, 8};
  constexpr DType kE5m2{DType::kFloat8E5m2, 8};
  const bool e5m2 =
      kv_cache_dtype == "fp8_e5m2" || (kv_cache_dtype == "fp8" && cache.dtype == kE5m2);
  KVFERRY_REQUIRE(e5m2 || kv_cache_dtype == "fp8" || kv_cache_dtype == "fp8_e4m3",
                  R"(kv_cache_dtype must be "auto", "float16", "bfloat16", "fp8", "fp8_e4m3" or )"
                  R"("fp8_e5m2", not "{}")",
                  kv_cache_dtype);
  const DType wanted = e5m2 ? kE5m2 : kE4m3;
  KVFERRY_REQUIRE(cache.dtype == wanted || cache.dtype == kUint8,
                  R"({} must be uint8 or {} for kv_cache_dtype "{}", not {})", cache.name,
                  wanted.name(), kv_cache_dtype, cache.dtype.name());
  cache.dtype = wanted;
  return cache;
}

}  // namespace kvferry::ops
