#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/types.h"
#include "sim/scenario.h"

namespace kvferry::sim {

/// Stands for the bytes of one head of one token.
using Stamp = uint32_t;

/// What a receiver's own stream leaves in its slots before they may be written.
inline constexpr Stamp kBlank = 0;
/// What a slot holds from the moment it is released: someone else's bytes.
inline constexpr Stamp kForeign = 1;

constexpr Stamp stamp_of(int request, int group, int layer, int part, int head, int token) {
  Stamp stamp = 1;
  for (const int field : {request, group, layer, part, head, token}) stamp = stamp << 4 | field;
  return stamp;
}

/// A pool whose slots know their owner, and are given out again the moment they are free.
class Pages {
 public:
  int32_t take(core::ClaimId owner);
  void release(int32_t slot);
  void overwrite(int32_t slot, Stamp stamp) { slots_.at(slot).cells.fill(stamp); }

  bool owned_by(int32_t slot, core::ClaimId claim) const { return slots_.at(slot).owner == claim; }
  /// `head` is a global number.
  Stamp& at(int32_t slot, int layer, int part, int head) {
    return slots_.at(slot).cells.at((layer * kMostParts + part) * kMostHeads + head);
  }

 private:
  struct Slot {
    core::ClaimId owner{};
    std::array<Stamp, size_t{kMostLayers} * kMostParts * kMostHeads> cells{};
  };

  std::vector<Slot> slots_;
  std::vector<int32_t> free_;
};

}  // namespace kvferry::sim
