#include "base/require.h"
#include "kernels/convert/store.h"
#include "ops/listed_copy.h"
#include "ops/operator.h"

namespace kvferry::ops {
namespace {

using kernels::Scaling;

/// K or V: its new tokens, the cache that they go to, and what happens to them on the way.
struct StoredPart {
  Rows tokens;
  Rows cache;
  kernels::Conversion conversion = {};
};

StoredPart head_major_part(const Tensor& tokens, const Tensor& cache) {
  cache.require_shape({kAny, tokens.size(1), kAny, tokens.size(2)},
                      "blocks, heads, block_size, head_size");
  return {Rows::by_slot(tokens), Rows::by_page(cache, 0, 2)};
}

void require_tokens(const Tensor& key, const Tensor& value, const Tensor& slot_mapping) {
  key.require_shape({kAny, kAny, kAny}, "tokens, heads, head_size");
  value.require_shape({key.size(0), kAny, kAny}, "tokens, heads, head_size");
  KVFERRY_REQUIRE(slot_mapping.numel() >= key.size(0), "{} has {} entries for {} tokens",
                  slot_mapping.name, slot_mapping.numel(), key.size(0));
}

void store_parts(CallContext& call, const StoredPart& key, const StoredPart& value,
                 const Tensor& slot_mapping, bool last_wins) {
  KVFERRY_REQUIRE(value.cache.page_size == key.cache.page_size,
                  "value_cache has blocks of {} tokens, but key_cache has blocks of {}",
                  value.cache.page_size, key.cache.page_size);
  std::vector<kernels::PlaneBatch> batches;
  std::vector<kernels::ConvertedBatch> converted;
  for (const StoredPart* part : {&key, &value}) {
    batches.clear();
    pair_rows(part->tokens, part->cache, batches);
    for (const kernels::PlaneBatch& batch : batches) converted.push_back({batch, part->conversion});
  }
  const int64_t tokens = key.tokens.capacity;
  if (tokens == 0) return;

  const auto capacity = static_cast<int32_t>(std::min(key.cache.capacity, value.cache.capacity));
  const kernels::ListedRoutes routes{.destination = {call.indices(slot_mapping), capacity}};
  call.check_routes(routes, tokens, slot_mapping.name, slot_mapping.name);
  kernels::run(kernels::Store{converted, routes, tokens, last_wins}, call.executor());
}

void reshape_and_cache(const CurrentStream& current_stream, const Tensor& key, const Tensor& value,
                       const Tensor& key_cache, const Tensor& value_cache,
                       const Tensor& slot_mapping, double k_scale, double v_scale) {
  require_tokens(key, value, slot_mapping);
  const auto multiplied = [](const Tensor& tokens, const Tensor& cache, double scale) {
    StoredPart part = head_major_part(tokens, cache);
    part.conversion =
        conversion_between(tokens, cache, scale == 1 ? Scaling::kNone : Scaling::kMultiply);
    part.conversion.scale = scale;
    return part;
  };
  CallContext call(current_stream, {key, value, key_cache, value_cache}, {slot_mapping});
  store_parts(call, multiplied(key, key_cache, k_scale), multiplied(value, value_cache, v_scale),
              slot_mapping, /*last_wins=*/true);
}

/// The cache as the FP8 type that its bytes hold.
Tensor as_fp8(Tensor cache, std::string_view kv_cache_dtype) {
  constexpr DType kE4m3{DType::kFloat8E4m3, 8};
  constexpr DType kE5m2{DType::kFloat8E5m2, 8};
  const bool e5m2 =
      kv_cache_dtype == "fp8_e5m2" || (kv_cache_dtype == "fp8" && cache.dtype == kE5m2);
  KVFERRY_REQUIRE(e5m2 || kv_cache_dtype == "fp8" || kv_cache_dtype == "fp8_e4m3",
                  R"(kv_cache_dtype must be "auto", "fp8", "fp8_e4m3" or "fp8_e5m2", not "{}")",
                  kv_cache_dtype);
  const DType wanted = e5m2 ? kE5m2 : kE4m3;
  KVFERRY_REQUIRE(cache.dtype == wanted || cache.dtype == kUint8,
                  R"({} must be uint8 or {} for kv_cache_dtype "{}", not {})", cache.name,
                  wanted.name(), kv_cache_dtype, cache.dtype.name());
  cache.dtype = wanted;
  return cache;
}

void divide_by(CallContext& call, const Tensor& scale, StoredPart& part) {
  KVFERRY_REQUIRE(scale.dtype == kFloat32 && scale.numel() == 1,
                  "{} must be one float32, not {} {}", scale.name, scale.dtype.name(),
                  scale.shape());
  part.conversion =
      conversion_between(part.tokens.row, part.cache.row, Scaling::kDivideAndSaturate);
  if (scale.device.is_cuda()) {
    part.conversion.stored_scale = reinterpret_cast<const float*>(call.reachable(scale));
  } else {
    part.conversion.scale = *reinterpret_cast<const float*>(scale.data);
  }
}

/// vLLM's own order: K is [blocks, heads, head_size / x, block_size, x], and V has its tokens last.
std::pair<StoredPart, StoredPart> tiled_parts(const Tensor& key, const Tensor& value,
                                              const Tensor& key_cache, const Tensor& value_cache) {
  const int64_t x = key_cache.size(4);
  KVFERRY_REQUIRE(key_cache.size(1) == key.size(1) && key_cache.size(2) * x == key.size(2),
                  "key_cache has shape {}, but must be [blocks, {}, {} / x, block_size, x]",
                  key_cache.shape(), key.size(1), key.size(2));
  value_cache.require_shape({kAny, value.size(1), value.size(2), kAny},
                            "blocks, heads, head_size, block_size");
  return {{Rows::by_slot(key.split(2, key_cache.size(2), x)), Rows::by_page(key_cache, 0, 3)},
          {Rows::by_slot(value), Rows::by_page(value_cache, 0, 3)}};
}

void reshape_and_cache_fp8(const CurrentStream& current_stream, const Tensor& key,
                           const Tensor& value, const Tensor& key_cache, const Tensor& value_cache,
                           const Tensor& slot_mapping, std::string_view kv_cache_dtype,
                           const Tensor& k_scale, const Tensor& v_scale) {
  require_tokens(key, value, slot_mapping);
  const bool scaled = kv_cache_dtype != "auto";
  const Tensor keys = scaled ? as_fp8(key_cache, kv_cache_dtype) : key_cache;
  const Tensor values = scaled ? as_fp8(value_cache, kv_cache_dtype) : value_cache;
  auto [k, v] = keys.rank == 5
                    ? tiled_parts(key, value, keys, values)
                    : std::pair{head_major_part(key, keys), head_major_part(value, values)};

  CallContext call(current_stream, {key, value, keys, values}, {slot_mapping, k_scale, v_scale});
  if (scaled) {
    divide_by(call, k_scale, k);
    divide_by(call, v_scale, v);
  } else {
    keys.require_dtype_of(key);
    values.require_dtype_of(value);
  }
  store_parts(call, k, v, slot_mapping, /*last_wins=*/false);
}

SlotPairs read_mapping(const CurrentStream& current_stream, const Tensor& block_mapping) {
  SlotPairs pairs{.source_name = block_mapping.name,
                  .destination_name = block_mapping.name,
                  .negative = kernels::Negative::kCountsFromEnd};
  if (block_mapping.empty()) return pairs;
  block_mapping.require_shape({kAny, 2}, "pairs, 2");
  pairs.sources = read_indices(current_stream, block_mapping.select(1, 0));
  pairs.destinations = read_indices(current_stream, block_mapping.select(1, 1));
  return pairs;
}

void copy_blocks(const CurrentStream& current_stream, const TensorList& key_caches,
                 const TensorList& value_caches, const Tensor& block_mapping) {
  KVFERRY_REQUIRE(key_caches.size() == value_caches.size(),
                  "key_caches has {} layers, but value_caches has {}", key_caches.size(),
                  value_caches.size());
  OrderedCopy copy;
  for (const TensorList* caches : {&key_caches, &value_caches}) {
    for (const Tensor& cache : *caches) copy.add(Rows::by_slot(cache), Rows::by_slot(cache));
  }
  copy.run(current_stream, read_mapping(current_stream, block_mapping));
}

void swap_blocks(const CurrentStream& current_stream, const Tensor& src, const Tensor& dst,
                 const Tensor& block_mapping) {
  OrderedCopy copy;
  copy.add(Rows::by_slot(src), Rows::by_slot(dst));
  copy.run(current_stream, read_mapping(current_stream, block_mapping));

  // As with torch's own copies, the host's side may be used as soon as this returns.
  if (src.device.is_cuda() == dst.device.is_cuda() || block_mapping.empty()) return;
  const CallContext call(current_stream, src.device.is_cuda() ? src.device : dst.device);
  gpu::synchronize(call.executor().stream);
}

}  // namespace

std::vector<Operator> paged_operators() {
  return {
      Operator::of<reshape_and_cache>(
          "reshape_and_cache", "key value key_cache! value_cache! slot_mapping k_scale v_scale"),
      Operator::of<reshape_and_cache_fp8>(
          "reshape_and_cache_fp8",
          "key value key_cache! value_cache! slot_mapping kv_cache_dtype k_scale v_scale"),
      Operator::of<copy_blocks>("copy_blocks", "key_caches! value_caches! block_mapping",
                                IndicesAre::kReadOnHost),
      Operator::of<swap_blocks>("swap_blocks", "src dst! block_mapping", IndicesAre::kReadOnHost),
  };
}

}  // namespace kvferry::ops
