#include "ops/sglang.h"

#include <algorithm>
#include <numeric>

#include "base/require.h"
#include "kernels/copy/move.h"
#include "ops/operator.h"
#include "ops/stored_parts.h"

namespace kvferry::ops {
namespace {

using kernels::Negative;

void require_equal_lengths(const Tensor& first, const Tensor& second) {
  KVFERRY_REQUIRE(first.numel() == second.numel(), "{} has {} entries, but {} has {}", first.name,
                  first.numel(), second.name, second.numel());
}

/// The sizes of a kernel transfer, in elements.
struct FlatLayers {
  int64_t item_size;
  int64_t num_layers = 1;
  int64_t src_layer_offset = 0;
  int64_t dst_layer_offset = 0;
};

void add_flat(BufferPairs& buffers, const Tensor& src, const Tensor& dst,
              const FlatLayers& layers) {
  dst.require_dtype_of(src);
  const int64_t element_bytes = src.dtype.bytes();
  const int64_t item_bytes = require_in_range("item_size", layers.item_size, 0) * element_bytes;
  const int64_t count = require_in_range("num_layers", layers.num_layers, 0);
  const auto rows = [&](const Tensor& tensor, const char* name, int64_t offset) {
    const int64_t stride = require_in_range(name, offset, 0, kMaxBytes) * element_bytes;
    return Rows::within(tensor, {.page_stride = item_bytes}, {{count, stride}, {item_bytes, 1}});
  };
  buffers.add(rows(src, "src_layer_offset", layers.src_layer_offset),
              rows(dst, "dst_layer_offset", layers.dst_layer_offset));
}

void transfer_kv_all_layer(const CurrentStream& current_stream, const Tensor& src_k,
                           const Tensor& dst_k, const Tensor& src_v, const Tensor& dst_v,
                           const Tensor& src_indices, const Tensor& dst_indices, int64_t item_size,
                           int64_t num_layers, int64_t src_layer_offset, int64_t dst_layer_offset,
                           int64_t block_quota, int64_t /*num_warps_per_block*/) {
  KVFERRY_REQUIRE(src_v.dtype.bytes() == src_k.dtype.bytes(),
                  "item_size serves both, but src_k is {} and src_v is {}", src_k.dtype.name(),
                  src_v.dtype.name());
  const FlatLayers layers{item_size, num_layers, src_layer_offset, dst_layer_offset};
  CallContext call(current_stream, {src_k, dst_k, src_v, dst_v}, {src_indices, dst_indices});
  BufferPairs buffers;
  add_flat(buffers, src_k, dst_k, layers);
  add_flat(buffers, src_v, dst_v, layers);
  transfer_by_kernel(call, buffers, src_indices, dst_indices, block_quota);
}

void transfer_kv_all_layer_mla(const CurrentStream& current_stream, const Tensor& src,
                               const Tensor& dst, const Tensor& src_indices,
                               const Tensor& dst_indices, int64_t item_size, int64_t num_layers,
                               int64_t src_layer_offset, int64_t dst_layer_offset,
                               int64_t block_quota, int64_t /*num_warps_per_block*/) {
  CallContext call(current_stream, {src, dst}, {src_indices, dst_indices});
  BufferPairs buffers;
  add_flat(buffers, src, dst, {item_size, num_layers, src_layer_offset, dst_layer_offset});
  transfer_by_kernel(call, buffers, src_indices, dst_indices, block_quota);
}

void transfer_kv_per_layer(const CurrentStream& current_stream, const Tensor& src_k,
                           const Tensor& dst_k, const Tensor& src_v, const Tensor& dst_v,
                           const Tensor& src_indices, const Tensor& dst_indices, int64_t item_size,
                           int64_t block_quota, int64_t num_warps_per_block) {
  transfer_kv_all_layer(current_stream, src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
                        item_size, 1, 0, 0, block_quota, num_warps_per_block);
}

void transfer_kv_per_layer_mla(const CurrentStream& current_stream, const Tensor& src,
                               const Tensor& dst, const Tensor& src_indices,
                               const Tensor& dst_indices, int64_t item_size, int64_t block_quota,
                               int64_t num_warps_per_block) {
  transfer_kv_all_layer_mla(current_stream, src, dst, src_indices, dst_indices, item_size, 1, 0, 0,
                            block_quota, num_warps_per_block);
}

/// `buffers` alternate between source and destination. With `num_layers`, they have a layer axis.
void transfer_pages(const CurrentStream& current_stream, CallContext::Tensors buffers,
                    const Tensor& src_indices, const Tensor& dst_indices, int64_t page_size,
                    std::optional<int64_t> num_layers = std::nullopt) {
  const auto rows = [&](const Tensor& tensor) {
    if (!num_layers) return Rows::by_slot(tensor);
    Rows all = Rows::by_slot(tensor, 1);
    KVFERRY_REQUIRE(*num_layers >= 0 && *num_layers <= tensor.size(0),
                    "num_layers is {}, but {} has shape {}", *num_layers, tensor.name,
                    tensor.shape());
    all.row = all.row.slice(0, 0, *num_layers);
    return all;
  };
  OrderedCopy copy;
  for (const auto* pair = buffers.begin(); pair != buffers.end(); pair += 2) {
    copy.add(rows(pair[0]), rows(pair[1]));
  }
  SlotPairs pairs = read_pairs(current_stream, src_indices, dst_indices, page_size);
  fill_pages(pairs.sources, page_size, RunStart::kAtFirstIndex);
  fill_pages(pairs.destinations, page_size, RunStart::kAtFirstIndex);
  copy.run(current_stream, pairs);
}

void transfer_kv_per_layer_direct(const CurrentStream& current_stream, const Tensor& src_k,
                                  const Tensor& dst_k, const Tensor& src_v, const Tensor& dst_v,
                                  const Tensor& src_indices, const Tensor& dst_indices,
                                  int64_t page_size) {
  transfer_pages(current_stream, {src_k, dst_k, src_v, dst_v}, src_indices, dst_indices, page_size);
}

void transfer_kv_all_layer_direct(const CurrentStream& current_stream, const Tensor& src_k,
                                  const Tensor& dst_k, const Tensor& src_v, const Tensor& dst_v,
                                  const Tensor& src_indices, const Tensor& dst_indices,
                                  int64_t page_size, int64_t num_layers) {
  transfer_pages(current_stream, {src_k, dst_k, src_v, dst_v}, src_indices, dst_indices, page_size,
                 num_layers);
}

void transfer_kv_per_layer_mla_direct(const CurrentStream& current_stream, const Tensor& src,
                                      const Tensor& dst, const Tensor& src_indices,
                                      const Tensor& dst_indices, int64_t page_size) {
  transfer_pages(current_stream, {src, dst}, src_indices, dst_indices, page_size);
}

void transfer_kv_all_layer_mla_direct(const CurrentStream& current_stream, const Tensor& src,
                                      const Tensor& dst, const Tensor& src_indices,
                                      const Tensor& dst_indices, int64_t page_size,
                                      int64_t num_layers) {
  transfer_pages(current_stream, {src, dst}, src_indices, dst_indices, page_size, num_layers);
}

void set_kv_buffer_prefix_valid_tiled(const CurrentStream& current_stream, const Tensor& src_k,
                                      const Tensor& src_v, const Tensor& dst_k, const Tensor& dst_v,
                                      const Tensor& loc_2d, const Tensor& commit_len,
                                      int64_t src_k_row_stride, int64_t src_v_row_stride,
                                      int64_t dst_k_row_stride, int64_t dst_v_row_stride,
                                      int64_t block_size, int64_t row_bytes) {
  const int64_t tokens = commit_len.numel() * require_in_range("block_size", block_size, 0);
  KVFERRY_REQUIRE(loc_2d.numel() == tokens, "{} has shape {}, but must be [{}, block_size = {}]",
                  loc_2d.name, loc_2d.shape(), commit_len.numel(), block_size);
  require_in_range("ROW_BYTES", row_bytes, 0);
  if (tokens == 0) return;

  const auto rows = [&](const Tensor& tensor, const char* name, int64_t stride, int64_t least) {
    require_in_range(name, stride, least, kMaxBytes);
    return Rows::within(tensor, {.page_stride = stride}, {{row_bytes, 1}});
  };
  const auto source = [&](const Tensor& tensor, const char* name, int64_t stride) {
    const Rows found = rows(tensor, name, stride, 0);
    KVFERRY_REQUIRE(found.capacity >= tokens, "{} holds {} rows, but {} has {} slots", tensor.name,
                    found.capacity, loc_2d.name, tokens);
    return found;
  };
  const StoredParts parts{{source(src_k, "src_k_row_stride", src_k_row_stride),
                           rows(dst_k, "dst_k_row_stride", dst_k_row_stride, row_bytes)},
                          {source(src_v, "src_v_row_stride", src_v_row_stride),
                           rows(dst_v, "dst_v_row_stride", dst_v_row_stride, row_bytes)}};

  CallContext call(current_stream, {src_k, src_v, dst_k, dst_v}, {loc_2d, commit_len});
  const kernels::ValidPrefixRoutes routes{
      {call.indices(loc_2d), parts.capacity(), Negative::kIsOutOfRange},
      call.indices(commit_len),
      kernels::Divisor(block_size)};
  parts.run(call, routes, tokens, loc_2d.name);
}

void copy_all_layer_kv_cache(const CurrentStream& current_stream, const Tensor& data_ptrs,
                             const Tensor& strides, const Tensor& tgt_loc, const Tensor& src_loc,
                             int64_t num_locs, int64_t expected_row_bytes) {
  require_equal_lengths(data_ptrs, strides);
  require_in_range("num_locs", num_locs, 0);
  for (const Tensor* list : {&tgt_loc, &src_loc}) {
    KVFERRY_REQUIRE(list->numel() >= num_locs, "num_locs is {}, but {} has {} entries", num_locs,
                    list->name, list->numel());
  }
  if (num_locs == 0 || data_ptrs.empty()) return;

  CallContext call(current_stream, {}, {strides, tgt_loc, src_loc}, {data_ptrs});
  const kernels::Move move{
      .buffers = call.addresses(data_ptrs, data_ptrs.numel()),
      .row_bytes = call.indices(strides),
      .num_buffers = data_ptrs.numel(),
      .routes = {{call.indices(src_loc), kernels::kMaxSlots, Negative::kIsOutOfRange},
                 {call.indices(tgt_loc), kernels::kMaxSlots, Negative::kIsOutOfRange}},
      .tokens = num_locs,
      .expected_row_bytes = std::clamp<int64_t>(expected_row_bytes, 0, kernels::kMaxRowBytes)};
  call.check_routes(move.routes, num_locs, src_loc.name, tgt_loc.name);
  for (int64_t buffer = 0; !call.on_gpu() && buffer < move.num_buffers; ++buffer) {
    require_in_range(strides.name, move.row_bytes[buffer], 0, kMaxBytes);
  }
  kernels::run(move, call.executor());
}

}  // namespace

void transfer_by_kernel(CallContext& call, const BufferPairs& buffers, const Tensor& src_indices,
                        const Tensor& dst_indices, int64_t block_quota) {
  require_equal_lengths(src_indices, dst_indices);
  require_in_range("block_quota", block_quota, 1, INT64_MAX);
  // A quota that covers the GPU is no budget, and the launch without one is faster.
  const bool covers =
      call.on_gpu() && block_quota >= gpu::multiprocessor_count(call.executor().device);
  call.limit_sms(covers ? 0 : static_cast<int>(std::min<int64_t>(block_quota, INT32_MAX)));

  const kernels::ListedRoutes routes{
      {call.indices(src_indices), buffers.source_capacity(), Negative::kIsOutOfRange},
      {call.indices(dst_indices), buffers.destination_capacity(), Negative::kIsOutOfRange}};
  buffers.run(call, routes, src_indices.numel(), src_indices.name, dst_indices.name);
}

SlotPairs read_pairs(const CurrentStream& current_stream, const Tensor& src_indices,
                     const Tensor& dst_indices, int64_t page_size) {
  require_equal_lengths(src_indices, dst_indices);
  KVFERRY_REQUIRE(src_indices.numel() % require_in_range("page_size", page_size, 1) == 0,
                  "{} has {} entries, which is not a multiple of page_size = {}", src_indices.name,
                  src_indices.numel(), page_size);
  return {read_indices(current_stream, src_indices), read_indices(current_stream, dst_indices),
          src_indices.name, dst_indices.name};
}

void fill_pages(std::vector<int64_t>& indices, int64_t page_size, RunStart start) {
  for (auto page = indices.begin(); page != indices.end(); page += page_size) {
    int64_t first = *page;
    // Such an index stays as it is, for the error that names it.
    if (first < 0 || first > kernels::kMaxSlots) continue;
    if (start == RunStart::kAtItsPage) first -= first % page_size;
    std::iota(page, page + page_size, first);
  }
}

std::vector<Operator> sglang_operators() {
  const std::string kv = "src_k dst_k! src_v dst_v! src_indices dst_indices ";
  const std::string mla = "src dst! src_indices dst_indices ";
  const std::string layers = "item_size num_layers src_layer_offset dst_layer_offset";
  const std::string budget = " block_quota num_warps_per_block";
  return {
      Operator::of<transfer_kv_per_layer>("transfer_kv_per_layer", kv + "item_size" + budget),
      Operator::of<transfer_kv_all_layer>("transfer_kv_all_layer", kv + layers + budget),
      Operator::of<transfer_kv_per_layer_mla>("transfer_kv_per_layer_mla",
                                              mla + "item_size" + budget),
      Operator::of<transfer_kv_all_layer_mla>("transfer_kv_all_layer_mla", mla + layers + budget),
      Operator::of<transfer_kv_per_layer_direct>("transfer_kv_per_layer_direct", kv + "page_size",
                                                 IndicesAre::kReadOnHost),
      Operator::of<transfer_kv_all_layer_direct>(
          "transfer_kv_all_layer_direct", kv + "page_size num_layers", IndicesAre::kReadOnHost),
      Operator::of<transfer_kv_per_layer_mla_direct>("transfer_kv_per_layer_mla_direct",
                                                     mla + "page_size", IndicesAre::kReadOnHost),
      Operator::of<transfer_kv_all_layer_mla_direct>("transfer_kv_all_layer_mla_direct",
                                                     mla + "page_size num_layers",
                                                     IndicesAre::kReadOnHost),
      Operator::of<set_kv_buffer_prefix_valid_tiled>(
          "set_kv_buffer_prefix_valid_tiled",
          "src_k src_v dst_k! dst_v! loc_2d commit_len src_k_row_stride src_v_row_stride "
          "dst_k_row_stride dst_v_row_stride block_size row_bytes"),
      Operator::of<copy_all_layer_kv_cache>(
          "copy_all_layer_kv_cache",
          "data_ptrs! strides tgt_loc src_loc num_locs expected_row_bytes"),
  };
}

}  // namespace kvferry::ops
