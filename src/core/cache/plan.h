#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/cache/conversion.h"
#include "core/cache/shard.h"
#include "core/cache/token_set.h"

// Which layers and heads go from which rank to which. Each answer needs only two descriptions, so
// no rank waits for a picture of the whole instance, and no pair of layouts is a special case.

namespace kvferry::core {

/// Some heads of one plane that one sender gives to one receiver.
struct Piece {
  /// `group` and `part` index the shard of the rank that made the plan.
  int32_t group = 0;
  int32_t part = 0;
  int32_t layer = 0;
  /// Global numbers.
  Range heads;
  /// For one token, on the wire.
  int64_t row_bytes = 0;
  std::optional<Conversion> conversion = {};

  bool is_converted_by(Role side) const {
    return conversion && conversion->is_the_senders() == (side == Role::kSender);
  }
};

struct Plan {
  /// By group name, layer, part name and head: the same order on both sides, which lets messages
  /// name pieces by their position.
  std::vector<Piece> pieces;
  /// A rank needs a partner for each group, layer, tp_rank and cp_rank of the other side that
  /// it shares data with. This peer makes up `share` of them, out of `total_shares`: a transfer has
  /// met all its peers when their shares add up.
  int64_t share = 0;
  int64_t total_shares = 0;
};

/// The plan between a shard in that role and a peer without a mismatch. A piece is split where a
/// row would pass `max_row_bytes`, though never inside a head.
Plan make_plan(const Shard& shard, Role role, const Shard& peer, int64_t max_row_bytes);

/// `Plan::share` and `Plan::total_shares`, without the plan.
int64_t share_of(const Shard& shard, Role role, const Shard& peer);
int64_t total_shares(const Shard& shard, Role role, const Shard& peer);

/// Whether their plan has any piece.
bool share_data(const Shard& sender, const Shard& receiver);

/// Whether any rank of an instance with that `tp_size` would read from this sender.
bool is_needed(const Shard& sender, int32_t receiver_tp_size);

/// The room that a piece takes in a chunk, where its rows lie densely, token after token.
constexpr int64_t staged_bytes(const Piece& piece, int32_t tokens) {
  constexpr int64_t kAlignment = 128;
  return (piece.row_bytes * tokens + kAlignment - 1) / kAlignment * kAlignment;
}

/// What one chunk holds: the same tokens of consecutive pieces of one group.
struct Region {
  Range pieces;
  TokenSet tokens;

  std::span<const Piece> of(const Plan& plan) const;
  int64_t payload_bytes(const Plan& plan) const;
  int64_t staged_bytes(const Plan& plan) const;
};

/// Cuts a region of any size into chunks, earlier layers first.
class ChunkCutter {
 public:
  explicit ChunkCutter(Region whole) : rest_(std::move(whole)) {}

  bool done() const { return rest_.pieces.empty(); }
  int32_t next_piece() const { return rest_.pieces.begin; }
  /// Takes in a region that continues this one with the same tokens; false if it does not.
  bool absorb(const Region& next, const Plan& plan);
  /// `chunk_bytes` is a multiple of 128 that holds a row of any piece.
  Region cut(const Plan& plan, int64_t chunk_bytes);

 private:
  void start_stripe(const Plan& plan, int64_t chunk_bytes);

  Region rest_;
  // The first pieces of `rest_` form a stripe, which goes out a few tokens at a time.
  int32_t stripe_pieces_ = 0;
  int32_t stripe_tokens_ = 0;
  int32_t next_token_ = 0;
};

}  // namespace kvferry::core
