#include "kvferry/copy.h"

#include <gtest/gtest.h>

#include "kernels/arena.h"

namespace kvferry {
namespace {

using kernels::Arena;
using kernels::Memory;

constexpr int kLayers = 3;
constexpr int kHeads = 2;
constexpr int64_t kHeadBytes = 66;
constexpr int64_t kPageSize = 4;
constexpr int64_t kPages = 5;
constexpr int64_t kPlaneBytes = kPages * kPageSize * kHeads * kHeadBytes;
constexpr size_t kPoolBytes = kLayers * kPlaneBytes;

struct Places {
  const char* name;
  Memory cache;
  Memory other;
  Memory slots;
};

void PrintTo(const Places& places, std::ostream* out) { *out << places.name; }

/// Pages of [head, token, bytes].
std::byte* head_in(const Arena& pool, int layer, int64_t slot, int head) {
  return pool.data() + layer * kPlaneBytes +
         ((slot / kPageSize * kHeads + head) * kPageSize + slot % kPageSize) * kHeadBytes;
}

KvCache cache_in(const Arena& pool, Memory memory) {
  Part part{"latent", "uint8", kHeadBytes, kHeads, 0, kPageSize, kPages};
  for (int layer = 0; layer < kLayers; ++layer) {
    part.planes[layer] = {head_in(pool, layer, 0, 0), kPlaneBytes / kPages, kHeadBytes,
                          kPageSize * kHeadBytes};
  }
  return KvCache({memory == Memory::kGpu ? Device::cuda() : Device::host(), {part}});
}

class CacheCopyTest : public testing::TestWithParam<Places> {
 protected:
  void SetUp() override {
    if (GetParam().cache == Memory::kGpu && gpu::count() == 0) GTEST_SKIP() << "no GPU";
  }

  Slots placed(const std::vector<int64_t>& slots) {
    const gpu::Buffer& list = lists_.emplace_back(kernels::upload(GetParam().slots, slots));
    return std::span(reinterpret_cast<const int64_t*>(list.data()), slots.size());
  }

  template <class Visit>
  void for_each_head(const std::vector<int64_t>& slots, Visit visit) {
    for (int layer = 0; layer < kLayers; ++layer) {
      for (size_t token = 0; token < slots.size(); ++token) {
        for (int head = 0; head < kHeads && slots[token] >= 0; ++head) visit(layer, token, head);
      }
    }
  }

  void wait() { check_indices(GetParam().cache == Memory::kGpu ? Device::cuda() : Device::host()); }

  std::mt19937_64 random_{7};
  std::vector<gpu::Buffer> lists_;
};

TEST_P(CacheCopyTest, GatherAndScatterMeetInDenseStaging) {
  const std::vector<int64_t> from{19, 0, -1, 6, 7};
  const std::vector<int64_t> to{1, 2, -1, 18, 9};
  Arena pool(GetParam().cache, kPoolBytes, random_);
  const KvCache cache = cache_in(pool, GetParam().cache);
  const size_t bytes = staging_bytes(cache, from.size());
  ASSERT_EQ(bytes, kLayers * from.size() * kHeads * kHeadBytes);
  Arena staging(GetParam().other, bytes, random_);

  for_each_head(from, [&](int layer, size_t token, int head) {
    const std::byte* row = &pool.expected(head_in(pool, layer, from[token], head));
    const size_t offset = ((layer * from.size() + token) * kHeads + head) * kHeadBytes;
    std::copy_n(row, kHeadBytes, &staging.expected(staging.data() + offset));
    std::copy_n(row, kHeadBytes, &pool.expected(head_in(pool, layer, to[token], head)));
  });
  gather(cache, placed(from), {staging.data(), bytes});
  scatter({staging.data(), bytes}, cache, placed(to), {.max_sms = 2});
  wait();
  EXPECT_TRUE(staging.is_as_expected());
  EXPECT_TRUE(pool.is_as_expected());
}

TEST_P(CacheCopyTest, CopyLeadsFromOneCacheToAnother) {
  const std::vector<int64_t> from{3, 3, 17};
  const std::vector<int64_t> to{0, 19, 4};
  Arena source(GetParam().cache, kPoolBytes, random_);
  Arena destination(GetParam().other, kPoolBytes, random_);
  for_each_head(from, [&](int layer, size_t token, int head) {
    std::copy_n(&source.expected(head_in(source, layer, from[token], head)), kHeadBytes,
                &destination.expected(head_in(destination, layer, to[token], head)));
  });
  copy(cache_in(source, GetParam().cache), placed(from), cache_in(destination, GetParam().other),
       placed(to));
  wait();
  EXPECT_TRUE(destination.is_as_expected());
}

TEST_P(CacheCopyTest, ASlotPastTheEndIsReportedAndChangesNothing) {
  Arena pool(GetParam().cache, kPoolBytes, random_);
  Arena staging(GetParam().other, kPoolBytes, random_);
  const auto scatter_past_the_end = [&] {
    scatter({staging.data(), kPoolBytes}, cache_in(pool, GetParam().cache),
            placed({kPages * kPageSize}));
  };
  if (GetParam().slots == Memory::kGpu) {
    scatter_past_the_end();
    EXPECT_THROW(wait(), std::out_of_range);
  } else {
    EXPECT_THROW(scatter_past_the_end(), std::invalid_argument);
  }
  wait();
  EXPECT_TRUE(pool.is_as_expected());
}

TEST_P(CacheCopyTest, ADestinationThatOverlapsItselfIsRefused) {
  Arena pool(GetParam().cache, kPoolBytes, random_);
  Arena other(GetParam().other, kPoolBytes, random_);
  CacheLayout layout = cache_in(pool, GetParam().cache).layout();
  for (const int64_t shift : {int64_t{0}, kHeadBytes}) {
    layout.parts[0].planes[1].base = pool.data() + shift;
    const KvCache cache(layout);
    EXPECT_THROW(scatter({other.data(), kPoolBytes}, cache, placed({0})), std::invalid_argument);
    EXPECT_THROW(copy(cache_in(other, GetParam().other), placed({0}), cache, placed({0})),
                 std::invalid_argument);
  }
  wait();
  EXPECT_TRUE(pool.is_as_expected());
}

INSTANTIATE_TEST_SUITE_P(
    On, CacheCopyTest,
    testing::Values(Places{"Host", Memory::kHost, Memory::kHost, Memory::kHost},
                    Places{"Gpu", Memory::kGpu, Memory::kGpu, Memory::kGpu},
                    Places{"GpuAndPinned", Memory::kGpu, Memory::kPinned, Memory::kHost},
                    Places{"GpuAndPageable", Memory::kGpu, Memory::kHost, Memory::kHost}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace kvferry
