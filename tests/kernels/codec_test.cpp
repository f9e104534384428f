#include <gtest/gtest.h>

#include <functional>
#include <optional>

#include "kernels/arena.h"
#include "kernels/codec/host.h"
#include "kernels/codec_reference.h"

// Every back end must write the reference's bytes and read them back, so any two can be a
// transfer's sides. Each pack and each unpack draws a layout of its own.

namespace kvferry::kernels {
namespace {

struct Backend {
  const char* name;
  /// On the host: the block coder's name, or empty for what pack.h chooses.
  std::string_view coder = {};
  Memory pages = Memory::kHost;
  Memory staging = Memory::kHost;
  int max_sms = 0;
};

void PrintTo(const Backend& backend, std::ostream* out) { *out << backend.name; }

constexpr Backend kBackends[] = {
    {"Host"},
    {"Portable", "portable"},
    {"Avx2", "avx2"},
    {"Gpu", {}, Memory::kGpu, Memory::kGpu},
    {"GpuOnOneSm", {}, Memory::kGpu, Memory::kGpu, 1},
    {"GpuWithPinnedStaging", {}, Memory::kGpu, Memory::kPinned, 3},
};

constexpr Element kCodedElements[] = {Element::kBfloat16, Element::kFloat16, Element::kFloat8E4,
                                      Element::kFloat8E5};

struct Flags {
  bool checksum = true;
  bool compress = true;
};

Bytes download(Memory memory, const gpu::Buffer& buffer) {
  Bytes bytes(buffer.size());
  transfer(memory, bytes.data(), buffer.data(), bytes.size());
  return bytes;
}

class CodecTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (GetParam().pages == Memory::kGpu) {
      if (gpu::count() == 0) GTEST_SKIP() << "no GPU";
      launcher.emplace(1024, 16384, 16 << 20);
    } else if (!GetParam().coder.empty()) {
      for (const codec::BlockCoder& known : codec::block_coders()) {
        if (known.name == GetParam().coder) coder = &known;
      }
      if (coder == nullptr) GTEST_SKIP() << "this processor lacks the instructions";
    }
  }

  Bytes pack(const Sample& sample, Flags flags) {
    Pages pages(sample, random);
    const gpu::Buffer pool = upload(GetParam().pages, pages.with_rows(pages.image()));
    Chunk chunk = pages.chunk_at(pool.data());
    chunk.checksum = flags.checksum;
    chunk.compress = flags.compress;

    constexpr std::byte kCanary{0xa5};
    const gpu::Buffer out =
        upload(GetParam().staging, Bytes(packed_bound(sample.staged_bytes()), kCanary));
    int64_t bytes = 0;
    if (launcher) {
      launcher->pack(chunk, out.data(), GetParam().max_sms, nullptr);
      gpu::synchronize(nullptr);
      bytes = launcher->packed_bytes();
    } else {
      bytes = coder ? codec::pack(chunk, out.data(), *coder) : pack_on_host(chunk, out.data());
    }
    Bytes packed = download(GetParam().staging, out);
    EXPECT_EQ(std::count(packed.begin() + bytes, packed.end(), kCanary),
              std::ssize(packed) - bytes);
    packed.resize(bytes);
    return packed;
  }

  struct Arrival {
    Verdict verdict;
    bool rows_are_right;
  };

  /// Whatever the bytes, nothing but the chunk's rows may change.
  Arrival unpack(const Sample& sample, const Bytes& packed, bool checksum = true) {
    Pages pages(sample, random);
    const gpu::Buffer pool = upload(GetParam().pages, pages.image());
    Chunk chunk = pages.chunk_at(pool.data());
    chunk.checksum = checksum;

    const gpu::Buffer staging = packed.empty() ? gpu::Buffer() : upload(GetParam().staging, packed);
    const std::span<const std::byte> received(staging.data(), packed.size());
    Verdict verdict{};
    if (launcher) {
      launcher->unpack(chunk, received, GetParam().max_sms, nullptr);
      gpu::synchronize(nullptr);
      verdict = launcher->verdict();
    } else {
      verdict = coder ? codec::unpack(chunk, received, *coder) : unpack_on_host(chunk, received);
    }
    const Bytes expected = pages.with_rows(pages.image());
    const Bytes actual = download(GetParam().pages, pool);
    EXPECT_TRUE(pages.with_rows(actual) == expected) << "bytes outside the rows have changed";
    return {verdict, actual == expected};
  }

  /// Returns the packed length.
  int64_t expect_round_trip(const Sample& sample, Flags flags = {}) {
    const Bytes expected = reference::pack(sample, flags.checksum, flags.compress);
    const Bytes packed = pack(sample, flags);
    EXPECT_TRUE(packed == expected)
        << packed.size() << " bytes for " << expected.size() << ", which first differ at "
        << std::ranges::mismatch(packed, expected).in1 - packed.begin();
    const Arrival arrival = unpack(sample, expected, flags.checksum);
    EXPECT_EQ(arrival.verdict, Verdict::kIntact);
    EXPECT_TRUE(arrival.rows_are_right);
    return std::ssize(packed);
  }

  /// Coded records of both widths, a raw one, and short ones with padding.
  Sample small_sample() {
    Sample sample{.tokens = 9, .token_numbers = {4, 5, 6, 7, 20, 21, 22, 23, 24}, .nonce = 77};
    fill_like_kv(sample.add(Element::kBfloat16, 2, 128), Element::kBfloat16, random);
    fill_like_kv(sample.add(Element::kFloat8E5, 1, 230), Element::kFloat8E5, random);
    fill_with_noise(sample.add(Element::kOpaque, 1, 4), random);
    return sample;
  }

  std::mt19937_64 random{2026};
  std::optional<PackLauncher> launcher;
  const codec::BlockCoder* coder = nullptr;
};

TEST_P(CodecTest, AnyPiecesCrossBetweenAnyLayouts) {
  constexpr int64_t kHeadBytes[] = {1, 2, 3, 4, 6, 24, 30, 64, 128, 129, 256, 656, 1152, 4100};
  constexpr double kNoiseShares[] = {0, 0, 0.01, 0.2, 0.6, 1};
  for (int round = 0; round < 120 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    Sample sample{.tokens = 1 + static_cast<int64_t>(random() % 48), .nonce = random()};
    for (int32_t token = 0; std::ssize(sample.token_numbers) < sample.tokens; ++token) {
      if (random() % 8 != 0) sample.token_numbers.push_back(token);
    }
    for (uint64_t pieces = 1 + random() % 4; pieces > 0; --pieces) {
      const auto element = static_cast<Element>(random() % 5);
      const int heads = 1 + static_cast<int>(random() % 3);
      Bytes& rows = sample.add(element, heads, kHeadBytes[random() % std::size(kHeadBytes)]);
      fill_like_kv(rows, element, random, kNoiseShares[random() % std::size(kNoiseShares)]);
      sample.pieces.back().part = random();
      sample.pieces.back().first_head = static_cast<int32_t>(random() % 64);
    }
    expect_round_trip(sample, {.checksum = round % 2 == 0, .compress = round % 8 >= 2});
  }
}

TEST_P(CodecTest, EveryBitPatternSurvivesInsideAWindow) {
  for (const Element element : kCodedElements) {
    // In order, a block of 16-bit patterns spans eight keys. A one-byte pattern fills its block.
    Sample sample{.tokens = is_wide(element) ? 64 : 256};
    Bytes& rows = sample.add(element, 8, 256);
    for (size_t at = 0; at < rows.size(); ++at) {
      rows[at] = static_cast<std::byte>(is_wide(element) ? at / 2 >> at % 2 * 8 : at / 2048);
    }
    EXPECT_LT(expect_round_trip(sample), sample.payload_bytes());
  }
}

TEST_P(CodecTest, EveryBitPatternSurvivesAsAnEscape) {
  for (const Element element : kCodedElements) {
    // Keys that lie well below the highest escape, many to a block, from a block of the highest.
    // The others are the few that may lie above a block of zeros.
    const size_t width = is_wide(element) ? 2 : 1;
    const uint32_t sign = 1U << (8 * width - 1);
    const uint32_t window = element == Element::kBfloat16 ? 8 << 7
                            : is_wide(element)            ? 64 << 7
                                                          : 64;
    Bytes blocks;
    const auto add_blocks = [&](uint32_t first, uint32_t end, size_t to_a_block, std::byte filler) {
      for (uint32_t i = 0; i < 2 * (end - first); ++i) {
        if (i % to_a_block == 0) blocks.resize(blocks.size() + 2048, filler);
        const uint32_t pattern = i % 2 * sign + first + i / 2;
        const size_t place = i % to_a_block * (2048 / to_a_block) + i % 7 * width;
        std::memcpy(&blocks[blocks.size() - 2048 + place], &pattern, width);
      }
    };
    add_blocks(0, sign - window, 128, std::byte{0xff});
    add_blocks(sign - window, sign, 4, std::byte{});

    Sample sample{.tokens = std::ssize(blocks) / 2048};
    sample.add(element, 1, 2048) = blocks;
    EXPECT_LT(expect_round_trip(sample, {.checksum = false}), sample.payload_bytes());
  }
}

TEST_P(CodecTest, ABlockTakesAnyNumberOfEscapes) {
  for (const Element element : kCodedElements) {
    // Past the number at which each kind of block goes raw.
    Sample sample{.tokens = 660};
    Bytes& rows = sample.add(element, 1, 2048);
    std::ranges::fill(rows, std::byte{0x7f});
    for (int64_t block = 0; block < sample.tokens; ++block) {
      const int64_t bytes = block * (is_wide(element) ? 2 : 1);
      std::fill_n(&rows[block * 2048 + (block % 2 == 0 ? 0 : 2048 - bytes)], bytes, std::byte{});
    }
    expect_round_trip(sample);
  }
}

TEST_P(CodecTest, ChunksAtTheLimitsCross) {
  Sample many_pieces{.tokens = 17};
  for (int i = 0; i < 1024; ++i) {
    Bytes& rows = many_pieces.add(Element::kBfloat16, 1, i % 3 == 0 ? 16 : 128);
    fill_like_kv(rows, Element::kBfloat16, random);
  }
  expect_round_trip(many_pieces);

  // On one SM, a warp then has more than two helpings of the directory.
  Sample many_tokens{.tokens = 16384};
  fill_like_kv(many_tokens.add(Element::kBfloat16, 2, 144), Element::kBfloat16, random);
  expect_round_trip(many_tokens);

  Sample empty;
  empty.add(Element::kBfloat16, 1, 256);
  EXPECT_EQ(expect_round_trip(empty), 8);
  EXPECT_EQ(expect_round_trip(Sample{}, {.checksum = false}), 0);
}

TEST_P(CodecTest, BellShapedBfloat16ShrinksByMoreThanAQuarter) {
  Sample sample{.tokens = 128};
  fill_like_kv(sample.add(Element::kBfloat16, 8, 256), Element::kBfloat16, random);
  EXPECT_GT(static_cast<double>(sample.payload_bytes()) / expect_round_trip(sample), 1.38);
}

TEST_P(CodecTest, WhatDoesNotShrinkGrowsOnlyByItsChecksum) {
  Sample sample{.tokens = 256};
  Bytes& rows = sample.add(Element::kBfloat16, 8, 256);
  fill_with_noise(rows, random);
  EXPECT_EQ(expect_round_trip(sample, {.checksum = false}), sample.payload_bytes());
  // One block that shrinks does not pay for the directory.
  fill_like_kv(std::span(rows).first(2048), Element::kBfloat16, random);
  EXPECT_EQ(expect_round_trip(sample), sample.payload_bytes() + 8);
}

TEST_P(CodecTest, AFlippedBitIsCaughtInEveryByte) {
  const Sample sample = small_sample();
  for (const bool compress : {false, true}) {
    Bytes packed = reference::pack(sample, true, compress);
    for (size_t at = 0; at < packed.size(); ++at) {
      const auto bit = static_cast<std::byte>(1 << random() % 8);
      packed[at] ^= bit;
      ASSERT_NE(unpack(sample, packed).verdict, Verdict::kIntact) << at << " of " << packed.size();
      packed[at] ^= bit;
    }
  }
}

TEST_P(CodecTest, AChunkOfAnotherLengthIsCaughtEvenWithoutAChecksum) {
  const Sample sample = small_sample();
  for (const Flags flags : {Flags{true, true}, {true, false}, {false, true}, {false, false}}) {
    const Bytes whole = reference::pack(sample, flags.checksum, flags.compress);
    for (size_t bytes = 0; bytes < whole.size() + 40; bytes += bytes + 40 < whole.size() ? 4 : 1) {
      if (bytes == whole.size()) continue;
      Bytes packed = whole;
      packed.resize(bytes);
      ASSERT_EQ(unpack(sample, packed, flags.checksum).verdict, Verdict::kMalformed) << bytes;
    }
  }
}

TEST_P(CodecTest, RowsOutOfPlaceAreCaught) {
  Sample sample{.tokens = 32};
  for (int i = 0; i < 2; ++i) fill_with_noise(sample.add(Element::kBfloat16, 2, 128), random);
  const Bytes packed = reference::pack(sample, true, false);
  struct Swap {
    const char* what;
    int64_t bytes;
    int64_t distance;
  };
  for (const Swap swap : {Swap{"heads", 128, 128},
                          {"tokens in a block", 256, 256},
                          {"tokens at the same place in two blocks", 256, 2048},
                          {"blocks", 2048, 2048},
                          {"layers", 8192, 8192}}) {
    Bytes swapped = packed;
    std::swap_ranges(&swapped[0], &swapped[swap.bytes], &swapped[swap.distance]);
    EXPECT_EQ(unpack(sample, swapped).verdict, Verdict::kWrongChecksum) << swap.what;
  }
}

TEST_P(CodecTest, AChunkThatIsStaleOrMeantForOtherRowsIsCaught) {
  const Sample sent = small_sample();
  const std::function<void(Sample&)> differences[] = {
      [](Sample& wanted) { ++wanted.nonce; },
      [](Sample& wanted) { ++wanted.pieces[1].layer; },
      [](Sample& wanted) { ++wanted.pieces[0].part; },
      [](Sample& wanted) { wanted.pieces[0].first_head += 2; },
      [](Sample& wanted) { wanted.pieces[0].heads = 1, wanted.pieces[0].head_bytes = 256; },
      [](Sample& wanted) { ++wanted.token_numbers.back(); },
      [](Sample& wanted) { std::swap(wanted.token_numbers[1], wanted.token_numbers[2]); },
      [](Sample& wanted) { wanted.token_numbers.clear(); },
  };
  for (const bool compress : {false, true}) {
    const Bytes packed = pack(sent, {.compress = compress});
    for (const auto& differ : differences) {
      Sample wanted = sent;
      differ(wanted);
      EXPECT_EQ(unpack(wanted, packed).verdict, Verdict::kWrongChecksum) << &differ - differences;
    }
  }
}

TEST_P(CodecTest, DamageGetsOneVerdictEverywhereAndStaysInTheRows) {
  Sample sample{.tokens = 6};
  for (const Element element : kCodedElements) {
    fill_like_kv(sample.add(element, 1, 1040), element, random);
  }
  const Bytes whole = reference::pack(sample, false, true);
  Pages pages(sample, random);
  Bytes pool = pages.image();
  const Chunk on_host = pages.chunk_at(pool.data());

  int malformed = 0;
  constexpr int kRounds = 300;
  for (int round = 0; round < kRounds && !HasFailure(); ++round) {
    Bytes packed = whole;
    if (round % 3 == 0) {
      // An entry of the directory moves by whole units, or goes far out of the chunk.
      const size_t entry = packed.size() - 4 * (1 + random() % 16);
      packed[entry + random() % 4] ^= static_cast<std::byte>(random() & 0xf0);
    } else {
      // With all bits set, every key escapes.
      const size_t start = random() % packed.size();
      const std::span part = std::span(packed).subspan(start).first(
          std::min<size_t>(size_t{1} << random() % 12, packed.size() - start));
      std::ranges::fill(part, std::byte{0xff});
      if (round % 3 == 1) fill_with_noise(part, random);
    }
    const Verdict verdict = unpack(sample, packed, false).verdict;
    EXPECT_EQ(verdict, codec::unpack(on_host, packed, codec::portable_coder())) << round;
    malformed += verdict == Verdict::kMalformed ? 1 : 0;
  }
  EXPECT_GT(malformed, kRounds / 3);
  EXPECT_LT(malformed, kRounds);
}

TEST_P(CodecTest, AChunkPastTheLimitsIsRefused) {
  const auto expect_refusal = [&](ChunkPiece piece, int64_t tokens, size_t pieces = 1) {
    const std::vector<ChunkPiece> all(pieces, piece);
    const Chunk chunk{.pieces = all, .tokens = tokens};
    if (launcher) {
      EXPECT_THROW(launcher->pack(chunk, nullptr, 0, nullptr), std::invalid_argument);
      EXPECT_THROW(launcher->unpack(chunk, {}, 0, nullptr), std::invalid_argument);
    } else {
      EXPECT_THROW(pack_on_host(chunk, nullptr), std::invalid_argument);
      EXPECT_THROW(unpack_on_host(chunk, {}), std::invalid_argument);
    }
  };
  expect_refusal({.head_bytes = 0}, 1);
  expect_refusal({.head_bytes = int64_t{1} << 62, .heads = 4}, 1);
  expect_refusal({.head_bytes = 1 << 20}, 513, 2);
  if (!launcher) return;
  expect_refusal({.head_bytes = 16}, 1, 1025);
  expect_refusal({.head_bytes = 16}, 16385);
  expect_refusal({.head_bytes = 1 << 20}, 17);
  const gpu::Buffer staging = gpu::Buffer::pinned(256);
  EXPECT_THROW(launcher->pack({}, staging.data() + 8, 0, nullptr), std::invalid_argument);
}

INSTANTIATE_TEST_SUITE_P(Backends, CodecTest, testing::ValuesIn(kBackends),
                         [](const auto& backend) { return backend.param.name; });

TEST(Element, FollowsTorchsNames) {
  EXPECT_EQ(element_of("bfloat16"), Element::kBfloat16);
  EXPECT_EQ(element_of("float16"), Element::kFloat16);
  EXPECT_EQ(element_of("float8_e4m3fn"), Element::kFloat8E4);
  EXPECT_EQ(element_of("float8_e4m3fnuz"), Element::kFloat8E4);
  EXPECT_EQ(element_of("float8_e5m2"), Element::kFloat8E5);
  for (const char* other : {"float32", "uint8", "float8_e8m0fnu", ""}) {
    EXPECT_EQ(element_of(other), Element::kOpaque) << other;
  }
}

}  // namespace
}  // namespace kvferry::kernels
