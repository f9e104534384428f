#include "kernels/index/flag.h"

#include <gtest/gtest.h>

#include "kernels/arena.h"
#include "kvferry/copy.h"
#include "ops/operator.h"

namespace kvferry::ops {
namespace {

using kernels::Arena;
using kernels::Memory;

constexpr int64_t kSlots = 4;
constexpr int64_t kRowBytes = 16;

KvCache cache_at(std::byte* rows, Device device) {
  Part part{"latent", "float16", kRowBytes, 1, 0, 1, kSlots};
  part.planes[0] = {rows, kRowBytes, kRowBytes, kRowBytes};
  return KvCache({device, {part}});
}

/// The test sets a flag as a kernel would. A call that heeds it never reaches CUDA.
class FlagTest : public testing::Test {
 protected:
  static constexpr int kGpu = 1;

  void SetUp() override { real_flags_ = kernels::out_of_range_flags.exchange(flags_.data()); }
  void TearDown() override { kernels::out_of_range_flags = real_flags_; }

  template <class Call>
  void expect_report_from(Call call) {
    flags_[kGpu] = 1;
    EXPECT_THROW(call(), std::out_of_range);
    EXPECT_EQ(flags_[kGpu], 0);
  }

  std::array<uint32_t, kernels::kMaxGpus> flags_{};
  uint32_t* real_flags_ = nullptr;
  std::array<std::byte, kSlots * kRowBytes> on_gpu_{};
  std::array<std::byte, kSlots * kRowBytes> on_host_{};
  const std::vector<int64_t> slots_{0};
};

TEST_F(FlagTest, EveryOperatorReportsTheFlagOfItsTensors) {
  const Tensor tensor{.device = Device::cuda(kGpu)};
  const Argument of_kind[] = {tensor, TensorList{tensor}, int64_t{0}, 0.0,
                              false,  std::string_view()};
  for (const Operator& entry : operators()) {
    if (entry.name() == "lmcache_memcpy_async") continue;  // it takes no tensor
    SCOPED_TRACE(entry.name());
    std::vector<Argument> arguments;
    for (const Parameter& parameter : entry.parameters()) {
      arguments.push_back(of_kind[static_cast<int>(parameter.kind)]);
    }
    expect_report_from([&] { entry([](Device) { return nullptr; }, arguments); });
  }
}

TEST_F(FlagTest, EveryCopyReportsTheFlagOfEitherSide) {
  const KvCache gpu_cache = cache_at(on_gpu_.data(), Device::cuda(kGpu));
  const KvCache host_cache = cache_at(on_host_.data(), Device::host());
  expect_report_from([&] { gather(gpu_cache, slots_, on_host_); });
  expect_report_from([&] { scatter(on_host_, gpu_cache, slots_); });
  expect_report_from([&] { copy(gpu_cache, slots_, host_cache, slots_); });
  expect_report_from([&] { copy(host_cache, slots_, gpu_cache, slots_); });
}

TEST_F(FlagTest, OtherDevicesLeaveAFlagAlone) {
  flags_[kGpu] = 1;
  gather(cache_at(on_gpu_.data(), Device::host()), slots_, on_host_);
  kernels::throw_if_flagged(Device::cuda(0));
  EXPECT_EQ(flags_[kGpu], 1);
}

TEST(GpuFlagTest, ATransfersCopyNeitherSetsNorClearsTheFlag) {
  if (gpu::count() == 0) GTEST_SKIP() << "no GPU";
  std::mt19937_64 random(3);
  Arena pool(Memory::kGpu, kSlots * kRowBytes, random);
  Arena staging(Memory::kGpu, kSlots * kRowBytes, random);
  const KvCache cache = cache_at(pool.data(), Device::cuda());
  const int32_t slots[] = {-1, kSlots};
  const gpu::Buffer list = kernels::upload(Memory::kGpu, std::vector{slots[1]});
  const Slots past_the_end = std::span(reinterpret_cast<const int32_t*>(list.data()), 1);

  kernels::CopyLauncher launcher(1, 1);
  const auto copy_as_a_transfer = [&] {
    const kernels::PlanePair pair{
        {pool.data(), kRowBytes, 0, 0}, {staging.data(), kRowBytes, 0, 0}, 1, 1, kRowBytes};
    launcher.launch({.pairs = {&pair, 1}, .source_slots = {slots}, .tokens = 1}, 0, nullptr);
    gpu::synchronize(nullptr);
  };
  copy_as_a_transfer();
  gather(cache, past_the_end, {staging.data(), kRowBytes});
  gpu::synchronize(nullptr);
  copy_as_a_transfer();
  EXPECT_THROW(gather(cache, std::vector{0}, {staging.data(), kRowBytes}), std::out_of_range);
  check_indices(Device::cuda());
  EXPECT_TRUE(staging.is_as_expected());
}

}  // namespace
}  // namespace kvferry::ops
