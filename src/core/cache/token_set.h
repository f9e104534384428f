#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/cache/ranges.h"

namespace kvferry::core {

/// Some tokens of a request. One range takes no memory, and any other set a bit for each token
/// within its bounds, however finely it is split.
class TokenSet {
 public:
  static constexpr int32_t kWordTokens = 64;

  TokenSet() = default;
  explicit TokenSet(Range range)
      : bounds_(range.empty() ? Range{} : range), count_(bounds_.size()) {}
  explicit TokenSet(const RangeSet& ranges);
  /// Bit `b` of `words[w]` stands for the token `(first_word + w) * kWordTokens + b`.
  TokenSet(int32_t first_word, std::vector<uint64_t> words);

  bool empty() const { return count_ == 0; }
  int32_t count() const { return count_; }
  Range bounds() const { return bounds_; }
  /// Empty for one range. Otherwise they begin with the word of the least token.
  std::span<const uint64_t> words() const { return words_; }

  TokenSet within(Range window) const;
  TokenSet without(const TokenSet& other) const;
  /// Its `count` least tokens that are `from` or more.
  TokenSet first(int32_t count, int32_t from = 0) const;
  TokenSet operator&(const TokenSet& other) const;
  TokenSet operator|(const TokenSet& other) const;
  friend bool operator==(const TokenSet&, const TokenSet&) = default;

  /// In ascending order.
  template <typename Visit>
  void for_each(Visit visit) const {
    for (int32_t index = bounds_.begin / kWordTokens; index * kWordTokens < bounds_.end; ++index) {
      for (uint64_t bits = word(index); bits != 0; bits &= bits - 1)
        visit(index * kWordTokens + std::countr_zero(bits));
    }
  }

  std::string to_string() const;

 private:
  uint64_t word(int32_t index) const;
  template <typename Combine>
  TokenSet combined(const TokenSet& other, Range window, Combine combine) const;

  Range bounds_;
  int32_t count_ = 0;
  std::vector<uint64_t> words_;
};

}  // namespace kvferry::core
