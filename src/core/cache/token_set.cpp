#include "core/cache/token_set.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace kvferry::core {
namespace {

constexpr int32_t kWordTokens = TokenSet::kWordTokens;

/// The bits of one word that lie in a range.
uint64_t bits_of(Range range, int32_t index) {
  const auto below = [&](int32_t token) {
    const int32_t bits = std::clamp(token - index * kWordTokens, 0, kWordTokens);
    return bits == kWordTokens ? ~uint64_t{0} : (uint64_t{1} << bits) - 1;
  };
  return below(range.end) & ~below(range.begin);
}

}  // namespace

TokenSet::TokenSet(const RangeSet& ranges) : TokenSet(ranges.bounds()) {
  if (count_ == ranges.count()) return;
  const int32_t first = bounds_.begin / kWordTokens;
  count_ = ranges.count();
  words_.resize((bounds_.end - 1) / kWordTokens - first + 1);
  for (const Range range : ranges) {
    for (int32_t index = range.begin / kWordTokens; index * kWordTokens < range.end; ++index)
      words_[index - first] |= bits_of(range, index);
  }
}

TokenSet::TokenSet(int32_t first_word, std::vector<uint64_t> words) {
  while (!words.empty() && words.back() == 0) words.pop_back();
  if (words.empty()) return;
  const auto leading = std::ranges::find_if(words, std::identity()) - words.begin();
  words.erase(words.begin(), words.begin() + leading);
  const auto first = static_cast<int32_t>(first_word + leading);
  const auto end = static_cast<int32_t>(first + words.size());
  bounds_ = {first * kWordTokens + std::countr_zero(words.front()),
             end * kWordTokens - std::countl_zero(words.back())};
  for (const uint64_t bits : words) count_ += std::popcount(bits);
  if (count_ < bounds_.size()) words_ = std::move(words);
}

uint64_t TokenSet::word(int32_t index) const {
  if (words_.empty()) return bits_of(bounds_, index);
  const auto position = static_cast<size_t>(index - bounds_.begin / kWordTokens);
  return position < words_.size() ? words_[position] : 0;
}

template <typename Combine>
TokenSet TokenSet::combined(const TokenSet& other, Range window, Combine combine) const {
  if (window.empty()) return {};
  const int32_t first = window.begin / kWordTokens;
  std::vector<uint64_t> words((window.end - 1) / kWordTokens - first + 1);
  for (int32_t index = first; uint64_t & bits : words) {
    bits = combine(word(index), other.word(index));
    ++index;
  }
  return {first, std::move(words)};
}

TokenSet TokenSet::within(Range window) const { return *this & TokenSet(window); }

TokenSet TokenSet::operator&(const TokenSet& other) const {
  const Range common{std::max(bounds_.begin, other.bounds_.begin),
                     std::min(bounds_.end, other.bounds_.end)};
  if (words_.empty() && other.words_.empty()) return TokenSet(common);
  return combined(other, common, std::bit_and());
}

TokenSet TokenSet::operator|(const TokenSet& other) const {
  if (empty() || other.empty()) return empty() ? other : *this;
  const Range both{std::min(bounds_.begin, other.bounds_.begin),
                   std::max(bounds_.end, other.bounds_.end)};
  if (words_.empty() && other.words_.empty() && count_ + other.count_ >= both.size())
    return TokenSet(both);
  return combined(other, both, std::bit_or());
}

TokenSet TokenSet::without(const TokenSet& other) const {
  const Range cut = other.bounds_;
  if (cut.end <= bounds_.begin || cut.begin >= bounds_.end) return *this;
  if (other.words_.empty() && cut.begin <= bounds_.begin) return within({cut.end, bounds_.end});
  if (other.words_.empty() && cut.end >= bounds_.end) return within({bounds_.begin, cut.begin});
  return combined(other, bounds_, [](uint64_t own, uint64_t theirs) { return own & ~theirs; });
}

TokenSet TokenSet::first(int32_t count, int32_t from) const {
  const Range rest{std::max(from, bounds_.begin), bounds_.end};
  if (words_.empty()) return TokenSet(Range{rest.begin, rest.begin + std::min(count, rest.size())});
  for (int32_t index = rest.begin / kWordTokens; index * kWordTokens < rest.end; ++index) {
    uint64_t bits = word(index) & bits_of(rest, index);
    if (std::popcount(bits) > count) {
      for (; count > 0; --count) bits &= bits - 1;
      return within({rest.begin, index * kWordTokens + std::countr_zero(bits)});
    }
    count -= std::popcount(bits);
  }
  return within(rest);
}

std::string TokenSet::to_string() const {
  if (words_.empty()) return RangeSet(bounds_).to_string();
  RangeSet ranges;
  for_each([&](int32_t token) { ranges.add({token, token + 1}); });
  return ranges.to_string();
}

}  // namespace kvferry::core
