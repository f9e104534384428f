#include "base/require.h"
#include "kvferry/copy.h"
#include "kvferry/torch.h"
#include "ops/torch/call.h"

namespace kvferry::torch {

void check_indices(const c10::Device& device) {
  const Device own = device_of(device, "device");
  kvferry::check_indices(own, own.is_cuda() ? current_stream(own) : nullptr);
}

namespace sglang {

void transfer_kv_per_layer(const Tensor& src_k, const Tensor& dst_k, const Tensor& src_v,
                           const Tensor& dst_v, const Tensor& src_indices,
                           const Tensor& dst_indices, int64_t item_size, int64_t block_quota,
                           int64_t num_warps_per_block) {
  call("transfer_kv_per_layer", src_k, dst_k, src_v, dst_v, src_indices, dst_indices, item_size,
       block_quota, num_warps_per_block);
}

void transfer_kv_all_layer(const Tensor& src_k, const Tensor& dst_k, const Tensor& src_v,
                           const Tensor& dst_v, const Tensor& src_indices,
                           const Tensor& dst_indices, int64_t item_size, int64_t num_layers,
                           int64_t src_layer_offset, int64_t dst_layer_offset, int64_t block_quota,
                           int64_t num_warps_per_block) {
  call("transfer_kv_all_layer", src_k, dst_k, src_v, dst_v, src_indices, dst_indices, item_size,
       num_layers, src_layer_offset, dst_layer_offset, block_quota, num_warps_per_block);
}

void transfer_kv_per_layer_mla(const Tensor& src, const Tensor& dst, const Tensor& src_indices,
                               const Tensor& dst_indices, int64_t item_size, int64_t block_quota,
                               int64_t num_warps_per_block) {
  call("transfer_kv_per_layer_mla", src, dst, src_indices, dst_indices, item_size, block_quota,
       num_warps_per_block);
}

void transfer_kv_all_layer_mla(const Tensor& src, const Tensor& dst, const Tensor& src_indices,
                               const Tensor& dst_indices, int64_t item_size, int64_t num_layers,
                               int64_t src_layer_offset, int64_t dst_layer_offset,
                               int64_t block_quota, int64_t num_warps_per_block) {
  call("transfer_kv_all_layer_mla", src, dst, src_indices, dst_indices, item_size, num_layers,
       src_layer_offset, dst_layer_offset, block_quota, num_warps_per_block);
}

void transfer_kv_per_layer_direct(const Tensor& src_k, const Tensor& dst_k, const Tensor& src_v,
                                  const Tensor& dst_v, const Tensor& src_indices,
                                  const Tensor& dst_indices, int64_t page_size) {
  call("transfer_kv_per_layer_direct", src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
       page_size);
}

void transfer_kv_all_layer_direct(const Tensor& src_k, const Tensor& dst_k, const Tensor& src_v,
                                  const Tensor& dst_v, const Tensor& src_indices,
                                  const Tensor& dst_indices, int64_t page_size,
                                  int64_t num_layers) {
  call("transfer_kv_all_layer_direct", src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
       page_size, num_layers);
}

void transfer_kv_per_layer_mla_direct(const Tensor& src, const Tensor& dst,
                                      const Tensor& src_indices, const Tensor& dst_indices,
                                      int64_t page_size) {
  call("transfer_kv_per_layer_mla_direct", src, dst, src_indices, dst_indices, page_size);
}

void transfer_kv_all_layer_mla_direct(const Tensor& src, const Tensor& dst,
                                      const Tensor& src_indices, const Tensor& dst_indices,
                                      int64_t page_size, int64_t num_layers) {
  call("transfer_kv_all_layer_mla_direct", src, dst, src_indices, dst_indices, page_size,
       num_layers);
}

void set_kv_buffer_prefix_valid_tiled(const Tensor& src_k, const Tensor& src_v, const Tensor& dst_k,
                                      const Tensor& dst_v, const Tensor& loc_2d,
                                      const Tensor& commit_len, int64_t src_k_row_stride,
                                      int64_t src_v_row_stride, int64_t dst_k_row_stride,
                                      int64_t dst_v_row_stride, int64_t block_size,
                                      int64_t row_bytes) {
  call("set_kv_buffer_prefix_valid_tiled", src_k, src_v, dst_k, dst_v, loc_2d, commit_len,
       src_k_row_stride, src_v_row_stride, dst_k_row_stride, dst_v_row_stride, block_size,
       row_bytes);
}

void copy_all_layer_kv_cache(const Tensor& data_ptrs, const Tensor& strides, const Tensor& tgt_loc,
                             const Tensor& src_loc) {
  KVFERRY_REQUIRE(tgt_loc.numel() == src_loc.numel(), "tgt_loc has {} entries, but src_loc has {}",
                  tgt_loc.numel(), src_loc.numel());
  call("copy_all_layer_kv_cache", data_ptrs, strides, tgt_loc, src_loc, tgt_loc.numel(),
       int64_t{0});
}

}  // namespace sglang

namespace sglang_hicache {

void transfer_kv_per_layer(const Tensor& src_k, const Tensor& dst_k, const Tensor& src_v,
                           const Tensor& dst_v, const Tensor& src_indices,
                           const Tensor& dst_indices, int64_t item_size, int64_t block_quota,
                           int64_t num_warps_per_block) {
  call("hicache_transfer_kv_per_layer", src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
       item_size, block_quota, num_warps_per_block);
}

void transfer_kv_per_layer_pf_lf(const Tensor& src_k, const Tensor& dst_k, const Tensor& src_v,
                                 const Tensor& dst_v, const Tensor& src_indices,
                                 const Tensor& dst_indices, int64_t layer_id, int64_t item_size,
                                 int64_t src_layout_dim, int64_t block_quota,
                                 int64_t num_warps_per_block) {
  call("hicache_transfer_kv_per_layer_pf_lf", src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
       layer_id, item_size, src_layout_dim, block_quota, num_warps_per_block);
}

void transfer_kv_per_layer_ph_lf(const Tensor& src_k, const Tensor& dst_k, const Tensor& src_v,
                                 const Tensor& dst_v, const Tensor& src_indices,
                                 const Tensor& dst_indices, int64_t layer_id, int64_t item_size,
                                 int64_t src_layout_dim, int64_t page_size, int64_t head_num,
                                 int64_t block_quota, int64_t num_warps_per_block) {
  call("hicache_transfer_kv_per_layer_ph_lf", src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
       layer_id, item_size, src_layout_dim, page_size, head_num, block_quota, num_warps_per_block);
}

void transfer_kv_all_layer(const Tensor& src_k_layers, const Tensor& dst_k_layers,
                           const Tensor& src_v_layers, const Tensor& dst_v_layers,
                           const Tensor& src_indices, const Tensor& dst_indices, int64_t item_size,
                           int64_t num_layers, int64_t block_quota, int64_t num_warps_per_block) {
  call("hicache_transfer_kv_all_layer", src_k_layers, dst_k_layers, src_v_layers, dst_v_layers,
       src_indices, dst_indices, item_size, num_layers, block_quota, num_warps_per_block);
}

void transfer_kv_all_layer_lf_pf(const Tensor& src_k_layers, const Tensor& dst_k,
                                 const Tensor& src_v_layers, const Tensor& dst_v,
                                 const Tensor& src_indices, const Tensor& dst_indices,
                                 int64_t item_size, int64_t dst_layout_dim, int64_t num_layers,
                                 int64_t block_quota, int64_t num_warps_per_block) {
  call("hicache_transfer_kv_all_layer_lf_pf", src_k_layers, dst_k, src_v_layers, dst_v, src_indices,
       dst_indices, item_size, dst_layout_dim, num_layers, block_quota, num_warps_per_block);
}

void transfer_kv_all_layer_lf_ph(const Tensor& src_k_layers, const Tensor& dst_k,
                                 const Tensor& src_v_layers, const Tensor& dst_v,
                                 const Tensor& src_indices, const Tensor& dst_indices,
                                 int64_t item_size, int64_t dst_layout_dim, int64_t num_layers,
                                 int64_t page_size, int64_t head_num, int64_t block_quota,
                                 int64_t num_warps_per_block) {
  call("hicache_transfer_kv_all_layer_lf_ph", src_k_layers, dst_k, src_v_layers, dst_v, src_indices,
       dst_indices, item_size, dst_layout_dim, num_layers, page_size, head_num, block_quota,
       num_warps_per_block);
}

void transfer_kv_per_layer_mla(const Tensor& src, const Tensor& dst, const Tensor& src_indices,
                               const Tensor& dst_indices, int64_t item_size, int64_t block_quota,
                               int64_t num_warps_per_block) {
  call("hicache_transfer_kv_per_layer_mla", src, dst, src_indices, dst_indices, item_size,
       block_quota, num_warps_per_block);
}

void transfer_kv_per_layer_mla_pf_lf(const Tensor& src, const Tensor& dst,
                                     const Tensor& src_indices, const Tensor& dst_indices,
                                     int64_t layer_id, int64_t item_size, int64_t src_layout_dim,
                                     int64_t block_quota, int64_t num_warps_per_block) {
  call("hicache_transfer_kv_per_layer_mla_pf_lf", src, dst, src_indices, dst_indices, layer_id,
       item_size, src_layout_dim, block_quota, num_warps_per_block);
}

void transfer_kv_all_layer_mla(const Tensor& src_layers, const Tensor& dst_layers,
                               const Tensor& src_indices, const Tensor& dst_indices,
                               int64_t item_size, int64_t num_layers, int64_t block_quota,
                               int64_t num_warps_per_block) {
  call("hicache_transfer_kv_all_layer_mla", src_layers, dst_layers, src_indices, dst_indices,
       item_size, num_layers, block_quota, num_warps_per_block);
}

void transfer_kv_all_layer_mla_lf_pf(const Tensor& src_layers, const Tensor& dst,
                                     const Tensor& src_indices, const Tensor& dst_indices,
                                     int64_t item_size, int64_t dst_layout_dim, int64_t num_layers,
                                     int64_t block_quota, int64_t num_warps_per_block) {
  call("hicache_transfer_kv_all_layer_mla_lf_pf", src_layers, dst, src_indices, dst_indices,
       item_size, dst_layout_dim, num_layers, block_quota, num_warps_per_block);
}

void transfer_kv_direct(const Tensors& src_layers, const Tensors& dst_layers,
                        const Tensor& src_indices, const Tensor& dst_indices, int64_t page_size) {
  call("hicache_transfer_kv_direct", src_layers, dst_layers, src_indices, dst_indices, page_size);
}

void transfer_kv_per_layer_direct_pf_lf(const Tensors& src_ptrs, const Tensors& dst_ptrs,
                                        const Tensor& src_indices, const Tensor& dst_indices,
                                        int64_t layer_id, int64_t page_size) {
  call("hicache_transfer_kv_per_layer_direct_pf_lf", src_ptrs, dst_ptrs, src_indices, dst_indices,
       layer_id, page_size);
}

void transfer_kv_all_layer_direct_lf_pf(const Tensors& src_ptrs, const Tensors& dst_ptrs,
                                        const Tensor& src_indices, const Tensor& dst_indices,
                                        int64_t page_size) {
  call("hicache_transfer_kv_all_layer_direct_lf_pf", src_ptrs, dst_ptrs, src_indices, dst_indices,
       page_size);
}

}  // namespace sglang_hicache

namespace lmcache {

void multi_layer_kv_transfer(const Tensor& key_value, const Tensor& key_value_ptrs,
                             const Tensor& slot_mapping, const c10::Device& paged_memory_device,
                             int64_t page_buffer_size, TransferDirection direction,
                             EngineKVFormat engine_kv_format, int64_t block_size, int64_t head_size,
                             int64_t skip_prefix_n_tokens, int64_t block_stride_elems) {
  call("multi_layer_kv_transfer", key_value, key_value_ptrs, slot_mapping, paged_memory_device,
       page_buffer_size, direction, engine_kv_format, block_size, head_size, skip_prefix_n_tokens,
       block_stride_elems);
}

void multi_layer_kv_transfer_unilateral(const Tensor& key_value, const Tensor& key_value_ptrs,
                                        const Tensor& slot_mapping,
                                        const c10::Device& paged_memory_device,
                                        int64_t page_buffer_size, TransferDirection direction,
                                        EngineKVFormat engine_kv_format) {
  call("multi_layer_kv_transfer_unilateral", key_value, key_value_ptrs, slot_mapping,
       paged_memory_device, page_buffer_size, direction, engine_kv_format);
}

void single_layer_kv_transfer(const Tensor& lmc_key_value_cache, const Tensor& vllm_key_value_cache,
                              const Tensor& slot_mapping, TransferDirection direction,
                              EngineKVFormat engine_kv_format, bool token_major) {
  call("single_layer_kv_transfer", lmc_key_value_cache, vllm_key_value_cache, slot_mapping,
       direction, engine_kv_format, token_major);
}

void single_layer_kv_transfer_sgl(const Tensor& lmc_key_value_cache, const Tensor& sgl_key_cache,
                                  const Tensor& sgl_value_cache, const Tensor& slot_mapping,
                                  TransferDirection direction, bool token_major) {
  call("single_layer_kv_transfer_sgl", lmc_key_value_cache, sgl_key_cache, sgl_value_cache,
       slot_mapping, direction, token_major);
}

void load_and_reshape_flash(const Tensor& key_value, const Tensor& key_cache,
                            const Tensor& value_cache, const Tensor& slot_mapping,
                            int64_t layer_idx) {
  call("load_and_reshape_flash", key_value, key_cache, value_cache, slot_mapping, layer_idx);
}

void reshape_and_cache_back_flash(const Tensor& key_value, const Tensor& key_cache,
                                  const Tensor& value_cache, const Tensor& slot_mapping,
                                  int64_t layer_idx) {
  call("reshape_and_cache_back_flash", key_value, key_cache, value_cache, slot_mapping, layer_idx);
}

void lmcache_memcpy_async(uintptr_t dest, uintptr_t src, size_t nbytes, TransferDirection direction,
                          size_t host_buffer_offset, size_t host_buffer_alignments) {
  call("lmcache_memcpy_async", dest, src, nbytes, direction, host_buffer_offset,
       host_buffer_alignments);
}

}  // namespace lmcache

namespace flashinfer {

void append_paged_kv_cache(const Tensor& append_key, const Tensor& append_value,
                           const Tensor& batch_indices, const Tensor& positions,
                           const Tensor& paged_k_cache, const Tensor& paged_v_cache,
                           const Tensor& kv_indices, const Tensor& kv_indptr,
                           const Tensor& kv_last_page_len, int64_t layout) {
  call("append_paged_kv_cache", append_key, append_value, batch_indices, positions,
       std::vector{paged_k_cache, paged_v_cache}, kv_indices, kv_indptr, kv_last_page_len, layout);
}

void append_paged_mla_kv_cache(const Tensor& append_ckv, const Tensor& append_kpe,
                               const Tensor& batch_indices, const Tensor& positions,
                               const Tensor& ckv_cache, const Tensor& kpe_cache,
                               const Tensor& kv_indices, const Tensor& kv_indptr,
                               const Tensor& kv_last_page_len) {
  call("append_paged_mla_kv_cache", append_ckv, append_kpe, batch_indices, positions, ckv_cache,
       kpe_cache, kv_indices, kv_indptr, kv_last_page_len);
}

void block_sparse_indices_to_vector_sparse_offsets(const Tensor& block_sparse_indices,
                                                   const Tensor& block_sparse_indptr,
                                                   const Tensor& vector_sparse_offsets,
                                                   const Tensor& vector_sparse_indptr,
                                                   const Tensor& kv_len_arr, int64_t stride_block,
                                                   int64_t stride_n, int64_t batch_size,
                                                   int64_t block_size) {
  call("block_sparse_indices_to_vector_sparse_offsets", block_sparse_indices, block_sparse_indptr,
       vector_sparse_offsets, vector_sparse_indptr, kv_len_arr, stride_block, stride_n, batch_size,
       block_size);
}

}  // namespace flashinfer

namespace paged {

void reshape_and_cache(const Tensor& key, const Tensor& value, const Tensor& key_cache,
                       const Tensor& value_cache, const Tensor& slot_mapping,
                       const std::string& /*kv_cache_dtype*/, double k_scale, double v_scale) {
  call("reshape_and_cache", key, value, key_cache, value_cache, slot_mapping, k_scale, v_scale);
}

void reshape_and_cache_fp8(const Tensor& key, const Tensor& value, const Tensor& key_cache,
                           const Tensor& value_cache, const Tensor& slot_mapping,
                           const std::string& kv_cache_dtype, const Tensor& k_scale,
                           const Tensor& v_scale) {
  call("reshape_and_cache_fp8", key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype,
       k_scale, v_scale);
}

void copy_blocks(const Tensors& key_caches, const Tensors& value_caches,
                 const Tensor& block_mapping) {
  call("copy_blocks", key_caches, value_caches, block_mapping);
}

void swap_blocks(const Tensor& src, const Tensor& dst, const Tensor& block_mapping) {
  call("swap_blocks", src, dst, block_mapping);
}

}  // namespace paged

}  // namespace kvferry::torch
