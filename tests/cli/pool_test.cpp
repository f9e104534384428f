#include "bench/pool.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>
#include <stdexcept>

#include "bench/stopwatch.h"
#include "kernels/convert/numbers.h"

namespace kvferry::bench {
namespace {

constexpr Shape kSmall{"small", 4, 2, 4, 264, 4};
constexpr int64_t kSlots = 64;
const std::vector<int64_t> kLengths{13, 30};

class BenchPool : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (GetParam().is_cuda() && gpu::count() == 0) GTEST_SKIP() << "needs a GPU";
  }

  static void copy_bytes(void* to, const void* from, size_t bytes) {
    if (GetParam().is_cuda()) {
      gpu::memcpy_async(to, from, bytes, nullptr);
      gpu::synchronize(nullptr);
    } else {
      std::memcpy(to, from, bytes);
    }
  }

  /// By the strides that the engine is given.
  static std::byte* head_address(const Part& part, int layer, int slot, int head) {
    const Plane& plane = part.planes.at(layer);
    return static_cast<std::byte*>(plane.base) + slot / part.page_size * plane.page_stride +
           slot % part.page_size * plane.token_stride + head * plane.head_stride;
  }
};

TEST_P(BenchPool, ASampleIsFollowedTokenByTokenAndStillTellsRequestsApart) {
  constexpr size_t kHeadWords = kSmall.head_bytes / sizeof(uint64_t);
  constexpr size_t kRingWords = 1000 * kHeadWords;
  std::vector<uint64_t> sample(kRingWords + 5);
  std::iota(sample.begin(), sample.end(), 0);
  Pool pool(kSmall, {.page_size = 4}, 0, kSlots, GetParam());
  pool.use_sample(sample);
  const SlotList slots = pool.place(kLengths, 1)[1];
  pool.fill(7, slots);
  pool.verify(7, slots);
  EXPECT_THROW(pool.verify(8, slots), std::runtime_error);

  std::array<uint64_t, 2> words{};
  copy_bytes(words.data(), head_address(pool.layout().parts[0], 2, slots[0], 0), sizeof words[0]);
  copy_bytes(&words[1], head_address(pool.layout().parts[0], 2, slots[9], 1), sizeof words[1]);
  EXPECT_EQ(words[1], (words[0] + (9 * kSmall.heads + 1) * kHeadWords) % kRingWords);
}

TEST_P(BenchPool, OneFlippedBitIsNoticed) {
  Pool pool(kSmall, {.page_size = 4}, 0, kSlots, GetParam());
  const SlotList slots = pool.place(kLengths, 1)[0];
  pool.fill(7, slots);
  pool.verify(7, slots);

  std::byte* last = head_address(pool.layout().parts[1], 3, slots.back(), 3) + 263;
  std::byte value{};
  copy_bytes(&value, last, 1);
  value ^= std::byte{0x80};
  copy_bytes(last, &value, 1);
  try {
    pool.verify(7, slots);
    FAIL() << "the flip went unnoticed";
  } catch (const std::runtime_error& error) {
    EXPECT_STREQ(error.what(), "wrong data in request 7: 1 of 13728 words differ from those sent");
  }
}

TEST_P(BenchPool, AnotherRequestsDataAndSwappedTokensAreNoticed) {
  Pool pool(kSmall, {.page_size = 4}, 0, kSlots, GetParam());
  SlotList slots = pool.place(kLengths, 1)[1];
  pool.fill(7, slots);
  EXPECT_THROW(pool.verify(8, slots), std::runtime_error);
  std::swap(slots[0], slots[1]);
  EXPECT_THROW(pool.verify(7, slots), std::runtime_error);
}

TEST_P(BenchPool, PatternFollowsGlobalLayersAndHeadsAcrossLayouts) {
  Pool whole(kSmall, {.page_size = 4}, 0, kSlots, GetParam());
  // The last rank of TP2 x PP2 holds layers 2 and 3, and heads 2 and 3.
  Pool shard(kSmall, {.page_size = 8, .heads_first = true, .tp = 2, .pp = 2}, 3, kSlots,
             GetParam());
  const SlotList from = whole.place(kLengths, 1)[0];
  const SlotList to = shard.place(kLengths, 2)[0];
  whole.fill(5, from);
  const CacheLayout source = whole.layout();
  const CacheLayout destination = shard.layout();
  for (const int part : {0, 1}) {
    for (const int layer : {2, 3}) {
      for (size_t token = 0; token < from.size(); ++token) {
        for (const int head : {0, 1}) {
          copy_bytes(head_address(destination.parts[part], layer, to[token], head),
                     head_address(source.parts[part], layer, from[token], 2 + head), 264);
        }
      }
    }
  }
  EXPECT_NO_THROW(shard.verify(5, to));
}

TEST_P(BenchPool, RequestsGetShuffledPagesOfTheirOwn) {
  const Pool pool(kSmall, {.page_size = 4}, 0, kSlots, GetParam());
  const std::vector<SlotList> requests = pool.place(kLengths, 1);
  std::set<int32_t> pages;
  for (const SlotList& slots : requests) {
    for (const int32_t slot : slots) pages.insert(slot / 4);
  }
  EXPECT_EQ(pages.size(), 4 + 8);
  EXPECT_FALSE(std::is_sorted(requests[1].begin(), requests[1].end()));
}

TEST_P(BenchPool, RunsOfPagesStayTogether) {
  const Pool pool(kSmall, {.page_size = 1, .run_pages = 4}, 0, kSlots + 3, GetParam());
  const SlotList slots = pool.place({{kSlots + 3}}, 1).front();
  for (int token = 0; token < kSlots; ++token)
    EXPECT_EQ(slots[token], slots[token - token % 4] + token % 4);
  EXPECT_FALSE(std::is_sorted(slots.begin(), slots.end()));
  EXPECT_EQ(std::set(slots.begin(), slots.end()).size(), slots.size());
}

TEST_P(BenchPool, AContextParallelRankHoldsAndChecksOnlyItsOwnTokens) {
  Pool pool(kSmall, {.page_size = 4, .cp = 4}, 1, kSlots, GetParam());
  SlotList slots = pool.place(kLengths, 1)[1];
  for (size_t token = 0; token < slots.size(); ++token)
    EXPECT_EQ(slots[token] >= 0, token % 4 == 1);
  pool.fill(7, slots);
  pool.verify(7, slots);
  std::swap(slots[1], slots[2]);
  EXPECT_THROW(pool.verify(7, slots), std::runtime_error);
}

TEST_P(BenchPool, OneFlippedBitOfFp8IsNoticed) {
  Pool pool(kSmall, {.page_size = 4, .values = Values::kFp8}, 0, kSlots, GetParam());
  const SlotList slots = pool.place(kLengths, 1)[0];
  pool.fill(7, slots);
  pool.verify(7, slots);

  std::byte* last = head_address(pool.layout().parts[1], 3, slots.back(), 3) + 131;
  std::byte value{};
  copy_bytes(&value, last, 1);
  value ^= std::byte{1};
  copy_bytes(last, &value, 1);
  EXPECT_THROW(pool.verify(7, slots), std::runtime_error);
}

INSTANTIATE_TEST_SUITE_P(, BenchPool, testing::Values(Device::host(), Device::cuda()),
                         [](const auto& test) { return test.param.is_cuda() ? "Gpu" : "Host"; });

TEST(BenchPattern, Fp8IsRoundedAsTheEngineRoundsIt) {
  using E4m3 = kernels::SmallFloat<uint8_t, 3, false>;
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const auto value = std::bit_cast<float>(bits << 16);
    if (std::isnan(value)) continue;
    ASSERT_EQ(to_fp8(bits), E4m3::from(value / kFp8Scale, /*saturate=*/true).bits) << value;
  }
}

TEST(Percentile, TakesTheNearestRank) {
  std::vector<double> samples;
  for (int value = 200; value > 0; --value) samples.push_back(value);
  EXPECT_EQ(percentile(samples, 0.5), 100);
  EXPECT_EQ(percentile(samples, 0.99), 198);
  EXPECT_EQ(percentile({3}, 0.99), 3);
}

}  // namespace
}  // namespace kvferry::bench
