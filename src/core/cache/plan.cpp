#include "core/cache/plan.h"

#include <algorithm>

#include "base/limits.h"

namespace kvferry::core {
namespace {

struct TpRank {
  int32_t rank;
  int32_t size;
};

int32_t divide_up(int32_t a, int32_t b) { return (a + b - 1) / b; }

/// The ranks that hold a head, where there are at least as many ranks as heads.
Range replicas_of(int32_t head, int32_t tp_size, int32_t total_heads) {
  return {divide_up(head * tp_size, total_heads), divide_up((head + 1) * tp_size, total_heads)};
}

/// The heads that `receiver` takes from `sender`. The receivers that want a replicated head are
/// spread evenly over the senders that hold it.
Range heads_between(TpRank sender, TpRank receiver, int32_t total_heads) {
  const Range held = heads_of(sender.rank, sender.size, total_heads);
  const Range wanted = heads_of(receiver.rank, receiver.size, total_heads);
  const Range common{std::max(held.begin, wanted.begin), std::min(held.end, wanted.end)};
  if (common.empty() || sender.size <= total_heads) return common;

  const Range sources = replicas_of(common.begin, sender.size, total_heads);
  const Range takers = receiver.size > total_heads
                           ? replicas_of(common.begin, receiver.size, total_heads)
                           : Range{receiver.rank, receiver.rank + 1};
  const int32_t source =
      sources.begin + (receiver.rank - takers.begin) * sources.size() / takers.size();
  return source == sender.rank ? common : Range{};
}

/// A rank as a sender or as a receiver.
struct Side {
  const Shard& shard;
  Role role;
};

Range heads_with(Side own, TpRank peer, const PartShape& part) {
  const TpRank self{own.shard.tp_rank, own.shard.tp_size};
  return own.role == Role::kSender ? heads_between(self, peer, part.total_heads)
                                   : heads_between(peer, self, part.total_heads);
}

/// The layers of a group in which `own` shares data with a tensor-parallel rank of the other side.
RangeSet layers_with(Side own, const GroupShape& group, TpRank peer) {
  RangeSet layers;
  for (const PartShape& part : group.parts) {
    if (heads_with(own, peer, part).empty()) continue;
    for (const Range range : part.layers) layers.add(range);
  }
  return layers;
}

/// Those of them that this very peer holds.
RangeSet layers_with(Side own, const GroupShape& group, const Shard& peer) {
  const GroupShape* const other = peer.find(group.name);
  if (other == nullptr) return {};
  const RangeSet layers = layers_with(own, group, TpRank{peer.tp_rank, peer.tp_size});
  return layers.without(layers.without(other->layers()));
}

int64_t count_shares(Side own, int32_t peer_tp_size) {
  int64_t shares = 0;
  for (const GroupShape& group : own.shard.groups) {
    for (int32_t rank = 0; rank < peer_tp_size; ++rank) {
      shares += layers_with(own, group, TpRank{rank, peer_tp_size}).count();
    }
  }
  return shares;
}

std::optional<Conversion> conversion_of(const PartShape& sent, const PartShape& held,
                                        int32_t layer) {
  const float source_scale = sent.scale_in(layer);
  const float scale = held.scale_in(layer);
  if (sent.dtype == held.dtype && source_scale == scale) return std::nullopt;
  return Conversion{number_named(sent.dtype).value(), number_named(held.dtype).value(),
                    source_scale, scale};
}

void add_layer(Plan& plan, Side own, const Shard& peer, int32_t group, int32_t layer,
               int64_t max_row_bytes) {
  const GroupShape& shape = own.shard.groups[group];
  for (int32_t index = 0; index < std::ssize(shape.parts); ++index) {
    const PartShape& part = shape.parts[index];
    if (!part.layers.contains({layer, layer + 1})) continue;
    const PartShape& theirs = *peer.find(shape.name)->find(part.name);
    const std::optional<Conversion> conversion = own.role == Role::kSender
                                                     ? conversion_of(part, theirs, layer)
                                                     : conversion_of(theirs, part, layer);
    const int64_t head_bytes = std::min(part.head_bytes, theirs.head_bytes);
    const Range heads = heads_with(own, {peer.tp_rank, peer.tp_size}, part);
    const auto step =
        static_cast<int32_t>(std::clamp<int64_t>(max_row_bytes / head_bytes, 1, kMaxHeads));
    for (int32_t head = heads.begin; head < heads.end; head += step) {
      const Range some{head, std::min(head + step, heads.end)};
      plan.pieces.push_back({group, index, layer, some, some.size() * head_bytes, conversion});
    }
  }
}

}  // namespace

Plan make_plan(const Shard& shard, Role role, const Shard& peer, int64_t max_row_bytes) {
  const Side own{shard, role};
  Plan plan{{}, share_of(shard, role, peer), total_shares(shard, role, peer)};
  for (int32_t group = 0; group < std::ssize(own.shard.groups); ++group) {
    for (const Range layers : layers_with(own, own.shard.groups[group], peer)) {
      for (int32_t layer = layers.begin; layer < layers.end; ++layer) {
        add_layer(plan, own, peer, group, layer, max_row_bytes);
      }
    }
  }
  return plan;
}

int64_t share_of(const Shard& shard, Role role, const Shard& peer) {
  int64_t share = 0;
  for (const GroupShape& group : shard.groups)
    share += layers_with({shard, role}, group, peer).count();
  return share;
}

int64_t total_shares(const Shard& shard, Role role, const Shard& peer) {
  return count_shares({shard, role}, peer.tp_size) * peer.cp_size;
}

bool share_data(const Shard& sender, const Shard& receiver) {
  return share_of(sender, Role::kSender, receiver) > 0;
}

bool is_needed(const Shard& sender, int32_t receiver_tp_size) {
  return count_shares({sender, Role::kSender}, receiver_tp_size) > 0;
}

std::span<const Piece> Region::of(const Plan& plan) const {
  return std::span(plan.pieces).subspan(pieces.begin, pieces.size());
}

int64_t Region::payload_bytes(const Plan& plan) const {
  int64_t bytes = 0;
  for (const Piece& piece : of(plan)) bytes += piece.row_bytes * tokens.count();
  return bytes;
}

int64_t Region::staged_bytes(const Plan& plan) const {
  int64_t bytes = 0;
  for (const Piece& piece : of(plan)) bytes += core::staged_bytes(piece, tokens.count());
  return bytes;
}

bool ChunkCutter::absorb(const Region& next, const Plan& plan) {
  if (next.pieces.begin != rest_.pieces.end || next.tokens != rest_.tokens ||
      plan.pieces[next.pieces.begin].group != plan.pieces[rest_.pieces.begin].group) {
    return false;
  }
  rest_.pieces.end = next.pieces.end;
  return true;
}

void ChunkCutter::start_stripe(const Plan& plan, int64_t chunk_bytes) {
  const std::span<const Piece> pieces = rest_.of(plan);
  const int32_t total = rest_.tokens.count();
  const auto most =
      static_cast<int32_t>(std::min<int64_t>(chunk_bytes / pieces[0].row_bytes, kMaxChunkTokens));
  stripe_tokens_ = divide_up(total, divide_up(total, most));  // even chunks, no small tail
  next_token_ = 0;

  int64_t room = chunk_bytes;
  for (const Piece& piece : pieces.first(std::min<size_t>(pieces.size(), kMaxChunkPieces))) {
    room -= staged_bytes(piece, stripe_tokens_);
    if (room < 0) break;
    ++stripe_pieces_;
  }
}

Region ChunkCutter::cut(const Plan& plan, int64_t chunk_bytes) {
  if (stripe_pieces_ == 0) start_stripe(plan, chunk_bytes);
  Region chunk{{rest_.pieces.begin, rest_.pieces.begin + stripe_pieces_},
               rest_.tokens.first(stripe_tokens_, next_token_)};
  next_token_ = chunk.tokens.bounds().end;
  if (next_token_ == rest_.tokens.bounds().end) {
    rest_.pieces.begin += stripe_pieces_;
    stripe_pieces_ = 0;
  }
  return chunk;
}

}  // namespace kvferry::core
