#include "base/require.h"
#include "kernels/index/indices.h"
#include "ops/operator.h"
#include "ops/stored_parts.h"

namespace kvferry::ops {
namespace {

struct PageTable {
  const Tensor& batch_indices;
  const Tensor& positions;
  const Tensor& kv_indices;
  const Tensor& kv_indptr;
  const Tensor& kv_last_page_len;
};

/// Appends two parts, whose caches are [pages, page_size, ...].
void append(const CurrentStream& current_stream, const Tensor& first, const Tensor& second,
            const Tensor& first_cache, const Tensor& second_cache, const PageTable& table) {
  first_cache.require_dtype_of(first);
  second_cache.require_dtype_of(second);
  const int64_t tokens = first.size(0);
  table.batch_indices.require_shape({tokens}, "nnz");
  table.positions.require_shape({tokens}, "nnz");
  table.kv_indices.require_shape({kAny}, "pages");
  table.kv_last_page_len.require_shape({kAny}, "batch_size");
  table.kv_indptr.require_shape({table.kv_last_page_len.size(0) + 1}, "batch_size + 1");

  const Rows pages = Rows::by_page(first_cache, 0, 1);
  const StoredParts parts{{Rows::by_slot(first), pages},
                          {Rows::by_slot(second), Rows::by_page(second_cache, 0, 1)}};
  if (tokens == 0) return;

  CallContext call(current_stream, {first, second, first_cache, second_cache},
                   {table.batch_indices, table.positions, table.kv_indices, table.kv_indptr});
  const kernels::PageTableRoutes routes{
      .requests = call.indices(table.batch_indices),
      .positions = call.indices(table.positions),
      .page_starts = call.indices(table.kv_indptr),
      .pages = call.indices(table.kv_indices),
      .num_requests = static_cast<int32_t>(table.kv_last_page_len.size(0)),
      .num_entries = static_cast<int32_t>(table.kv_indices.size(0)),
      .num_pages = static_cast<int32_t>(parts.capacity() / pages.page_size),
      .page_size = kernels::Divisor(pages.page_size)};
  parts.run(call, routes, tokens, "batch_indices, positions, kv_indptr or kv_indices");
}

/// The caches come as the caller has them, because torch 2.11's Inductor misplaces a written view
/// that is made in its graph, if the view's base does not start its storage.
std::pair<Tensor, Tensor> keys_and_values(const TensorList& caches) {
  KVFERRY_REQUIRE(caches.size() == 1 || caches.size() == 2,
                  "paged_kv_cache must be one tensor or two, not {}", caches.size());
  if (caches.size() == 2) return {caches[0], caches[1]};
  const Tensor& both = caches[0];
  KVFERRY_REQUIRE((both.rank == 4 || both.rank == 5) && both.size(1) == 2,
                  "paged_kv_cache has shape {}, but must be [pages, 2, ...]", both.shape());
  return {both.select(1, 0), both.select(1, 1)};
}

void append_paged_kv_cache(const CurrentStream& current_stream, const Tensor& append_key,
                           const Tensor& append_value, const Tensor& batch_indices,
                           const Tensor& positions, const TensorList& paged_kv_cache,
                           const Tensor& kv_indices, const Tensor& kv_indptr,
                           const Tensor& kv_last_page_len, int64_t layout) {
  const bool head_major = require_in_range("layout", layout, 0, 1) == 1;
  append_key.require_shape({kAny, kAny, kAny}, "nnz, heads, head_size");
  append_value.require_shape({append_key.size(0), kAny, kAny}, "nnz, heads, head_size");
  const auto token_major = [head_major](const Tensor& cache, const Tensor& rows) {
    if (cache.rank == 3) {
      cache.require_shape({kAny, rows.size(1), rows.size(2)}, "pages, heads, head_size");
      return cache.split(0, cache.size(0), 1);
    }
    if (head_major) {
      cache.require_shape({kAny, rows.size(1), kAny, rows.size(2)},
                          "pages, heads, page_size, head_size");
      return cache.transposed(1, 2);
    }
    cache.require_shape({kAny, kAny, rows.size(1), rows.size(2)},
                        "pages, page_size, heads, head_size");
    return cache;
  };
  auto [keys, values] = keys_and_values(paged_kv_cache);
  keys.name = "K of paged_kv_cache";
  values.name = "V of paged_kv_cache";
  keys = token_major(keys, append_key);
  values = token_major(values, append_value);
  append(current_stream, append_key, append_value, keys, values,
         {batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len});
}

void append_paged_mla_kv_cache(const CurrentStream& current_stream, const Tensor& append_ckv,
                               const Tensor& append_kpe, const Tensor& batch_indices,
                               const Tensor& positions, const Tensor& ckv_cache,
                               const Tensor& kpe_cache, const Tensor& kv_indices,
                               const Tensor& kv_indptr, const Tensor& kv_last_page_len) {
  append_ckv.require_shape({kAny, kAny}, "nnz, ckv_dim");
  append_kpe.require_shape({append_ckv.size(0), kAny}, "nnz, kpe_dim");
  ckv_cache.require_shape({kAny, kAny, append_ckv.size(1)}, "pages, page_size, ckv_dim");
  kpe_cache.require_shape({kAny, kAny, append_kpe.size(1)}, "pages, page_size, kpe_dim");
  append(current_stream, append_ckv, append_kpe, ckv_cache, kpe_cache,
         {batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len});
}

void block_sparse_indices_to_vector_sparse_offsets(
    const CurrentStream& current_stream, const Tensor& indices, const Tensor& indptr,
    const Tensor& offsets, const Tensor& offsets_indptr, const Tensor& lengths,
    int64_t stride_block, int64_t stride_n, int64_t batch_size, int64_t block_size) {
  require_in_range("batch_size", batch_size, 0);
  require_in_range("block_size", block_size, 1);
  for (const Tensor* list : {&indptr, &offsets_indptr, &lengths}) {
    KVFERRY_REQUIRE(list->numel() >= batch_size, "{} has {} entries for {} requests", list->name,
                    list->numel(), batch_size);
  }
  const kernels::Indices output = offsets.as_indices();
  KVFERRY_REQUIRE(output.stride == 1, "{} must be contiguous", offsets.name);
  if (batch_size == 0) return;

  CallContext call(current_stream, {offsets}, {indices, indptr, offsets_indptr, lengths});
  const kernels::Expansion expansion{.pages = call.indices(indices),
                                     .page_starts = call.indices(indptr),
                                     .output_starts = call.indices(offsets_indptr),
                                     .lengths = call.indices(lengths),
                                     .requests = batch_size,
                                     .num_entries = indices.numel(),
                                     .page_size = kernels::Divisor(block_size),
                                     .page_stride = stride_block,
                                     .token_stride = stride_n,
                                     .output = offsets.data,
                                     .output_size = offsets.numel(),
                                     .output_is_int64 = output.is_int64};
  for (int64_t request = 0; !call.on_gpu() && request < batch_size; ++request) {
    if (!expansion.out_of_range(expansion[request])) continue;
    throw std::out_of_range(fmt::format("request {}, of length {}, does not fit in {} or in {}",
                                        request, expansion[request].length, indices.name,
                                        offsets.name));
  }
  kernels::run(expansion, call.executor());
}

}  // namespace

std::vector<Operator> flashinfer_operators() {
  return {
      Operator::of<append_paged_kv_cache>(
          "append_paged_kv_cache",
          "append_key append_value batch_indices positions paged_kv_cache! "
          "kv_indices kv_indptr kv_last_page_len layout"),
      Operator::of<append_paged_mla_kv_cache>(
          "append_paged_mla_kv_cache",
          "append_ckv append_kpe batch_indices positions ckv_cache! kpe_cache! kv_indices "
          "kv_indptr kv_last_page_len"),
      Operator::of<block_sparse_indices_to_vector_sparse_offsets>(
          "block_sparse_indices_to_vector_sparse_offsets",
          "block_sparse_indices block_sparse_indptr vector_sparse_offsets! vector_sparse_indptr "
          "kv_len_arr stride_block stride_n batch_size block_size"),
  };
}

}  // namespace kvferry::ops
