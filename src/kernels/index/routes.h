#pragma once

#include <cstdint>
#include <limits>
#include <variant>

#include "kernels/index/divisor.h"
#include "kernels/portable.h"

// Where a copy's slots come from. Each source maps a token to its Route, on the CPU or inside a
// kernel, and reads nothing outside the arrays that it was given.

namespace kvferry::kernels {

/// Slots and tokens are counted in 31 bits, addresses in 64.
inline constexpr int64_t kMaxSlots = std::numeric_limits<int32_t>::max();

/// In place of a slot: the token is left out, as the caller asked.
inline constexpr int32_t kSkipped = -1;
/// In place of a slot: the token is left out, because an index points outside its buffer.
inline constexpr int32_t kOutOfRange = -2;

struct Route {
  int32_t source = kSkipped;
  int32_t destination = kSkipped;

  KVFERRY_HOST_DEVICE bool moves() const { return (source | destination) >= 0; }
  KVFERRY_HOST_DEVICE bool out_of_range() const {
    return source == kOutOfRange || destination == kOutOfRange;
  }
};

/// An array of int32 or int64, in memory that whoever runs the copy can read. Null is 0, 1, 2, ...
struct Indices {
  const void* data = nullptr;
  /// In elements.
  int32_t stride = 1;
  bool is_int64 = false;

  KVFERRY_HOST_DEVICE int64_t operator[](int64_t position) const {
    if (data == nullptr) return position;
    return is_int64 ? static_cast<const int64_t*>(data)[position * stride]
                    : static_cast<const int32_t*>(data)[position * stride];
  }

  /// The same of an array that is not null. It has no branch, so a GPU overlaps several.
  KVFERRY_HOST_DEVICE int64_t at(uint32_t position) const {
#ifdef __CUDA_ARCH__
    const uint32_t words_apart = static_cast<uint32_t>(stride) << is_int64;
    const int32_t* words = static_cast<const int32_t*>(data) + uint64_t{position} * words_apart;
    const int32_t low = __ldca(words);
    const int32_t high = __ldca(words + is_int64) >> (is_int64 ? 0 : 31);
    return static_cast<int64_t>(uint64_t{static_cast<uint32_t>(high)} << 32 |
                                static_cast<uint32_t>(low));
#else
    return (*this)[position];
#endif
  }
};

/// What a negative slot means.
enum class Negative : uint8_t { kSkips, kIsOutOfRange, kCountsFromEnd };

/// One slot per token, into a buffer of `capacity` slots.
struct SlotList {
  Indices indices = {};
  int32_t capacity = kMaxSlots;
  Negative negative = Negative::kSkips;

  KVFERRY_HOST_DEVICE int32_t operator[](int64_t token) const { return check(indices[token]); }

  KVFERRY_HOST_DEVICE int32_t check(int64_t slot) const {
    if (slot < 0 && negative == Negative::kSkips) return kSkipped;
    if (slot < 0 && negative == Negative::kCountsFromEnd) slot += capacity;
    return slot >= 0 && slot < capacity ? static_cast<int32_t>(slot) : kOutOfRange;
  }
};

/// A list of slots, or the identity, on each side.
struct ListedRoutes {
  SlotList source = {};
  SlotList destination = {};

  KVFERRY_HOST_DEVICE Route operator()(int32_t token) const {
    // Both loads are under way before either is looked at.
    const int64_t from = source.indices[token];
    const int64_t to = destination.indices[token];
    return {source.check(from), destination.check(to)};
  }
};

/// Token `i` goes to position `positions[i]` of request `requests[i]`, where request `r` owns the
/// pages `pages[page_starts[r]]` up to the next request's first.
struct PageTableRoutes {
  Indices requests;
  Indices positions;
  Indices page_starts;
  Indices pages;
  int32_t num_requests = 0;
  /// The length of `pages`.
  int32_t num_entries = 0;
  /// Pages in the destination.
  int32_t num_pages = 0;
  Divisor page_size;

  KVFERRY_HOST_DEVICE Route operator()(int32_t token) const {
    const Route outside{token, kOutOfRange};
    const int64_t request = requests.at(token);
    const int64_t position = positions.at(token);
    if (!within(request, num_requests) || !within(position, kMaxSlots)) return outside;

    const int64_t start = page_starts.at(static_cast<uint32_t>(request));
    const int64_t end = page_starts.at(static_cast<uint32_t>(request) + 1);
    const uint64_t entry =
        static_cast<uint64_t>(start) + static_cast<uint32_t>(position) / page_size;
    if (start < 0 || entry >= static_cast<uint64_t>(num_entries) ||
        static_cast<int64_t>(entry) >= end) {
      return outside;
    }

    const int64_t page = pages.at(static_cast<uint32_t>(entry));
    if (!within(page, num_pages)) return outside;
    return {token, static_cast<int32_t>(page * page_size.value() +
                                        static_cast<uint32_t>(position) % page_size)};
  }

 private:
  KVFERRY_HOST_DEVICE static bool within(int64_t index, int64_t size) {
    return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
  }
};

/// Tokens come in groups of one size, and the first `lengths[g]` of group `g` go to their slots.
/// The slots of the others may hold anything.
struct ValidPrefixRoutes {
  SlotList destination;
  Indices lengths;
  Divisor group_size;

  KVFERRY_HOST_DEVICE Route operator()(int32_t token) const {
    const auto position = static_cast<uint32_t>(token);
    // Both loads are under way before either is looked at.
    const int64_t length = lengths.at(position / group_size);
    const int64_t slot = destination.indices.at(position);
    return position % group_size < length ? Route{token, destination.check(slot)} : Route{};
  }
};

using Routes = std::variant<ListedRoutes, PageTableRoutes, ValidPrefixRoutes>;

}  // namespace kvferry::kernels
