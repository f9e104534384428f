#include "base/require.h"
#include "ops/listed_copy.h"
#include "ops/operator.h"
#include "ops/stored_parts.h"

namespace kvferry::ops {
namespace {

using kernels::Scaling;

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
  const StoredParts parts{multiplied(key, key_cache, k_scale),
                          multiplied(value, value_cache, v_scale)};
  parts.run(call, slot_mapping, key.size(0), /*last_wins=*/true);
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
  const Tensor keys = as_stored(key_cache, key, kv_cache_dtype);
  const Tensor values = as_stored(value_cache, value, kv_cache_dtype);
  auto [k, v] = keys.rank == 5
                    ? tiled_parts(key, value, keys, values)
                    : std::pair{head_major_part(key, keys), head_major_part(value, values)};

  CallContext call(current_stream, {key, value, keys, values}, {slot_mapping, k_scale, v_scale});
  if (is_quantized(kv_cache_dtype)) {
    k.divide_by(call, k_scale);
    v.divide_by(call, v_scale);
  }
  StoredParts{k, v}.run(call, slot_mapping, key.size(0));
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
  copy.run(current_stream,
           read_mapping(current_stream, block_mapping, kernels::Negative::kCountsFromEnd));
}

void swap_blocks(const CurrentStream& current_stream, const Tensor& src, const Tensor& dst,
                 const Tensor& block_mapping) {
  OrderedCopy copy;
  copy.add(Rows::by_slot(src), Rows::by_slot(dst));
  copy.run(current_stream,
           read_mapping(current_stream, block_mapping, kernels::Negative::kCountsFromEnd));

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
