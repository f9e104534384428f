// Each function of kvferry::torch once. The operators behind them are tested in depth from Python.

#include "kvferry/torch.h"

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>
#include <gtest/gtest.h>

namespace kvferry::torch {
namespace {

using lmcache::EngineKVFormat;
using lmcache::TransferDirection;

/// Two rows of K and of V, which most tests send to slots 5 and 2 of a pool of two pages of four.
class TorchTest : public testing::TestWithParam<c10::DeviceType> {
 protected:
  static constexpr int64_t kRow = 8;
  static constexpr int64_t kRowBytes = kRow * sizeof(float);

  void SetUp() override {
    if (GetParam() == c10::kCUDA && !at::hasCUDA()) GTEST_SKIP() << "no GPU";
    rows_ = at::arange(1, 1 + 4 * kRow, c10::kFloat).view({2, 2, kRow}).to(GetParam());
    pool_ = rows_.new_zeros({2, 8, kRow});
    low_ = list({0, 1});
    high_ = list({5, 2});
  }

  Tensor list(std::vector<int64_t> values) const {
    return at::from_blob(values.data(), {std::ssize(values)}, c10::kLong).clone().to(GetParam());
  }
  Tensor table(const Tensors& tensors) const {
    std::vector<int64_t> addresses;
    for (const Tensor& tensor : tensors) {
      addresses.push_back(reinterpret_cast<int64_t>(tensor.data_ptr()));
    }
    return list(addresses);
  }
  /// [2, pages, page_size, heads, head_size]
  Tensor pages() const { return pool_.view({2, 2, 4, 1, kRow}); }

  /// Whether the pool holds the rows and nothing else. Empties it.
  bool arrived() {
    check_indices(pool_.device());
    const bool same = pool_.equal(pool_.new_zeros(pool_.sizes()).index_copy(1, high_, rows_));
    pool_.zero_();
    return same;
  }

  Tensor rows_, pool_, low_, high_;
};

TEST_P(TorchTest, SglangTransfersCountElements) {
  using namespace sglang;  // NOLINT(google-build-using-namespace)
  transfer_kv_per_layer(rows_[0], pool_[0], rows_[1], pool_[1], low_, high_, kRow);
  EXPECT_TRUE(arrived());
  transfer_kv_all_layer(rows_[0], pool_[0], rows_[1], pool_[1], low_, high_, kRow, 1, 0, 0);
  EXPECT_TRUE(arrived());
  for (int i : {0, 1}) transfer_kv_per_layer_mla(rows_[i], pool_[i], low_, high_, kRow);
  EXPECT_TRUE(arrived());
  transfer_kv_all_layer_mla(rows_, pool_, low_, high_, kRow, 2, 2 * kRow, 8 * kRow);
  EXPECT_TRUE(arrived());

  transfer_kv_per_layer_direct(rows_[0], pool_[0], rows_[1], pool_[1], low_, high_, 1);
  EXPECT_TRUE(arrived());
  transfer_kv_all_layer_direct(rows_, pool_, rows_.slice(0, 1), pool_.slice(0, 1), low_, high_, 1,
                               1);
  EXPECT_TRUE(arrived());
  for (int i : {0, 1}) transfer_kv_per_layer_mla_direct(rows_[i], pool_[i], low_, high_, 1);
  EXPECT_TRUE(arrived());
  transfer_kv_all_layer_mla_direct(rows_, pool_, low_, high_, 1, 2);
  EXPECT_TRUE(arrived());
}

TEST_P(TorchTest, SglangStoresAPrefixAndMovesInPlace) {
  sglang::set_kv_buffer_prefix_valid_tiled(rows_[0], rows_[1], pool_[0], pool_[1], list({2, 5}),
                                           list({2}), kRowBytes, kRowBytes, kRowBytes, kRowBytes, 2,
                                           kRowBytes);
  sglang::copy_all_layer_kv_cache(table(pool_.unbind()), list({kRowBytes, kRowBytes}), high_,
                                  list({2, 5}));
  EXPECT_TRUE(arrived());
}

TEST_P(TorchTest, HicacheTransfersCountBytes) {
  using namespace sglang_hicache;  // NOLINT(google-build-using-namespace)
  const Tensor k = rows_[0], v = rows_[1], to_k = pool_[0], to_v = pool_[1];
  transfer_kv_per_layer(k, to_k, v, to_v, low_, high_, kRowBytes);
  EXPECT_TRUE(arrived());
  transfer_kv_per_layer_pf_lf(k, to_k, v, to_v, low_, high_, 0, kRowBytes, kRowBytes);
  EXPECT_TRUE(arrived());
  transfer_kv_per_layer_ph_lf(k, to_k, v, to_v, low_, high_, 0, kRowBytes, kRowBytes, 1, 2);
  EXPECT_TRUE(arrived());
  transfer_kv_all_layer(table({k}), table({to_k}), table({v}), table({to_v}), low_, high_,
                        kRowBytes, 1);
  EXPECT_TRUE(arrived());
  transfer_kv_all_layer_lf_pf(table({k}), to_k, table({v}), to_v, low_, high_, kRowBytes, kRowBytes,
                              1);
  EXPECT_TRUE(arrived());
  transfer_kv_all_layer_lf_ph(table({k}), to_k, table({v}), to_v, low_, high_, kRowBytes, kRowBytes,
                              1, 1, 2);
  EXPECT_TRUE(arrived());

  transfer_kv_per_layer_mla(k, to_k, low_, high_, kRowBytes);
  transfer_kv_per_layer_mla_pf_lf(v, to_v, low_, high_, 0, kRowBytes, kRowBytes);
  EXPECT_TRUE(arrived());
  transfer_kv_all_layer_mla(table({k}), table({to_k}), low_, high_, kRowBytes, 1);
  transfer_kv_all_layer_mla_lf_pf(table({v}), to_v, low_, high_, kRowBytes, kRowBytes, 1);
  EXPECT_TRUE(arrived());

  transfer_kv_direct({k, v}, {to_k, to_v}, low_, high_, 1);
  EXPECT_TRUE(arrived());
  transfer_kv_per_layer_direct_pf_lf({k.view({2, 1, 1, kRow})}, {to_k}, low_, high_, 0, 1);
  transfer_kv_all_layer_direct_lf_pf({v}, {to_v.view({8, 1, 1, kRow})}, low_, high_, 1);
  EXPECT_TRUE(arrived());
}

TEST_P(TorchTest, LmcacheTransfersGoEitherWay) {
  constexpr auto kIn = TransferDirection::H2D;
  const Tensor buffer = rows_.unsqueeze(1);
  lmcache::multi_layer_kv_transfer(buffer, table({pool_}), high_, GetParam(), 8, kIn,
                                   EngineKVFormat::NL_X_TWO_NB_BS_NH_HS, 4);
  EXPECT_TRUE(arrived());
  lmcache::multi_layer_kv_transfer_unilateral(buffer, table(pool_.unbind()), high_, GetParam(), 8,
                                              kIn, EngineKVFormat::TWO_X_NL_X_NBBS_NH_HS);
  EXPECT_TRUE(arrived());
  lmcache::single_layer_kv_transfer(rows_, pages(), high_, kIn,
                                    EngineKVFormat::NL_X_TWO_NB_BS_NH_HS);
  EXPECT_TRUE(arrived());
  lmcache::single_layer_kv_transfer_sgl(rows_.transpose(0, 1), pages()[0], pages()[1], high_, kIn,
                                        true);
  EXPECT_TRUE(arrived());

  const Tensor loaded = buffer.new_zeros(buffer.sizes());
  const Tensor on_host = loaded.cpu().clone();
  lmcache::reshape_and_cache_back_flash(buffer, pages()[0], pages()[1], high_, 0);
  lmcache::load_and_reshape_flash(loaded, pages()[0], pages()[1], high_, 0);
  lmcache::lmcache_memcpy_async(reinterpret_cast<uintptr_t>(on_host.data_ptr()),
                                reinterpret_cast<uintptr_t>(loaded.data_ptr()), loaded.nbytes(),
                                TransferDirection::D2H, 10, 16);
  EXPECT_TRUE(arrived());
  EXPECT_TRUE(on_host.equal(buffer.cpu()));
}

TEST_P(TorchTest, FlashinferFollowsThePageTable) {
  const Tensor owned = list({1, 0}), starts = list({0, 2}), batch = list({0, 0});
  const Tensor positions = list({1, 6}), fresh = rows_.unsqueeze(2);
  flashinfer::append_paged_kv_cache(fresh[0], fresh[1], batch, positions, pages()[0], pages()[1],
                                    owned, starts, list({3}), 0);
  EXPECT_TRUE(arrived());
  flashinfer::append_paged_mla_kv_cache(rows_[0], rows_[1], batch, positions, pages()[0].squeeze(2),
                                        pages()[1].squeeze(2), owned, starts, list({3}));
  EXPECT_TRUE(arrived());

  const Tensor offsets = list({9, 9, 9, 9, 9, 9}).to(c10::kInt);
  flashinfer::block_sparse_indices_to_vector_sparse_offsets(owned, starts, offsets, starts,
                                                            list({5}), 4, 1, 1, 4);
  EXPECT_TRUE(offsets.to(c10::kLong).equal(list({4, 5, 6, 7, 0, 9})));
}

TEST_P(TorchTest, PagedOperatorsScaleAndKeepTheirOrder) {
  const Tensor fresh = rows_.unsqueeze(2), cache = pages().transpose(2, 3);
  paged::reshape_and_cache(fresh[0].div(2), fresh[1].mul(4).to(c10::kBFloat16), cache[0], cache[1],
                           high_, "auto", 2, 0.25);
  EXPECT_TRUE(arrived());

  const Tensor fp8 = cache.to(c10::kFloat8_e4m3fn), scale = rows_[0][0][1];
  paged::reshape_and_cache_fp8(fresh[0], fresh[1], fp8[0], fp8[1], high_, "fp8", scale, scale);
  cache.copy_(fp8);
  rows_ = rows_.div(2).to(c10::kFloat8_e4m3fn).to(c10::kFloat);
  EXPECT_TRUE(arrived());

  for (int i : {0, 1}) paged::swap_blocks(rows_[i], pool_[i], list({0, 2, 1, 1}).view({2, 2}));
  paged::copy_blocks({pool_[0]}, {pool_[1]}, list({2, 5, 1, 2, -1, 1}).view({3, 2}));
  EXPECT_TRUE(arrived());
}

TEST_P(TorchTest, VllmOperatorsTakeVllmsArguments) {
  const Tensor fresh = rows_.unsqueeze(2), cache = pages(), scale = rows_[0][0][1];
  vllm::reshape_and_cache_flash(fresh[0], fresh[1], cache[0], cache[1], high_, "auto", scale,
                                scale);
  EXPECT_TRUE(arrived());

  for (int i : {0, 1}) {
    vllm::concat_and_cache_mla(rows_[i].narrow(1, 0, 3), rows_[i].narrow(1, 3, kRow - 3),
                               cache[i].squeeze(2), high_, "auto", scale);
  }
  EXPECT_TRUE(arrived());

  const Tensor pairs = low_.unsqueeze(1).repeat({1, 2});
  pairs.select(1, 1).copy_(high_);
  for (int i : {0, 1}) vllm::swap_blocks(rows_[i], pool_[i], kRow * sizeof(float), pairs);
  EXPECT_TRUE(arrived());
}

TEST_P(TorchTest, MisuseThrowsAndWritesNothing) {
  EXPECT_THROW(sglang::transfer_kv_per_layer_mla(rows_.to(c10::kHalf), pool_, low_, high_, kRow),
               std::invalid_argument);
  EXPECT_THROW(paged::swap_blocks(Tensor(), pool_, low_), std::invalid_argument);
  EXPECT_THROW(
      {
        sglang::transfer_kv_per_layer_mla(rows_, pool_, low_, list({16, -1}), kRow);
        check_indices(pool_.device());
      },
      std::out_of_range);
  EXPECT_FALSE(pool_.any().is_nonzero());
}

TEST_P(TorchTest, ABadIndexIsThrownByTheCallOrByTheNext) {
  EXPECT_THROW(
      {
        sglang::transfer_kv_per_layer_mla(rows_, pool_, low_, list({16, -1}), kRow);
        ASSERT_FALSE(pool_.any().is_nonzero());  // waits for the kernel
        sglang::transfer_kv_per_layer_mla(rows_, pool_, low_, high_, kRow);
      },
      std::out_of_range);
  check_indices(pool_.device());
  EXPECT_FALSE(pool_.any().is_nonzero());
}

INSTANTIATE_TEST_SUITE_P(On, TorchTest, testing::Values(c10::kCPU, c10::kCUDA),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace kvferry::torch
