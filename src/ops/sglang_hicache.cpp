// SGLang's current transfers. `lf` is layer first, `pf` is [tokens, layers, item], and `ph` is
// [pages, heads, tokens, layers, item / heads]. So `pf` is `ph` with one head and pages of one.

#include "base/require.h"
#include "ops/operator.h"
#include "ops/sglang.h"

namespace kvferry::ops {
namespace hicache {
namespace {

/// Describes each layout for some layers of one call. Every row is [layers, heads, bytes].
class Layouts {
 public:
  Layouts(int64_t item_size, int64_t layers, int64_t heads = 1)
      : item_bytes_(require_in_range("item_size", item_size, 0, kernels::kMaxRowBytes)),
        layers_(require_in_range("num_layers", layers, 0)),
        heads_(require_in_range("head_num", heads, 1)),
        head_bytes_(item_size / heads) {
    KVFERRY_REQUIRE(item_size % heads == 0, "item_size = {} is not a multiple of head_num = {}",
                    item_size, heads);
  }

  Rows one_layer(const Tensor& tensor) const {
    return Rows::within(tensor, {.page_stride = item_bytes_},
                        {{1, 0}, {heads_, head_bytes_}, {head_bytes_, 1}});
  }

  Rows tabled(CallContext& call, const Tensor& table) const {
    KVFERRY_REQUIRE(table.numel() == layers_, "num_layers is {}, but {} has {} addresses", layers_,
                    table.name, table.numel());
    return Rows::behind(table, call.addresses(table, layers_), {.page_stride = item_bytes_},
                        {{layers_, 0}, {heads_, head_bytes_}, {head_bytes_, 1}});
  }

  Rows page_head(const Tensor& tensor, const char* name, int64_t layout_dim, int64_t page_size,
                 int64_t first_layer = 0) const {
    require_room(name, layout_dim, first_layer);
    require_in_range("page_size", page_size, 1);
    KVFERRY_REQUIRE(layout_dim % heads_ == 0, "{} = {} is not a multiple of head_num = {}", name,
                    layout_dim, heads_);
    const int64_t token_stride = layout_dim / heads_;
    return Rows::within(
        tensor, {first_layer * head_bytes_, page_size, page_size * layout_dim, token_stride},
        {{layers_, head_bytes_}, {heads_, page_size * token_stride}, {head_bytes_, 1}});
  }

 private:
  void require_room(const char* name, int64_t layout_dim, int64_t first_layer) const {
    require_in_range("layer_id", first_layer, 0);
    require_in_range(name, layout_dim, 0);
    KVFERRY_REQUIRE((first_layer + layers_) * item_bytes_ <= layout_dim,
                    "{} = {} has no room for layer {} with item_size = {}", name, layout_dim,
                    first_layer + layers_ - 1, item_bytes_);
  }

  int64_t item_bytes_;
  int64_t layers_;
  int64_t heads_;
  int64_t head_bytes_;
};

void per_layer_ph_lf(const CurrentStream& current_stream, const Tensor& src_k, const Tensor& dst_k,
                     const Tensor& src_v, const Tensor& dst_v, const Tensor& src_indices,
                     const Tensor& dst_indices, int64_t layer_id, int64_t item_size,
                     int64_t src_layout_dim, int64_t page_size, int64_t head_num,
                     int64_t block_quota, int64_t /*num_warps_per_block*/) {
  const Layouts layouts(item_size, 1, head_num);
  CallContext call(current_stream, {src_k, dst_k, src_v, dst_v}, {src_indices, dst_indices});
  BufferPairs buffers;
  buffers.add(layouts.page_head(src_k, "src_layout_dim", src_layout_dim, page_size, layer_id),
              layouts.one_layer(dst_k));
  buffers.add(layouts.page_head(src_v, "src_layout_dim", src_layout_dim, page_size, layer_id),
              layouts.one_layer(dst_v));
  transfer_by_kernel(call, buffers, src_indices, dst_indices, block_quota);
}

void per_layer_pf_lf(const CurrentStream& current_stream, const Tensor& src_k, const Tensor& dst_k,
                     const Tensor& src_v, const Tensor& dst_v, const Tensor& src_indices,
                     const Tensor& dst_indices, int64_t layer_id, int64_t item_size,
                     int64_t src_layout_dim, int64_t block_quota, int64_t num_warps_per_block) {
  per_layer_ph_lf(current_stream, src_k, dst_k, src_v, dst_v, src_indices, dst_indices, layer_id,
                  item_size, src_layout_dim, 1, 1, block_quota, num_warps_per_block);
}

void per_layer(const CurrentStream& current_stream, const Tensor& src_k, const Tensor& dst_k,
               const Tensor& src_v, const Tensor& dst_v, const Tensor& src_indices,
               const Tensor& dst_indices, int64_t item_size, int64_t block_quota,
               int64_t num_warps_per_block) {
  per_layer_pf_lf(current_stream, src_k, dst_k, src_v, dst_v, src_indices, dst_indices, 0,
                  item_size, item_size, block_quota, num_warps_per_block);
}

void all_layer(const CurrentStream& current_stream, const Tensor& src_k_layers,
               const Tensor& dst_k_layers, const Tensor& src_v_layers, const Tensor& dst_v_layers,
               const Tensor& src_indices, const Tensor& dst_indices, int64_t item_size,
               int64_t num_layers, int64_t block_quota, int64_t /*num_warps_per_block*/) {
  const Layouts layouts(item_size, num_layers);
  CallContext call(current_stream, {}, {src_indices, dst_indices},
                   {src_k_layers, dst_k_layers, src_v_layers, dst_v_layers});
  BufferPairs buffers;
  buffers.add(layouts.tabled(call, src_k_layers), layouts.tabled(call, dst_k_layers));
  buffers.add(layouts.tabled(call, src_v_layers), layouts.tabled(call, dst_v_layers));
  transfer_by_kernel(call, buffers, src_indices, dst_indices, block_quota);
}

void all_layer_lf_ph(const CurrentStream& current_stream, const Tensor& src_k_layers,
                     const Tensor& dst_k, const Tensor& src_v_layers, const Tensor& dst_v,
                     const Tensor& src_indices, const Tensor& dst_indices, int64_t item_size,
                     int64_t dst_layout_dim, int64_t num_layers, int64_t page_size,
                     int64_t head_num, int64_t block_quota, int64_t /*num_warps_per_block*/) {
  const Layouts layouts(item_size, num_layers, head_num);
  CallContext call(current_stream, {dst_k, dst_v}, {src_indices, dst_indices},
                   {src_k_layers, src_v_layers});
  BufferPairs buffers;
  buffers.add(layouts.tabled(call, src_k_layers),
              layouts.page_head(dst_k, "dst_layout_dim", dst_layout_dim, page_size));
  buffers.add(layouts.tabled(call, src_v_layers),
              layouts.page_head(dst_v, "dst_layout_dim", dst_layout_dim, page_size));
  transfer_by_kernel(call, buffers, src_indices, dst_indices, block_quota);
}

void all_layer_lf_pf(const CurrentStream& current_stream, const Tensor& src_k_layers,
                     const Tensor& dst_k, const Tensor& src_v_layers, const Tensor& dst_v,
                     const Tensor& src_indices, const Tensor& dst_indices, int64_t item_size,
                     int64_t dst_layout_dim, int64_t num_layers, int64_t block_quota,
                     int64_t num_warps_per_block) {
  all_layer_lf_ph(current_stream, src_k_layers, dst_k, src_v_layers, dst_v, src_indices,
                  dst_indices, item_size, dst_layout_dim, num_layers, 1, 1, block_quota,
                  num_warps_per_block);
}

void per_layer_mla_pf_lf(const CurrentStream& current_stream, const Tensor& src, const Tensor& dst,
                         const Tensor& src_indices, const Tensor& dst_indices, int64_t layer_id,
                         int64_t item_size, int64_t src_layout_dim, int64_t block_quota,
                         int64_t /*num_warps_per_block*/) {
  const Layouts layouts(item_size, 1);
  CallContext call(current_stream, {src, dst}, {src_indices, dst_indices});
  BufferPairs buffers;
  buffers.add(layouts.page_head(src, "src_layout_dim", src_layout_dim, 1, layer_id),
              layouts.one_layer(dst));
  transfer_by_kernel(call, buffers, src_indices, dst_indices, block_quota);
}

void per_layer_mla(const CurrentStream& current_stream, const Tensor& src, const Tensor& dst,
                   const Tensor& src_indices, const Tensor& dst_indices, int64_t item_size,
                   int64_t block_quota, int64_t num_warps_per_block) {
  per_layer_mla_pf_lf(current_stream, src, dst, src_indices, dst_indices, 0, item_size, item_size,
                      block_quota, num_warps_per_block);
}

void all_layer_mla(const CurrentStream& current_stream, const Tensor& src_layers,
                   const Tensor& dst_layers, const Tensor& src_indices, const Tensor& dst_indices,
                   int64_t item_size, int64_t num_layers, int64_t block_quota,
                   int64_t /*num_warps_per_block*/) {
  const Layouts layouts(item_size, num_layers);
  CallContext call(current_stream, {}, {src_indices, dst_indices}, {src_layers, dst_layers});
  BufferPairs buffers;
  buffers.add(layouts.tabled(call, src_layers), layouts.tabled(call, dst_layers));
  transfer_by_kernel(call, buffers, src_indices, dst_indices, block_quota);
}

void all_layer_mla_lf_pf(const CurrentStream& current_stream, const Tensor& src_layers,
                         const Tensor& dst, const Tensor& src_indices, const Tensor& dst_indices,
                         int64_t item_size, int64_t dst_layout_dim, int64_t num_layers,
                         int64_t block_quota, int64_t /*num_warps_per_block*/) {
  const Layouts layouts(item_size, num_layers);
  CallContext call(current_stream, {dst}, {src_indices, dst_indices}, {src_layers});
  BufferPairs buffers;
  buffers.add(layouts.tabled(call, src_layers),
              layouts.page_head(dst, "dst_layout_dim", dst_layout_dim, 1));
  transfer_by_kernel(call, buffers, src_indices, dst_indices, block_quota);
}

void direct(const CurrentStream& current_stream, const TensorList& src_layers,
            const TensorList& dst_layers, const Tensor& src_indices, const Tensor& dst_indices,
            int64_t page_size) {
  KVFERRY_REQUIRE(src_layers.size() == dst_layers.size(),
                  "src_layers has {} tensors, but dst_layers has {}", src_layers.size(),
                  dst_layers.size());
  OrderedCopy copy;
  for (size_t layer = 0; layer < src_layers.size(); ++layer) {
    copy.add(Rows::by_slot(src_layers[layer]), Rows::by_slot(dst_layers[layer]));
  }
  copy.run(current_stream, read_pairs(current_stream, src_indices, dst_indices, page_size));
}

/// For each of `layers`, which are all K and then all V, its rows in `pools`: one or two tensors of
/// [pages, layers, page_size, ...].
std::vector<Rows> layers_within(const TensorList& pools, const TensorList& layers,
                                int64_t first_layer, int64_t page_size) {
  KVFERRY_REQUIRE((pools.size() == 1 || pools.size() == 2) && layers.size() % pools.size() == 0,
                  "src_ptrs and dst_ptrs must be one page-first tensor with its layers, or K and V "
                  "with as many layers of each, not {} with {}",
                  pools.size(), layers.size());
  const int64_t count = std::ssize(layers) / std::ssize(pools);
  require_in_range("layer_id", first_layer, 0);
  require_in_range("page_size", page_size, 1);
  std::vector<Rows> rows;
  for (const Tensor& pool : pools) {
    KVFERRY_REQUIRE(
        pool.rank >= 3 && pool.size(1) >= first_layer + count && pool.size(2) == page_size,
        "{} has shape {}, but must be [pages, at least {} layers, page_size = {}, ...]", pool.name,
        pool.shape(), first_layer + count, page_size);
    for (int64_t layer = first_layer; layer < first_layer + count; ++layer) {
      rows.push_back(Rows::by_page(pool.select(1, layer), 0, 1));
    }
  }
  return rows;
}

void per_layer_direct_pf_lf(const CurrentStream& current_stream, const TensorList& src_ptrs,
                            const TensorList& dst_ptrs, const Tensor& src_indices,
                            const Tensor& dst_indices, int64_t layer_id, int64_t page_size) {
  const std::vector<Rows> sources = layers_within(src_ptrs, dst_ptrs, layer_id, page_size);
  OrderedCopy copy;
  for (size_t i = 0; i < sources.size(); ++i) copy.add(sources[i], Rows::by_slot(dst_ptrs[i]));
  SlotPairs pairs = read_pairs(current_stream, src_indices, dst_indices, page_size);
  fill_pages(pairs.sources, page_size, RunStart::kAtItsPage);
  fill_pages(pairs.destinations, page_size, RunStart::kAtFirstIndex);
  copy.run(current_stream, pairs);
}

void all_layer_direct_lf_pf(const CurrentStream& current_stream, const TensorList& src_ptrs,
                            const TensorList& dst_ptrs, const Tensor& src_indices,
                            const Tensor& dst_indices, int64_t page_size) {
  const std::vector<Rows> targets = layers_within(dst_ptrs, src_ptrs, 0, page_size);
  OrderedCopy copy;
  for (size_t i = 0; i < targets.size(); ++i) copy.add(Rows::by_slot(src_ptrs[i]), targets[i]);
  SlotPairs pairs = read_pairs(current_stream, src_indices, dst_indices, page_size);
  fill_pages(pairs.sources, page_size, RunStart::kAtFirstIndex);
  fill_pages(pairs.destinations, page_size, RunStart::kAtItsPage);
  copy.run(current_stream, pairs);
}

}  // namespace
}  // namespace hicache

std::vector<Operator> sglang_hicache_operators() {
  const std::string slots = " src_indices dst_indices ";
  const std::string kv = "src_k dst_k! src_v dst_v!" + slots;
  const std::string from_tables = "src_k_layers dst_k! src_v_layers dst_v!" + slots;
  const std::string one_layer = "layer_id item_size src_layout_dim";
  const std::string all_layers = "item_size dst_layout_dim num_layers";
  const std::string heads = " page_size head_num";
  const std::string budget = " block_quota num_warps_per_block";
  return {
      Operator::of<hicache::per_layer>("hicache_transfer_kv_per_layer", kv + "item_size" + budget),
      Operator::of<hicache::per_layer_pf_lf>("hicache_transfer_kv_per_layer_pf_lf",
                                             kv + one_layer + budget),
      Operator::of<hicache::per_layer_ph_lf>("hicache_transfer_kv_per_layer_ph_lf",
                                             kv + one_layer + heads + budget),
      Operator::of<hicache::all_layer>("hicache_transfer_kv_all_layer",
                                       "src_k_layers dst_k_layers! src_v_layers dst_v_layers!" +
                                           slots + "item_size num_layers" + budget),
      Operator::of<hicache::all_layer_lf_pf>("hicache_transfer_kv_all_layer_lf_pf",
                                             from_tables + all_layers + budget),
      Operator::of<hicache::all_layer_lf_ph>("hicache_transfer_kv_all_layer_lf_ph",
                                             from_tables + all_layers + heads + budget),
      Operator::of<hicache::per_layer_mla>("hicache_transfer_kv_per_layer_mla",
                                           "src dst!" + slots + "item_size" + budget),
      Operator::of<hicache::per_layer_mla_pf_lf>("hicache_transfer_kv_per_layer_mla_pf_lf",
                                                 "src dst!" + slots + one_layer + budget),
      Operator::of<hicache::all_layer_mla>(
          "hicache_transfer_kv_all_layer_mla",
          "src_layers dst_layers!" + slots + "item_size num_layers" + budget),
      Operator::of<hicache::all_layer_mla_lf_pf>("hicache_transfer_kv_all_layer_mla_lf_pf",
                                                 "src_layers dst!" + slots + all_layers + budget),
      Operator::of<hicache::direct>("hicache_transfer_kv_direct",
                                    "src_layers dst_layers!" + slots + "page_size",
                                    IndicesAre::kReadOnHost),
      Operator::of<hicache::per_layer_direct_pf_lf>(
          "hicache_transfer_kv_per_layer_direct_pf_lf",
          "src_ptrs dst_ptrs!" + slots + "layer_id page_size", IndicesAre::kReadOnHost),
      Operator::of<hicache::all_layer_direct_lf_pf>("hicache_transfer_kv_all_layer_direct_lf_pf",
                                                    "src_ptrs dst_ptrs!" + slots + "page_size",
                                                    IndicesAre::kReadOnHost),
  };
}

}  // namespace kvferry::ops
