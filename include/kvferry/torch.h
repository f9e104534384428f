#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "kvferry/export.h"

// The upstream operators on at::Tensor, under their C++ signatures. Link kvferry::torch, and see
// docs/operators.md. They run on torch's current stream. A bad argument throws
// std::invalid_argument, and a bad index that the host has seen std::out_of_range; then nothing has
// been written. A bad index that a kernel meets is thrown by a later call on that GPU.

namespace at {
class Tensor;
}
namespace c10 {
struct Device;
}

namespace kvferry::torch {

using at::Tensor;
using Tensors = std::vector<at::Tensor>;

/// The way into the library, where each operator has the name and the parameters of its schema.
namespace detail {

using Value = std::variant<const Tensor*, const Tensors*, const c10::Device*, int64_t, double, bool,
                           const std::string*>;

KVFERRY_API void call_with(std::string_view name, std::initializer_list<Value> values);

template <class Type>
Value value_of(const Type& value) {
  if constexpr (std::is_class_v<Type>) {
    return &value;
  } else if constexpr (std::is_enum_v<Type> || std::is_same_v<Type, size_t>) {
    return static_cast<int64_t>(value);
  } else {
    return value;
  }
}

template <class... Types>
void call(std::string_view name, const Types&... values) {
  call_with(name, {value_of(values)...});
}

}  // namespace detail

/// As kvferry::check_indices, for the device's current stream.
KVFERRY_API void check_indices(const c10::Device& device);

/// The transfers count elements. The row strides and `row_bytes` of the store are bytes.
namespace sglang {

inline void transfer_kv_per_layer(const Tensor& src_k, const Tensor& dst_k, const Tensor& src_v,
                                  const Tensor& dst_v, const Tensor& src_indices,
                                  const Tensor& dst_indices, int64_t item_size,
                                  int64_t block_quota = 2, int64_t num_warps_per_block = 32) {
  detail::call("transfer_kv_per_layer", src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
               item_size, block_quota, num_warps_per_block);
}

inline void transfer_kv_all_layer(const Tensor& src_k, const Tensor& dst_k, const Tensor& src_v,
                                  const Tensor& dst_v, const Tensor& src_indices,
                                  const Tensor& dst_indices, int64_t item_size, int64_t num_layers,
                                  int64_t src_layer_offset, int64_t dst_layer_offset,
                                  int64_t block_quota = 2, int64_t num_warps_per_block = 32) {
  detail::call("transfer_kv_all_layer", src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
               item_size, num_layers, src_layer_offset, dst_layer_offset, block_quota,
               num_warps_per_block);
}

inline void transfer_kv_per_layer_mla(const Tensor& src, const Tensor& dst,
                                      const Tensor& src_indices, const Tensor& dst_indices,
                                      int64_t item_size, int64_t block_quota = 2,
                                      int64_t num_warps_per_block = 32) {
  detail::call("transfer_kv_per_layer_mla", src, dst, src_indices, dst_indices, item_size,
               block_quota, num_warps_per_block);
}

inline void transfer_kv_all_layer_mla(const Tensor& src, const Tensor& dst,
                                      const Tensor& src_indices, const Tensor& dst_indices,
                                      int64_t item_size, int64_t num_layers,
                                      int64_t src_layer_offset, int64_t dst_layer_offset,
                                      int64_t block_quota = 2, int64_t num_warps_per_block = 32) {
  detail::call("transfer_kv_all_layer_mla", src, dst, src_indices, dst_indices, item_size,
               num_layers, src_layer_offset, dst_layer_offset, block_quota, num_warps_per_block);
}

inline void transfer_kv_per_layer_direct(const Tensor& src_k, const Tensor& dst_k,
                                         const Tensor& src_v, const Tensor& dst_v,
                                         const Tensor& src_indices, const Tensor& dst_indices,
                                         int64_t page_size) {
  detail::call("transfer_kv_per_layer_direct", src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
               page_size);
}

inline void transfer_kv_all_layer_direct(const Tensor& src_k, const Tensor& dst_k,
                                         const Tensor& src_v, const Tensor& dst_v,
                                         const Tensor& src_indices, const Tensor& dst_indices,
                                         int64_t page_size, int64_t num_layers) {
  detail::call("transfer_kv_all_layer_direct", src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
               page_size, num_layers);
}

inline void transfer_kv_per_layer_mla_direct(const Tensor& src, const Tensor& dst,
                                             const Tensor& src_indices, const Tensor& dst_indices,
                                             int64_t page_size) {
  detail::call("transfer_kv_per_layer_mla_direct", src, dst, src_indices, dst_indices, page_size);
}

inline void transfer_kv_all_layer_mla_direct(const Tensor& src, const Tensor& dst,
                                             const Tensor& src_indices, const Tensor& dst_indices,
                                             int64_t page_size, int64_t num_layers) {
  detail::call("transfer_kv_all_layer_mla_direct", src, dst, src_indices, dst_indices, page_size,
               num_layers);
}

inline void set_kv_buffer_prefix_valid_tiled(const Tensor& src_k, const Tensor& src_v,
                                             const Tensor& dst_k, const Tensor& dst_v,
                                             const Tensor& loc_2d, const Tensor& commit_len,
                                             int64_t src_k_row_stride, int64_t src_v_row_stride,
                                             int64_t dst_k_row_stride, int64_t dst_v_row_stride,
                                             int64_t block_size, int64_t row_bytes) {
  detail::call("set_kv_buffer_prefix_valid_tiled", src_k, src_v, dst_k, dst_v, loc_2d, commit_len,
               src_k_row_stride, src_v_row_stride, dst_k_row_stride, dst_v_row_stride, block_size,
               row_bytes);
}

KVFERRY_API void copy_all_layer_kv_cache(const Tensor& data_ptrs, const Tensor& strides,
                                         const Tensor& tgt_loc, const Tensor& src_loc);

}  // namespace sglang

/// Sizes count bytes.
namespace sglang_hicache {

inline void transfer_kv_per_layer(const Tensor& src_k, const Tensor& dst_k, const Tensor& src_v,
                                  const Tensor& dst_v, const Tensor& src_indices,
                                  const Tensor& dst_indices, int64_t item_size,
                                  int64_t block_quota = 2, int64_t num_warps_per_block = 32) {
  detail::call("hicache_transfer_kv_per_layer", src_k, dst_k, src_v, dst_v, src_indices,
               dst_indices, item_size, block_quota, num_warps_per_block);
}

inline void transfer_kv_per_layer_pf_lf(const Tensor& src_k, const Tensor& dst_k,
                                        const Tensor& src_v, const Tensor& dst_v,
                                        const Tensor& src_indices, const Tensor& dst_indices,
                                        int64_t layer_id, int64_t item_size, int64_t src_layout_dim,
                                        int64_t block_quota = 2, int64_t num_warps_per_block = 32) {
  detail::call("hicache_transfer_kv_per_layer_pf_lf", src_k, dst_k, src_v, dst_v, src_indices,
               dst_indices, layer_id, item_size, src_layout_dim, block_quota, num_warps_per_block);
}

inline void transfer_kv_per_layer_ph_lf(const Tensor& src_k, const Tensor& dst_k,
                                        const Tensor& src_v, const Tensor& dst_v,
                                        const Tensor& src_indices, const Tensor& dst_indices,
                                        int64_t layer_id, int64_t item_size, int64_t src_layout_dim,
                                        int64_t page_size, int64_t head_num,
                                        int64_t block_quota = 2, int64_t num_warps_per_block = 32) {
  detail::call("hicache_transfer_kv_per_layer_ph_lf", src_k, dst_k, src_v, dst_v, src_indices,
               dst_indices, layer_id, item_size, src_layout_dim, page_size, head_num, block_quota,
               num_warps_per_block);
}

inline void transfer_kv_all_layer(const Tensor& src_k_layers, const Tensor& dst_k_layers,
                                  const Tensor& src_v_layers, const Tensor& dst_v_layers,
                                  const Tensor& src_indices, const Tensor& dst_indices,
                                  int64_t item_size, int64_t num_layers, int64_t block_quota = 2,
                                  int64_t num_warps_per_block = 32) {
  detail::call("hicache_transfer_kv_all_layer", src_k_layers, dst_k_layers, src_v_layers,
               dst_v_layers, src_indices, dst_indices, item_size, num_layers, block_quota,
               num_warps_per_block);
}

inline void transfer_kv_all_layer_lf_pf(const Tensor& src_k_layers, const Tensor& dst_k,
                                        const Tensor& src_v_layers, const Tensor& dst_v,
                                        const Tensor& src_indices, const Tensor& dst_indices,
                                        int64_t item_size, int64_t dst_layout_dim,
                                        int64_t num_layers, int64_t block_quota = 2,
                                        int64_t num_warps_per_block = 32) {
  detail::call("hicache_transfer_kv_all_layer_lf_pf", src_k_layers, dst_k, src_v_layers, dst_v,
               src_indices, dst_indices, item_size, dst_layout_dim, num_layers, block_quota,
               num_warps_per_block);
}

inline void transfer_kv_all_layer_lf_ph(const Tensor& src_k_layers, const Tensor& dst_k,
                                        const Tensor& src_v_layers, const Tensor& dst_v,
                                        const Tensor& src_indices, const Tensor& dst_indices,
                                        int64_t item_size, int64_t dst_layout_dim,
                                        int64_t num_layers, int64_t page_size, int64_t head_num,
                                        int64_t block_quota = 2, int64_t num_warps_per_block = 32) {
  detail::call("hicache_transfer_kv_all_layer_lf_ph", src_k_layers, dst_k, src_v_layers, dst_v,
               src_indices, dst_indices, item_size, dst_layout_dim, num_layers, page_size, head_num,
               block_quota, num_warps_per_block);
}

inline void transfer_kv_per_layer_mla(const Tensor& src, const Tensor& dst,
                                      const Tensor& src_indices, const Tensor& dst_indices,
                                      int64_t item_size, int64_t block_quota = 2,
                                      int64_t num_warps_per_block = 32) {
  detail::call("hicache_transfer_kv_per_layer_mla", src, dst, src_indices, dst_indices, item_size,
               block_quota, num_warps_per_block);
}

inline void transfer_kv_per_layer_mla_pf_lf(const Tensor& src, const Tensor& dst,
                                            const Tensor& src_indices, const Tensor& dst_indices,
                                            int64_t layer_id, int64_t item_size,
                                            int64_t src_layout_dim, int64_t block_quota = 2,
                                            int64_t num_warps_per_block = 32) {
  detail::call("hicache_transfer_kv_per_layer_mla_pf_lf", src, dst, src_indices, dst_indices,
               layer_id, item_size, src_layout_dim, block_quota, num_warps_per_block);
}

inline void transfer_kv_all_layer_mla(const Tensor& src_layers, const Tensor& dst_layers,
                                      const Tensor& src_indices, const Tensor& dst_indices,
                                      int64_t item_size, int64_t num_layers,
                                      int64_t block_quota = 2, int64_t num_warps_per_block = 32) {
  detail::call("hicache_transfer_kv_all_layer_mla", src_layers, dst_layers, src_indices,
               dst_indices, item_size, num_layers, block_quota, num_warps_per_block);
}

inline void transfer_kv_all_layer_mla_lf_pf(const Tensor& src_layers, const Tensor& dst,
                                            const Tensor& src_indices, const Tensor& dst_indices,
                                            int64_t item_size, int64_t dst_layout_dim,
                                            int64_t num_layers, int64_t block_quota = 2,
                                            int64_t num_warps_per_block = 32) {
  detail::call("hicache_transfer_kv_all_layer_mla_lf_pf", src_layers, dst, src_indices, dst_indices,
               item_size, dst_layout_dim, num_layers, block_quota, num_warps_per_block);
}

inline void transfer_kv_direct(const Tensors& src_layers, const Tensors& dst_layers,
                               const Tensor& src_indices, const Tensor& dst_indices,
                               int64_t page_size) {
  detail::call("hicache_transfer_kv_direct", src_layers, dst_layers, src_indices, dst_indices,
               page_size);
}

inline void transfer_kv_per_layer_direct_pf_lf(const Tensors& src_ptrs, const Tensors& dst_ptrs,
                                               const Tensor& src_indices, const Tensor& dst_indices,
                                               int64_t layer_id, int64_t page_size) {
  detail::call("hicache_transfer_kv_per_layer_direct_pf_lf", src_ptrs, dst_ptrs, src_indices,
               dst_indices, layer_id, page_size);
}

inline void transfer_kv_all_layer_direct_lf_pf(const Tensors& src_ptrs, const Tensors& dst_ptrs,
                                               const Tensor& src_indices, const Tensor& dst_indices,
                                               int64_t page_size) {
  detail::call("hicache_transfer_kv_all_layer_direct_lf_pf", src_ptrs, dst_ptrs, src_indices,
               dst_indices, page_size);
}

}  // namespace sglang_hicache

namespace lmcache {

// NOLINTBEGIN(readability-identifier-naming): the names are LMCache's.
enum class TransferDirection : int { H2D = 0, D2H = 1 };

enum class EngineKVFormat : int {
  NB_NL_TWO_BS_NH_HS = 0,
  NL_X_TWO_NB_BS_NH_HS = 1,
  NL_X_NB_TWO_BS_NH_HS = 2,
  NL_X_NB_BS_HS = 3,
  TWO_X_NL_X_NBBS_NH_HS = 4,
  NL_X_NBBS_ONE_HS = 5,
  NL_X_TWO_NB_NH_BS_HS = 6,
  NL_X_NB_TWO_NH_BS_HS = 7,
  NB_NL_TWO_NH_BS_HS = 8,
  TWO_X_NL_X_NB_BS_NH_HS = 9,
  NL_X_NB_NH_BS_TWO_HS = 10,
  NL_X_NB_BS_NH_TWO_HS = 11,
  NL_X_NB_NH_BS_CS = 12,
  NL_X_NB_BS_NH_CS = 13,
  NL_X_NB_BSV_BSS = 14,
};
// NOLINTEND(readability-identifier-naming)

inline void multi_layer_kv_transfer(const Tensor& key_value, const Tensor& key_value_ptrs,
                                    const Tensor& slot_mapping,
                                    const c10::Device& paged_memory_device,
                                    int64_t page_buffer_size, TransferDirection direction,
                                    EngineKVFormat engine_kv_format, int64_t block_size = 0,
                                    int64_t head_size = 0, int64_t skip_prefix_n_tokens = 0,
                                    int64_t block_stride_elems = 0) {
  detail::call("multi_layer_kv_transfer", key_value, key_value_ptrs, slot_mapping,
               paged_memory_device, page_buffer_size, direction, engine_kv_format, block_size,
               head_size, skip_prefix_n_tokens, block_stride_elems);
}

inline void multi_layer_kv_transfer_unilateral(
    const Tensor& key_value, const Tensor& key_value_ptrs, const Tensor& slot_mapping,
    const c10::Device& paged_memory_device, int64_t page_buffer_size, TransferDirection direction,
    EngineKVFormat engine_kv_format) {
  detail::call("multi_layer_kv_transfer_unilateral", key_value, key_value_ptrs, slot_mapping,
               paged_memory_device, page_buffer_size, direction, engine_kv_format);
}

inline void single_layer_kv_transfer(const Tensor& lmc_key_value_cache,
                                     const Tensor& vllm_key_value_cache, const Tensor& slot_mapping,
                                     TransferDirection direction, EngineKVFormat engine_kv_format,
                                     bool token_major = false) {
  detail::call("single_layer_kv_transfer", lmc_key_value_cache, vllm_key_value_cache, slot_mapping,
               direction, engine_kv_format, token_major);
}

inline void single_layer_kv_transfer_sgl(const Tensor& lmc_key_value_cache,
                                         const Tensor& sgl_key_cache, const Tensor& sgl_value_cache,
                                         const Tensor& slot_mapping, TransferDirection direction,
                                         bool token_major = false) {
  detail::call("single_layer_kv_transfer_sgl", lmc_key_value_cache, sgl_key_cache, sgl_value_cache,
               slot_mapping, direction, token_major);
}

inline void load_and_reshape_flash(const Tensor& key_value, const Tensor& key_cache,
                                   const Tensor& value_cache, const Tensor& slot_mapping,
                                   int64_t layer_idx) {
  detail::call("load_and_reshape_flash", key_value, key_cache, value_cache, slot_mapping,
               layer_idx);
}

inline void reshape_and_cache_back_flash(const Tensor& key_value, const Tensor& key_cache,
                                         const Tensor& value_cache, const Tensor& slot_mapping,
                                         int64_t layer_idx) {
  detail::call("reshape_and_cache_back_flash", key_value, key_cache, value_cache, slot_mapping,
               layer_idx);
}

inline void lmcache_memcpy_async(uintptr_t dest, uintptr_t src, size_t nbytes,
                                 TransferDirection direction, size_t host_buffer_offset,
                                 size_t host_buffer_alignments) {
  detail::call("lmcache_memcpy_async", dest, src, nbytes, direction, host_buffer_offset,
               host_buffer_alignments);
}

}  // namespace lmcache

/// A `layout` of 0 is NHD, and 1 is HND.
namespace flashinfer {

KVFERRY_API void append_paged_kv_cache(const Tensor& append_key, const Tensor& append_value,
                                       const Tensor& batch_indices, const Tensor& positions,
                                       const Tensor& paged_k_cache, const Tensor& paged_v_cache,
                                       const Tensor& kv_indices, const Tensor& kv_indptr,
                                       const Tensor& kv_last_page_len, int64_t layout);

inline void append_paged_mla_kv_cache(const Tensor& append_ckv, const Tensor& append_kpe,
                                      const Tensor& batch_indices, const Tensor& positions,
                                      const Tensor& ckv_cache, const Tensor& kpe_cache,
                                      const Tensor& kv_indices, const Tensor& kv_indptr,
                                      const Tensor& kv_last_page_len) {
  detail::call("append_paged_mla_kv_cache", append_ckv, append_kpe, batch_indices, positions,
               ckv_cache, kpe_cache, kv_indices, kv_indptr, kv_last_page_len);
}

inline void block_sparse_indices_to_vector_sparse_offsets(const Tensor& block_sparse_indices,
                                                          const Tensor& block_sparse_indptr,
                                                          const Tensor& vector_sparse_offsets,
                                                          const Tensor& vector_sparse_indptr,
                                                          const Tensor& kv_len_arr,
                                                          int64_t stride_block, int64_t stride_n,
                                                          int64_t batch_size, int64_t block_size) {
  detail::call("block_sparse_indices_to_vector_sparse_offsets", block_sparse_indices,
               block_sparse_indptr, vector_sparse_offsets, vector_sparse_indptr, kv_len_arr,
               stride_block, stride_n, batch_size, block_size);
}

}  // namespace flashinfer

namespace paged {

inline void reshape_and_cache(const Tensor& key, const Tensor& value, const Tensor& key_cache,
                              const Tensor& value_cache, const Tensor& slot_mapping,
                              const std::string& /*kv_cache_dtype*/ = "auto", double k_scale = 1,
                              double v_scale = 1) {
  detail::call("reshape_and_cache", key, value, key_cache, value_cache, slot_mapping, k_scale,
               v_scale);
}

inline void reshape_and_cache_fp8(const Tensor& key, const Tensor& value, const Tensor& key_cache,
                                  const Tensor& value_cache, const Tensor& slot_mapping,
                                  const std::string& kv_cache_dtype, const Tensor& k_scale,
                                  const Tensor& v_scale) {
  detail::call("reshape_and_cache_fp8", key, value, key_cache, value_cache, slot_mapping,
               kv_cache_dtype, k_scale, v_scale);
}

inline void copy_blocks(const Tensors& key_caches, const Tensors& value_caches,
                        const Tensor& block_mapping) {
  detail::call("copy_blocks", key_caches, value_caches, block_mapping);
}

inline void swap_blocks(const Tensor& src, const Tensor& dst, const Tensor& block_mapping) {
  detail::call("swap_blocks", src, dst, block_mapping);
}

}  // namespace paged

namespace vllm {

inline void reshape_and_cache_flash(const Tensor& key, const Tensor& value, const Tensor& key_cache,
                                    const Tensor& value_cache, const Tensor& slot_mapping,
                                    const std::string& kv_cache_dtype, const Tensor& k_scale,
                                    const Tensor& v_scale) {
  detail::call("vllm_reshape_and_cache_flash", key, value, key_cache, value_cache, slot_mapping,
               kv_cache_dtype, k_scale, v_scale);
}

inline void concat_and_cache_mla(const Tensor& kv_c, const Tensor& k_pe, const Tensor& kv_cache,
                                 const Tensor& slot_mapping, const std::string& kv_cache_dtype,
                                 const Tensor& scale, bool skip_scale = false) {
  detail::call("vllm_concat_and_cache_mla", kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype,
               scale, skip_scale);
}

inline void swap_blocks(const Tensor& src, const Tensor& dst, int64_t block_size_in_bytes,
                        const Tensor& block_mapping) {
  detail::call("vllm_swap_blocks", src, dst, block_size_in_bytes, block_mapping);
}

}  // namespace vllm

}  // namespace kvferry::torch
