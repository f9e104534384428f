// Unpacks damaged chunks. Bytes from nowhere would seldom get past the directory, so the input
// describes a chunk, which is packed, and then says how to damage it.

#include <fuzzer/FuzzedDataProvider.h>

#include <optional>

#include "fuzz/promise.h"
#include "kernels/codec/host.h"
#include "kernels/codec_samples.h"

namespace kvferry::kernels {
namespace {

using fuzz::insist;

void overwrite(Bytes& bytes, FuzzedDataProvider& input) {
  if (bytes.empty()) return;
  const size_t start = input.ConsumeIntegralInRange<size_t>(0, bytes.size() - 1);
  const size_t count = input.ConsumeIntegralInRange<size_t>(1, bytes.size() - start);
  if (input.ConsumeBool()) {
    std::fill_n(&bytes[start], count, std::byte{input.ConsumeIntegral<uint8_t>()});
  } else {
    input.ConsumeData(&bytes[start], std::min<size_t>(count, 64));
  }
}

Sample draw_sample(FuzzedDataProvider& input, std::mt19937_64& random) {
  Sample sample{.tokens = input.ConsumeIntegralInRange(1, 8)};
  for (int pieces = input.ConsumeIntegralInRange(1, 3); pieces > 0; --pieces) {
    const auto element = static_cast<Element>(input.ConsumeIntegralInRange(0, 4));
    const int heads = input.ConsumeIntegralInRange(1, 2);
    Bytes& rows = sample.add(element, heads, input.ConsumeIntegralInRange(1, 512));
    fill_like_kv(rows, element, random, input.ConsumeIntegral<uint8_t>() / 512.0);
    if (input.ConsumeBool()) overwrite(rows, input);
  }
  return sample;
}

Bytes damage(Bytes packed, FuzzedDataProvider& input) {
  for (int faults = input.ConsumeIntegralInRange(1, 4); faults > 0; --faults) {
    const size_t place = input.ConsumeIntegralInRange<size_t>(0, packed.size());
    const size_t count = input.ConsumeIntegralInRange<size_t>(1, 64);
    switch (input.ConsumeIntegralInRange(0, 4)) {
      case 0: packed.resize(place); break;
      case 1: packed.insert(packed.begin() + place, count, std::byte{}); break;
      case 2:
        packed.erase(packed.begin() + place,
                     packed.begin() + std::min(place + count, packed.size()));
        break;
      case 3:
        // The directory is at the end.
        if (count <= packed.size()) input.ConsumeData(&packed[packed.size() - count], 1);
        break;
      default: overwrite(packed, input);
    }
  }
  // With no spare capacity, the sanitizer sees a read past the end.
  return {packed.begin(), packed.end()};
}

void try_input(FuzzedDataProvider& input) {
  std::mt19937_64 random(input.ConsumeIntegral<uint8_t>());
  const bool checksum = input.ConsumeBool();
  const bool compress = input.ConsumeIntegralInRange(0, 7) != 7;
  const Sample sample = draw_sample(input, random);
  Pages pages(sample, random);
  const Bytes full = pages.with_rows(pages.image());
  const auto chunk_in = [&](Bytes& pool) {
    Chunk chunk = pages.chunk_at(pool.data());
    chunk.checksum = checksum;
    chunk.compress = compress;
    return chunk;
  };

  std::optional<Bytes> packed;
  for (const codec::BlockCoder& coder : codec::block_coders()) {
    Bytes pool = full;
    Bytes out(packed_bound(sample.staged_bytes()));
    out.resize(codec::pack(chunk_in(pool), out.data(), coder));
    insist(out == packed.value_or(out), "all coders write the same bytes");
    pool = pages.image();
    insist(codec::unpack(chunk_in(pool), out, coder) == Verdict::kIntact && pool == full,
           "an undamaged chunk arrives");
    packed = std::move(out);
  }

  const Bytes damaged = damage(*packed, input);
  std::optional<std::pair<Verdict, Bytes>> first;
  for (const codec::BlockCoder& coder : codec::block_coders()) {
    Bytes pool = pages.image();
    const Verdict verdict = codec::unpack(chunk_in(pool), damaged, coder);
    insist(pages.with_rows(pool) == full, "nothing but the rows is written");
    insist(!checksum || verdict != Verdict::kIntact || pool == full,
           "a chunk that passes its checksum is right");
    if (!first) first = {verdict, pool};
    insist(*first == std::pair(verdict, pool), "all coders make the same of a damaged chunk");
  }
}

}  // namespace
}  // namespace kvferry::kernels

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  kvferry::kernels::try_input(input);
  return 0;
}
