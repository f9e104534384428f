// From a caller's slots or pages to blocks. This runs on a scheduler's thread, so its loops have no
// exits, and vectorise.

#include <algorithm>
#include <optional>

#include "base/limits.h"
#include "base/require.h"
#include "core/cache/pool.h"

namespace kvferry::core {
namespace {

/// A pool without pages is often handed out in blocks of this size, or a multiple of it.
constexpr int32_t kUsualBlockTokens = 16;

template <typename Number>
std::vector<int32_t> scaled(std::span<const Number> numbers, int32_t factor, int64_t limit,
                            const char* what) {
  std::vector<int32_t> result(numbers.size());
  Number greatest = -1;
  for (size_t i = 0; i < numbers.size(); ++i) {
    greatest = std::max(greatest, numbers[i]);
    result[i] =
        numbers[i] < 0 ? -1 : static_cast<int32_t>(static_cast<uint32_t>(numbers[i]) * factor);
  }
  KVFERRY_REQUIRE(greatest < limit, "{} {} is out of range: the cache has {} {}s", what, greatest,
                  limit, what);
  return result;
}

/// Empty unless each block is a run in the pool, or has no slots at all.
template <typename Slot>
std::optional<Blocks> as_blocks(std::span<const Slot> slots, int32_t block_tokens,
                                int64_t num_slots) {
  const auto size = static_cast<int32_t>(slots.size());
  const auto known = std::ranges::find_if(slots, [](Slot slot) { return slot >= 0; });
  const int64_t phase =
      known == slots.end() ? 0 : (*known - (known - slots.begin())) % block_tokens;
  const auto offset = static_cast<int32_t>((phase + block_tokens) % block_tokens);

  std::vector<int32_t> starts;
  starts.reserve(size / block_tokens + 2);
  for (int32_t position = 0, skipped = offset; position < size; skipped = 0) {
    const auto block = slots.subspan(position, std::min(block_tokens - skipped, size - position));
    const Slot first = block.front();
    position += static_cast<int32_t>(block.size());
    if (first < 0) {
      if (std::ranges::max(block) >= 0) return std::nullopt;
      starts.push_back(-1);
      continue;
    }
    if (first < skipped || first > num_slots - std::ssize(block)) return std::nullopt;
    Slot differences = 0;
    for (size_t i = 0; i < block.size(); ++i)
      differences |= block[i] ^ (first + static_cast<Slot>(i));
    if (differences != 0) return std::nullopt;
    starts.push_back(static_cast<int32_t>(first - skipped));
  }
  return Blocks(std::move(starts), block_tokens, offset, size);
}

template <typename Number>
Blocks read(std::span<const Number> list, const std::optional<Slots::Paging>& paging, int64_t skip,
            const Pool& pool) {
  const std::vector<Part>& parts = pool.layout().parts;
  const auto page_size = static_cast<int32_t>(parts.front().page_size);
  KVFERRY_REQUIRE(!paging || page_size <= kMaxTokens, "Pages need pages of {} tokens or fewer",
                  kMaxTokens);
  if (!paging) {
    list = list.subspan(skip);
    const int32_t block_tokens =
        page_size > 1 && page_size <= kMaxTokens ? page_size : kUsualBlockTokens;
    std::optional<Blocks> blocks = as_blocks(list, block_tokens, pool.num_slots());
    return blocks ? *std::move(blocks) : scaled(list, 1, pool.num_slots(), "slot");
  }

  KVFERRY_REQUIRE(std::ranges::count(parts, page_size, &Part::page_size) == std::ssize(parts),
                  "Pages need one page size, but the parts of this cache have several");
  const int64_t room = std::ssize(list) * page_size;
  KVFERRY_REQUIRE(paging->first_token >= 0 && paging->first_token <= room - paging->num_tokens,
                  "{} pages of {} do not hold {} tokens from token {}", list.size(), page_size,
                  paging->num_tokens, paging->first_token);
  const int64_t begin = paging->first_token + skip;
  const int64_t end = paging->first_token + paging->num_tokens;
  if (begin == end) return {};
  list = list.first((end - 1) / page_size + 1).subspan(begin / page_size);
  return {scaled(list, page_size, pool.num_slots() / page_size, "page"), page_size,
          static_cast<int32_t>(begin % page_size), static_cast<int32_t>(end - begin)};
}

}  // namespace

int32_t Pool::count_tokens(Slots slots) {
  const int64_t count = slots.paging() ? slots.paging()->num_tokens : std::ssize(slots);
  KVFERRY_REQUIRE(count >= 0, "num_tokens is {}; it cannot be negative", count);
  KVFERRY_REQUIRE(count <= kMaxTokens, "{} tokens are more than the limit of {}", count,
                  kMaxTokens);
  return static_cast<int32_t>(count);
}

Blocks Pool::checked(Slots slots, int64_t skip) const {
  skip = std::min<int64_t>(skip, count_tokens(slots));
  const auto as = [&]<typename Number>(Number /*type*/) {
    return read<Number>({static_cast<const Number*>(slots.data()), slots.size()}, slots.paging(),
                        skip, *this);
  };
  return slots.is_int64() ? as(int64_t{}) : as(int32_t{});
}

}  // namespace kvferry::core
