#include "kernels/copy/copy.h"

#include <gtest/gtest.h>

#include <numeric>

#include "kernels/arena.h"
#include "kernels/backends.h"
#include "kernels/block_table.h"

namespace kvferry::kernels {
namespace {

struct Backend {
  const char* name;
  Memory source = Memory::kHost;
  Memory destination = Memory::kHost;
  int max_sms = 0;
  cpu::InstructionSet instructions = cpu::InstructionSet::kPortable;
  cpu::Stores stores = cpu::Stores::kCached;
  bool through_copy_on_host = false;

  bool on_gpu() const { return source != Memory::kHost; }
};

void PrintTo(const Backend& backend, std::ostream* out) { *out << backend.name; }

constexpr Backend kBackends[] = {
    {.name = "Host", .through_copy_on_host = true},
    {.name = "Portable"},
    {.name = "Avx2", .instructions = cpu::InstructionSet::kAvx2},
    {.name = "Avx2Streaming",
     .instructions = cpu::InstructionSet::kAvx2,
     .stores = cpu::Stores::kStreaming},
    {.name = "Avx512", .instructions = cpu::InstructionSet::kAvx512},
    {.name = "Avx512Streaming",
     .instructions = cpu::InstructionSet::kAvx512,
     .stores = cpu::Stores::kStreaming},
    {"Gpu", Memory::kGpu, Memory::kGpu},
    {"GpuOnTwoSms", Memory::kGpu, Memory::kGpu, 2},
    {"GpuToPinned", Memory::kGpu, Memory::kPinned, 1},
    {"GpuFromPinned", Memory::kPinned, Memory::kGpu},
};

/// One side of a pair, before it has a place in memory.
struct Shape {
  int64_t page_size = 1;
  Plane plane;
  int64_t bytes = 0;
  int64_t misalignment = 0;
};

struct PairShape {
  Shape source;
  Shape destination;
  int heads = 1;
  int64_t head_bytes = 0;
};

Shape shape_of(int64_t slots, int64_t page_size, int heads, int64_t head_bytes,
               bool head_major = false, int64_t padding = 0) {
  Shape shape{.page_size = page_size};
  if (head_major) {
    shape.plane.token_stride = head_bytes;
    shape.plane.head_stride = page_size * head_bytes + padding;
    shape.plane.page_stride = heads * shape.plane.head_stride;
  } else {
    shape.plane.head_stride = head_bytes;
    shape.plane.token_stride = heads * head_bytes + padding;
    shape.plane.page_stride = page_size * shape.plane.token_stride + padding;
  }
  shape.bytes = (slots + page_size - 1) / page_size * shape.plane.page_stride;
  return shape;
}

std::byte* address_of(const Plane& plane, int64_t page_size, int64_t slot, int head) {
  return static_cast<std::byte*>(plane.base) + slot / page_size * plane.page_stride +
         slot % page_size * plane.token_stride + head * plane.head_stride;
}

class CopyTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    const auto& available = cpu::instruction_sets();
    if (std::count(available.begin(), available.end(), GetParam().instructions) == 0) {
      GTEST_SKIP() << "the processor lacks these instructions";
    }
    if (!GetParam().on_gpu()) return;
    if (gpu::count() == 0) GTEST_SKIP() << "no GPU";
    launcher_ = std::make_unique<CopyLauncher>(1024, 16384);
  }

  int64_t draw(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % static_cast<uint64_t>(most - least + 1));
  }
  int64_t pick(std::initializer_list<int64_t> values) {
    return values.begin()[draw(0, std::ssize(values) - 1)];
  }

  /// Distinct slots below `capacity`, in ascending runs of `run` slots.
  std::vector<int32_t> shuffled_slots(int64_t tokens, int64_t capacity, int64_t run = 1) {
    std::vector<int64_t> runs(static_cast<size_t>(capacity / run));
    std::iota(runs.begin(), runs.end(), 0);
    std::shuffle(runs.begin(), runs.end(), random_);
    std::vector<int32_t> slots;
    slots.reserve(tokens);
    for (int64_t token = 0; token < tokens; ++token) {
      slots.push_back(
          static_cast<int32_t>(runs.at(static_cast<size_t>(token / run)) * run + token % run));
    }
    return slots;
  }

  void execute(const RowCopy& copy) {
    const Backend& backend = GetParam();
    if (backend.on_gpu()) {
      launcher_->launch(copy, backend.max_sms, nullptr);
      gpu::synchronize(nullptr);
    } else if (backend.through_copy_on_host) {
      copy_on_host(copy);
    } else {
      const std::vector<PlaneBatch> batches = batch_planes(copy.pairs);
      cpu::run(BlockCopy{batches, {copy.source_slots, copy.destination_slots}, copy.tokens},
               backend.stores, backend.instructions);
    }
  }

  /// Lays the planes out at uneven distances, copies, and compares both memories as a whole. An
  /// empty list of slots is the identity.
  testing::AssertionResult copies_exactly(const std::vector<PairShape>& shapes, int64_t tokens,
                                          const std::vector<int32_t>& from,
                                          const std::vector<int32_t>& to) {
    const auto place = [this](const Shape& shape, int64_t& end) {
      const int64_t start = (end / 256 + draw(1, 2)) * 256 + shape.misalignment;
      end = start + shape.bytes;
      return start;
    };
    std::vector<std::pair<int64_t, int64_t>> starts;
    int64_t source_end = 0;
    int64_t destination_end = 0;
    starts.reserve(shapes.size());
    for (const PairShape& shape : shapes) {
      starts.emplace_back(place(shape.source, source_end),
                          place(shape.destination, destination_end));
    }
    // The source ends with its last plane, so that a memory checker sees any read past it.
    Arena source(GetParam().source, static_cast<size_t>(source_end), random_);
    Arena destination(GetParam().destination, static_cast<size_t>(destination_end + 64), random_);

    std::vector<PlanePair> pairs;
    for (size_t i = 0; i < shapes.size(); ++i) {
      const PairShape& shape = shapes[i];
      PlanePair& pair = pairs.emplace_back(
          PlanePair{shape.source.plane, shape.destination.plane, shape.source.page_size,
                    shape.destination.page_size, shape.head_bytes, shape.heads});
      pair.source.base = source.data() + starts[i].first;
      pair.destination.base = destination.data() + starts[i].second;

      for (int64_t token = 0; token < tokens; ++token) {
        const int64_t read = from.empty() ? token : from[static_cast<size_t>(token)];
        const int64_t written = to.empty() ? token : to[static_cast<size_t>(token)];
        for (int head = 0; head < pair.heads && read >= 0 && written >= 0; ++head) {
          std::copy_n(&source.expected(address_of(pair.source, pair.source_page_size, read, head)),
                      pair.head_bytes,
                      &destination.expected(
                          address_of(pair.destination, pair.destination_page_size, written, head)));
        }
      }
    }

    execute({pairs, BlockTable(from).view(), BlockTable(to).view(), tokens});
    auto untouched = source.is_as_expected();
    return untouched ? destination.is_as_expected() : untouched << " in the source";
  }

  std::mt19937_64 random_{20};
  std::unique_ptr<CopyLauncher> launcher_;
};

TEST_P(CopyTest, AnyLayoutGoesToAnyOther) {
  for (int round = 0; round < 60; ++round) {
    const int64_t tokens = pick({1, 2, 31, 32, 33, draw(1, 200)});
    const int64_t capacity = (tokens / 16 + draw(1, 3)) * 16;
    const int64_t word = pick({1, 2, 4, 8, 16, 16, 16});

    std::vector<PairShape> shapes;
    for (int64_t kind = draw(1, 3); kind > 0; --kind) {
      const int heads = static_cast<int>(pick({1, 1, 2, 3, 8}));
      const int64_t head_bytes = word * pick({1, 2, 8, 9, 16, 33, draw(1, 40)});
      const auto side = [&] {
        Shape shape = shape_of(capacity, pick({1, 3, 16, 64}), heads, head_bytes, draw(0, 1) == 1,
                               word * pick({0, 0, 1, 5}));
        shape.misalignment = word * draw(0, 3);
        return shape;
      };
      shapes.insert(shapes.end(), static_cast<size_t>(draw(1, 4)),
                    {side(), side(), heads, head_bytes});
    }
    std::shuffle(shapes.begin(), shapes.end(), random_);

    const auto slots = [&] {
      return draw(0, 2) == 0 ? std::vector<int32_t>()
                             : shuffled_slots(tokens, capacity, pick({1, 16}));
    };
    ASSERT_TRUE(copies_exactly(shapes, tokens, slots(), slots())) << "round " << round;
  }
}

TEST_P(CopyTest, BlocksNeedNotMatchPagesOrEachOther) {
  for (int round = 0; round < 60; ++round) {
    const int64_t tokens = draw(1, 300);
    const auto side = [&] {
      return shape_of(640, pick({1, 3, 16, 64}), 2, 48, draw(0, 3) == 0, pick({0, 0, 16}));
    };
    const auto slots = [&] {
      const int64_t block_tokens = pick({2, 3, 16, 64});
      const int64_t skipped = draw(0, block_tokens - 1);
      std::vector<int32_t> list = shuffled_slots(skipped + tokens, 640, block_tokens);
      list.erase(list.begin(), list.begin() + skipped);
      return list;
    };
    const std::vector<PairShape> shapes(2, {side(), side(), 2, 48});
    ASSERT_TRUE(copies_exactly(shapes, tokens, slots(), slots())) << "round " << round;
  }
}

TEST_P(CopyTest, OddRowsAtOddAddressesAreExact) {
  for (const int64_t row_bytes : {1, 2, 6, 66, 132, 133, 576, 584, 656, 1152, 4097, 40000}) {
    std::vector<PairShape> shapes;
    for (const int64_t offset : {0, 1, 2, 4, 8}) {
      Shape aligned = shape_of(48, 16, 1, row_bytes);
      Shape shifted = aligned;
      shifted.misalignment = offset;
      shapes.push_back({aligned, shifted, 1, row_bytes});
      shapes.push_back({shifted, aligned, 1, row_bytes});
    }
    EXPECT_TRUE(copies_exactly(shapes, 37, shuffled_slots(37, 48), {})) << row_bytes;
    EXPECT_TRUE(copies_exactly(shapes, 37, {}, shuffled_slots(37, 48, 16))) << row_bytes;
  }
}

TEST_P(CopyTest, NegativeSlotsLeaveTheirTokensOut) {
  const Shape shape = shape_of(128, 16, 2, 96, true);
  const std::vector<PairShape> shapes(2, {shape, shape, 2, 96});

  std::vector<int32_t> padded = shuffled_slots(37, 128);
  padded.resize(64, -1);
  std::vector<int32_t> holed = shuffled_slots(64, 128, 16);
  holed[0] = holed[20] = holed[21] = -1;
  for (const auto& slots : {padded, holed, std::vector<int32_t>(64, -1)}) {
    EXPECT_TRUE(copies_exactly(shapes, 64, slots, {}));
    EXPECT_TRUE(copies_exactly(shapes, 64, {}, slots));
  }
}

TEST_P(CopyTest, NothingToCopyChangesNothing) {
  const Shape shape = shape_of(16, 16, 1, 64);
  EXPECT_TRUE(copies_exactly({{shape, shape, 1, 64}}, 0, {}, {}));
  EXPECT_TRUE(copies_exactly({{shape, shape, 1, 0}, {shape, shape, 1, 64}}, 16, {}, {}));
}

TEST_P(CopyTest, TakesAThousandPairsOfManyShapes) {
  std::vector<PairShape> shapes;
  for (int pair = 0; pair < 1024; ++pair) {
    const int64_t head_bytes = pair % 2 == 0 ? 64 : 4 * draw(1, 20);
    shapes.push_back(
        {shape_of(8, 4, 2, head_bytes, true), shape_of(8, 1, 2, head_bytes), 2, head_bytes});
  }
  EXPECT_TRUE(copies_exactly(shapes, 5, shuffled_slots(5, 8), shuffled_slots(5, 8)));
}

TEST_P(CopyTest, TakesSixteenThousandTokens) {
  const std::vector<PairShape> shapes(
      2, {shape_of(20000, 16, 2, 80, true), shape_of(20000, 1, 2, 80), 2, 80});
  EXPECT_TRUE(copies_exactly(shapes, 16384, shuffled_slots(16384, 20000, 16),
                             shuffled_slots(16384, 20000)));
}

TEST_P(CopyTest, ReachesRowsPastFourGibibytes) {
  const Memory memory = GetParam().source;
  if (memory != GetParam().destination) GTEST_SKIP() << "too much memory to pin";
  constexpr int64_t kRowBytes = 1152;
  constexpr int32_t kSlots = 7'600'000;
  // Around the rows at 2^31, 2^32 and 2^33 bytes.
  std::vector<int32_t> slots{kSlots - 1};
  for (const int32_t edge : {1'864'135, 3'728'270, 7'456'540}) {
    slots.insert(slots.end(), {edge - 1, edge, edge + 1});
  }
  const gpu::Buffer pool = allocate(memory, kSlots * kRowBytes);
  const size_t bytes = slots.size() * kRowBytes;
  Arena sent(memory, bytes, random_);
  Arena received(memory, bytes, random_);
  const Plane paged{pool.data(), 64 * kRowBytes, kRowBytes};

  const PlanePair scatter{{sent.data(), kRowBytes}, paged, 1, 64, kRowBytes};
  execute({{&scatter, 1}, nullptr, slots.data(), std::ssize(slots)});
  for (size_t i = 0; i < slots.size(); ++i) {
    std::byte row[kRowBytes];
    transfer(memory, row, pool.data() + slots[i] * kRowBytes, kRowBytes);
    EXPECT_EQ(std::memcmp(row, &sent.expected(sent.data() + i * kRowBytes), kRowBytes), 0)
        << "slot " << slots[i];
  }

  const PlanePair gather{paged, {received.data(), kRowBytes}, 64, 1, kRowBytes};
  execute({{&gather, 1}, slots.data(), nullptr, std::ssize(slots)});
  std::copy_n(&sent.expected(sent.data()), bytes, &received.expected(received.data()));
  EXPECT_TRUE(received.is_as_expected());
}

INSTANTIATE_TEST_SUITE_P(On, CopyTest, testing::ValuesIn(kBackends),
                         testing::PrintToStringParamName());

TEST(DivisorTest, AgreesWithDivision) {
  std::mt19937 random(3);
  for (int round = 0; round < 100'000; ++round) {
    const uint32_t value = std::max<uint32_t>(random() >> (1 + round % 31), 1);
    const Divisor divisor(value);
    for (const uint32_t dividend :
         {0U, value - 1, value, 0x7fffffffU, static_cast<uint32_t>(random() >> 1)}) {
      ASSERT_EQ(dividend / divisor, dividend / value) << dividend << " / " << value;
    }
  }
}

TEST(RowLimitTest, RefusesARowPastOneGibibyte) {
  const PlanePair pair{.head_bytes = kMaxRowBytes / 2 + 1, .heads = 2};
  EXPECT_THROW(copy_on_host({.pairs = {&pair, 1}, .tokens = 1}), std::invalid_argument);
}

}  // namespace
}  // namespace kvferry::kernels
