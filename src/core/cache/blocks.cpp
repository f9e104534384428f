#include "core/cache/blocks.h"

#include <numeric>
#include <utility>

#include "base/assert.h"

namespace kvferry::core {

Blocks::Blocks(std::vector<int32_t> slots)
    : starts_(std::make_shared<const std::vector<int32_t>>(std::move(slots))),
      size_(static_cast<int32_t>(starts_->size())) {}

Blocks::Blocks(std::vector<int32_t> starts, int32_t block_tokens, int32_t offset, int32_t size)
    : starts_(std::make_shared<const std::vector<int32_t>>(std::move(starts))),
      block_tokens_(block_tokens),
      first_(offset),
      size_(size) {
  KVFERRY_ASSERT(size == 0 || offset + size <= std::ssize(*starts_) * block_tokens);
}

std::span<const int32_t> Blocks::starts() const {
  if (size_ == 0) return {};
  return std::span(*starts_).subspan(first_ / block_tokens_,
                                     (offset() + size_ - 1) / block_tokens_ + 1);
}

Blocks Blocks::slice(Range positions) const {
  KVFERRY_ASSERT(positions.begin >= 0 && positions.end <= size_);
  Blocks part = *this;
  part.first_ += positions.begin;
  part.size_ = positions.size();
  return part;
}

bool Blocks::all_below(int64_t num_slots) const {
  if (size_ == 0) return true;
  // No exit from the loop, so that it vectorises. A negative start becomes a large one.
  const std::span<const int32_t> all = starts();
  uint32_t greatest = 0;
  for (const int32_t start : all.first(all.size() - 1))
    greatest = std::max(greatest, static_cast<uint32_t>(start));
  const int64_t last =
      int64_t{static_cast<uint32_t>(all.back())} + (first_ + size_ - 1) % block_tokens_;
  return last < num_slots && (all.size() == 1 || int64_t{greatest} + block_tokens_ <= num_slots);
}

int32_t Blocks::first_difference(const Blocks& other) const {
  if (block_tokens_ == other.block_tokens_ && offset() == other.offset() &&
      std::ranges::equal(starts(), other.starts())) {
    return size_;
  }
  int32_t position = 0;
  while (position < size_ && (*this)[position] == other[position]) ++position;
  return position;
}

TokenSet Blocks::present(int32_t first_token) const {
  if (all_present(starts())) return TokenSet(Range{first_token, first_token + size_});
  constexpr uint32_t kWordTokens = TokenSet::kWordTokens;
  const uint32_t shift = first_token % kWordTokens;
  std::vector<uint64_t> words((shift + size_) / kWordTokens + 1);
  if (block_tokens_ == 1) {  // as for any fine split: a word at a time, and without a branch
    const std::span<const int32_t> slots = starts();
    for (size_t position = 0, bit = shift; uint64_t & word : words) {
      uint64_t bits = 0;
      for (; bit < kWordTokens && position < slots.size(); ++bit)
        bits |= static_cast<uint64_t>(slots[position++] >= 0) << bit;
      word = bits;
      bit = 0;
    }
  } else {
    for_each_block([&](int32_t position, Range slots) {
      for (uint32_t bit = shift + position; bit < shift + position + slots.size(); ++bit)
        words[bit / kWordTokens] |= uint64_t{1} << bit % kWordTokens;
    });
  }
  return {static_cast<int32_t>(first_token / kWordTokens), std::move(words)};
}

std::vector<int32_t> Blocks::expanded() const {
  if (block_tokens_ == 1) return {starts().begin(), starts().end()};
  std::vector<int32_t> all(size_, -1);
  for_each_block([&](int32_t position, Range slots) {
    std::iota(all.begin() + position, all.begin() + position + slots.size(), slots.begin);
  });
  return all;
}

std::vector<int32_t> Blocks::pages(int32_t page_size) const {
  if (page_size == 1 && all_present(starts())) return expanded();
  std::vector<int32_t> pages;
  pages.reserve(size_ / page_size + 2);
  for_each_block([&](int32_t /*position*/, Range slots) {
    for (int32_t page = slots.begin / page_size; int64_t{page} * page_size < slots.end; ++page) {
      if (pages.empty() || pages.back() != page) pages.push_back(page);
    }
  });
  return pages;
}

std::vector<Blocks> SlotTable::add(int32_t first_token, const Blocks& slots) {
  const Range tokens{first_token, first_token + slots.size()};
  std::vector<Blocks> added;
  for (const Range fresh : RangeSet(tokens).without(named_)) {
    added.push_back(slots.slice({fresh.begin - first_token, fresh.end - first_token}));
    present_ = present_ | added.back().present(fresh.begin);
    segments_.emplace(fresh.begin, added.back());
  }
  named_.add(tokens);
  size_ = std::max(size_, tokens.end);
  return added;
}

Blocks SlotTable::select(const TokenSet& tokens) const {
  if (tokens.empty()) return {};
  const Range bounds = tokens.bounds();
  auto segment = segments_.upper_bound(bounds.begin);
  KVFERRY_ASSERT(segment != segments_.begin());
  const auto& [first, blocks] = *--segment;
  if (tokens.words().empty() && bounds.end <= first + blocks.size())
    return blocks.slice({bounds.begin - first, bounds.end - first});

  std::vector<int32_t> slots;
  slots.reserve(tokens.count());
  for (; segment != segments_.end() && segment->first < bounds.end; ++segment) {
    const int32_t start = segment->first;
    const Blocks& list = segment->second;
    const TokenSet some = tokens.within({start, start + list.size()});
    if (list.block_tokens() == 1) {  // as for any fine split, and without a division
      some.for_each(
          [&, all = list.starts()](int32_t token) { slots.push_back(all[token - start]); });
    } else {
      some.for_each([&](int32_t token) { slots.push_back(list[token - start]); });
    }
  }
  KVFERRY_ASSERT(std::ssize(slots) == tokens.count());
  return slots;
}

}  // namespace kvferry::core
