#include "base/require.h"
#include "ops/listed_copy.h"
#include "ops/operator.h"
#include "ops/stored_parts.h"

namespace kvferry::ops {
namespace {

/// The slots say how many tokens there are: vLLM pads its inputs to the size of a CUDA graph.
int64_t count_tokens(const Tensor& slot_mapping, CallContext::Tensors inputs) {
  slot_mapping.require_shape({kAny}, "tokens");
  for (const Tensor& input : inputs) {
    KVFERRY_REQUIRE(input.size(0) >= slot_mapping.size(0), "{} has {} tokens, but {} has {} slots",
                    input.name, input.size(0), slot_mapping.name, slot_mapping.size(0));
  }
  return slot_mapping.size(0);
}

void reshape_and_cache_flash(const CurrentStream& current_stream, const Tensor& key,
                             const Tensor& value, const Tensor& key_cache,
                             const Tensor& value_cache, const Tensor& slot_mapping,
                             std::string_view kv_cache_dtype, const Tensor& k_scale,
                             const Tensor& v_scale) {
  CallContext call(current_stream, {key, value, key_cache, value_cache},
                   {slot_mapping, k_scale, v_scale});
  const auto part = [&](const Tensor& tokens, const Tensor& cache, const Tensor& scale) {
    tokens.require_shape({kAny, kAny, kAny}, "tokens, heads, head_size");
    cache.require_shape({kAny, kAny, tokens.size(1), tokens.size(2)},
                        "blocks, block_size, heads, head_size");
    StoredPart made{Rows::by_slot(tokens),
                    Rows::by_page(as_stored(cache, tokens, kv_cache_dtype), 0, 1)};
    if (is_quantized(kv_cache_dtype)) made.divide_by(call, scale, tokens.size(1));
    return made;
  };
  const StoredParts parts{part(key, key_cache, k_scale), part(value, value_cache, v_scale)};
  parts.run(call, slot_mapping, count_tokens(slot_mapping, {key, value}));
}

/// A row of "fp8_ds_mla": the latent in e4m3, the scales of its tiles, and the rotary part.
StoredParts tile_scaled_parts(const Tensor& kv_c, const Tensor& k_pe, const Tensor& kv_cache) {
  constexpr int64_t kLatent = 512;
  constexpr int64_t kRotaryAt = kLatent + kLatent / kernels::kTileElements * sizeof(float);
  constexpr int64_t kRotaryBytes = 128;
  const auto require_dense = [](const Tensor& tensor) {
    KVFERRY_REQUIRE(tensor.empty() || tensor.stride(tensor.rank - 1) == tensor.dtype.bytes(),
                    R"({} must have contiguous rows for "fp8_ds_mla")", tensor.name);
  };
  for (const Tensor* input : {&kv_c, &k_pe}) {
    KVFERRY_REQUIRE(input->dtype.bytes() == 2, R"({} must have 16 bits for "fp8_ds_mla", not {})",
                    input->name, input->dtype.name());
  }
  require_dense(kv_c);
  require_dense(kv_cache);
  kv_c.require_shape({kAny, kLatent}, "tokens, kv_lora_rank");
  const bool has_rotary = k_pe.size(1) > 0;
  if (has_rotary) k_pe.require_shape({kAny, kRotaryBytes / 2}, "tokens, pe_dim");
  const int64_t row_bytes = kv_cache.size(2) * kv_cache.dtype.bytes();
  KVFERRY_REQUIRE(row_bytes == kRotaryAt + kRotaryBytes || (row_bytes == kRotaryAt && !has_rotary),
                  R"({} has rows of {} bytes, but "fp8_ds_mla" takes {}, or {} if {} is empty)",
                  kv_cache.name, row_bytes, kRotaryAt + kRotaryBytes, kRotaryAt, k_pe.name);

  const auto field = [&](int64_t first_byte, int64_t bytes, DType dtype) {
    Tensor view = kv_cache.as_bytes({kv_cache.axes[0], kv_cache.axes[1], {row_bytes, 1}})
                      .slice(2, first_byte, bytes);
    view.dtype = dtype;
    view.axes[2] = {bytes / dtype.bytes(), dtype.bytes()};
    return Rows::by_page(view, 0, 1);
  };
  StoredPart latent{Rows::by_slot(kv_c), field(0, kLatent, {DType::kFloat8E4m3, 8})};
  latent.conversion = conversion_between(kv_c, latent.cache.row, kernels::Scaling::kDivideByTile);
  if (has_rotary) {
    return {latent, {Rows::by_slot(k_pe), field(kRotaryAt, kRotaryBytes, k_pe.dtype)}};
  }
  // The rest of the row is cleared: any bytes do, times zero.
  const int64_t rest = row_bytes - kRotaryAt;
  return {latent,
          {Rows::by_slot(kv_c.as_bytes({kv_c.axes[0], {rest, 1}})),
           field(kRotaryAt, rest, kUint8),
           {.scaling = kernels::Scaling::kMultiply, .scale = 0}}};
}

void concat_and_cache_mla(const CurrentStream& current_stream, const Tensor& kv_c,
                          const Tensor& k_pe, const Tensor& kv_cache, const Tensor& slot_mapping,
                          std::string_view kv_cache_dtype, const Tensor& scale, bool skip_scale) {
  kv_c.require_shape({kAny, kAny}, "tokens, kv_lora_rank");
  k_pe.require_shape({kAny, kAny}, "tokens, pe_dim");
  const bool by_tile = kv_cache_dtype == "fp8_ds_mla";
  kv_cache.require_shape({kAny, kAny, by_tile ? kAny : kv_c.size(1) + k_pe.size(1)},
                         "blocks, block_size, kv_lora_rank + pe_dim");
  const int64_t tokens = count_tokens(slot_mapping, {kv_c, k_pe});

  CallContext call(current_stream, {kv_c, k_pe, kv_cache}, {slot_mapping, scale});
  const auto part = [&](const Tensor& input, int64_t first_column) {
    const Tensor columns =
        as_stored(kv_cache, input, kv_cache_dtype).slice(2, first_column, input.size(1));
    StoredPart made{Rows::by_slot(input), Rows::by_page(columns, 0, 1)};
    if (!is_quantized(kv_cache_dtype)) return made;
    made.conversion = conversion_between(input, columns, kernels::Scaling::kDivideAndSaturate);
    if (!skip_scale) made.divide_by(call, scale);
    return made;
  };
  const StoredParts parts = by_tile ? tile_scaled_parts(kv_c, k_pe, kv_cache)
                                    : StoredParts{part(kv_c, 0), part(k_pe, kv_c.size(1))};
  parts.run(call, slot_mapping, tokens);
}

void swap_flat_blocks(const CurrentStream& current_stream, const Tensor& src, const Tensor& dst,
                      int64_t block_bytes, const Tensor& block_mapping) {
  require_in_range("block_size_in_bytes", block_bytes, 1, kernels::kMaxRowBytes);
  const auto blocks = [block_bytes](const Tensor& tensor) {
    return Rows::within(tensor, {.page_stride = block_bytes}, {{block_bytes, 1}});
  };
  OrderedCopy copy;
  copy.add(blocks(src), blocks(dst));
  copy.run(current_stream,
           read_mapping(current_stream, block_mapping, kernels::Negative::kIsOutOfRange));
}

}  // namespace

std::vector<Operator> vllm_operators() {
  return {
      Operator::of<reshape_and_cache_flash>(
          "vllm_reshape_and_cache_flash",
          "key value key_cache! value_cache! slot_mapping kv_cache_dtype k_scale v_scale"),
      Operator::of<concat_and_cache_mla>(
          "vllm_concat_and_cache_mla",
          "kv_c k_pe kv_cache! slot_mapping kv_cache_dtype scale skip_scale"),
      Operator::of<swap_flat_blocks>("vllm_swap_blocks",
                                     "src dst! block_size_in_bytes block_mapping",
                                     IndicesAre::kReadOnHost),
  };
}

}  // namespace kvferry::ops
