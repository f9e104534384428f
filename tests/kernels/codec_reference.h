#pragma once

#include "kernels/codec_samples.h"

// docs/coding.md, written out slowly and with nothing from the code under test.

namespace kvferry::kernels::reference {

inline void append(Bytes& bytes, uint64_t number, int width) {
  for (int i = 0; i < width; ++i) bytes.push_back(static_cast<std::byte>(number >> 8 * i));
}

inline uint32_t number_at(const Bytes& bytes, size_t offset, int width) {
  uint32_t number = 0;
  for (int i = 0; i < width; ++i) number |= static_cast<uint32_t>(bytes[offset + i]) << 8 * i;
  return number;
}

inline Bytes pad(Bytes bytes) {
  bytes.resize((bytes.size() + 15) / 16 * 16);
  return bytes;
}

inline uint64_t mix(uint64_t state, uint64_t index) {
  uint64_t z = state + (index + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

inline Bytes record_of(const Bytes& block, Element element) {
  if (element == Element::kOpaque || block.size() < 2048) return pad(block);
  constexpr int kCodeBits[] = {0, 3, 6, 7, 6};
  constexpr int kOutliers[] = {0, 24, 4, 8, 8};
  const int code_bits = kCodeBits[static_cast<int>(element)];
  const int escape = (1 << code_bits) - 1;

  Bytes record;
  std::vector<int> keys;
  for (size_t at = 0; at < block.size(); at += is_wide(element) ? 2 : 1) {
    if (is_wide(element)) {
      const uint32_t value = number_at(block, at, 2);
      keys.push_back(static_cast<int>(value >> 7 & 0xff));
      append(record, (value >> 15) * 128 + value % 128, 1);
    } else {
      const uint32_t value = number_at(block, at, 1);
      keys.push_back(static_cast<int>(value % 128 * 2 + value / 128));
    }
  }
  std::vector<int> sorted = keys;
  const auto top = sorted.end() - 1 - kOutliers[static_cast<int>(element)];
  std::nth_element(sorted.begin(), top, sorted.end());
  const int base = std::max(*top - (escape - 1), 0);
  const auto code_of = [&](int key) {
    return key >= base && key < base + escape ? key - base : escape;
  };

  for (size_t group = 0; group < keys.size(); group += 32) {
    for (int bit = 0; bit < code_bits; ++bit) {
      uint64_t word = 0;
      for (int i = 31; i >= 0; --i) word = 2 * word + (code_of(keys[group + i]) >> bit & 1);
      append(record, word, 4);
    }
  }
  append(record, base, 1);
  for (const int key : keys) {
    if (code_of(key) == escape) append(record, key, 1);
  }
  record = pad(record);
  return record.size() < block.size() ? record : block;
}

inline uint64_t sum_of(Bytes block) {
  block.resize(2048);
  const auto keyed = [&](size_t word) {
    return (number_at(block, 4 * word, 4) + mix(0, word)) & 0xffffffff;
  };
  uint64_t sum = 0;
  for (size_t word = 0; word < 512; word += 2) sum += keyed(word) * keyed(word + 1);
  return sum;
}

inline uint64_t seed_of(const Sample& sample) {
  uint64_t seed = sample.nonce;
  const auto absorb = [&](uint64_t high, uint64_t low) { seed = mix(seed, (high << 32) + low); };
  absorb(sample.pieces.size(), sample.tokens);
  for (const ChunkPiece& piece : sample.pieces) {
    absorb(piece.layer, piece.part);
    absorb(piece.first_head, piece.heads);
    absorb(piece.head_bytes, static_cast<uint64_t>(piece.element));
  }
  const std::vector<int32_t>& numbers = sample.token_numbers;
  for (size_t row = 0; row < numbers.size(); ++row) {
    if (numbers[row] != (row == 0 ? 0 : numbers[row - 1] + 1)) absorb(row, numbers[row]);
  }
  return seed;
}

inline Bytes pack(const Sample& sample, bool checksum, bool compress) {
  Bytes plain;
  Bytes coded;
  Bytes directory;
  uint64_t sum = seed_of(sample);
  for (size_t p = 0, index = 0; p < sample.pieces.size(); ++p) {
    const Bytes& rows = sample.rows[p];
    for (size_t at = 0; at < rows.size(); at += 2048, ++index) {
      const Bytes block(&rows[at], rows.data() + std::min(at + 2048, rows.size()));
      if (checksum) sum += mix(sum_of(block), index);
      const Bytes raw = pad(block);
      const Bytes record = compress ? record_of(block, sample.pieces[p].element) : raw;
      plain.insert(plain.end(), raw.begin(), raw.end());
      coded.insert(coded.end(), record.begin(), record.end());
      append(directory, coded.size(), 4);
    }
  }
  coded.insert(coded.end(), directory.begin(), directory.end());
  Bytes packed = coded.size() < plain.size() ? coded : plain;
  if (checksum) append(packed, sum, 8);
  return packed;
}

}  // namespace kvferry::kernels::reference
