#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/protocol/node.h"

namespace kvferry::core {

/// The receiving side of the protocol. It knows what is wanted, cuts what is ready into chunks,
/// grants them in turn, and alone decides whether a chunk may still be written to pages.
class ReceiverMachine final : public Node {
 public:
  using Node::Node;

  /// `slots` is by group, and -1 where a token is not wanted. The request has no other pending
  /// transfer on this node.
  void reserve(ClaimId claim, std::string request, Duration timeout,
               std::vector<std::vector<int32_t>> slots);
  /// The slots may be written from now on.
  void on_writable(ClaimId claim);

  void on_copied(ChunkKey key, const Copied& copied) override;
  void on_carried(ChunkKey key, bool whole) override;

 private:
  /// What one sender owes one transfer.
  struct Source {
    std::vector<RangeSet> announced;  // by piece
    int64_t ready_count = 0;
    std::optional<int64_t> final_ready_count;
    std::deque<ChunkCutter> ungranted;
    std::map<ChunkId, Region> landed;  // and not yet confirmed
    int64_t ungranted_bytes = 0;       // whether pushed or not
    int64_t unconfirmed_bytes = 0;
    bool accepted = false;
    // Of groups in the direct lane: by token, the sender's slots.
    std::map<int32_t, std::vector<int32_t>> slots;
    int64_t direct_bytes = 0;
  };

  struct Inflow {
    std::vector<RangeSet> wanted;        // by group
    std::vector<int64_t> missing_bytes;  // by layer
    std::map<NodeId, Source> sources;
    bool writable = false;
    /// Whose payload the flow has: its last layer, and its rank negated, so that more is better.
    std::pair<int32_t, int32_t> payload_source{-1, 0};
  };

  /// One that holds a staging slot.
  struct Chunk {
    ClaimId claim{};
    StagingSlot staging;
    Region region;
    bool scattering = false;  // else it is on its way
  };

  void on_routed(ClaimState& flow, const std::shared_ptr<const Peer>& peer, const Route& route,
                 const Message& message) override;
  void on_pair(ClaimState& flow, const Pair& pair) override;
  void after_peer_up(const std::shared_ptr<const Peer>& peer) override;
  void after_peer_down(NodeId peer, const Failure& failure) override;
  void stop(ClaimState& flow) override;
  void pump() override;
  std::string awaited(const ClaimState& flow) const override;

  void bind(ClaimState& flow, const std::shared_ptr<const Peer>& peer, ClaimId theirs);
  void on_accept(ClaimState& flow, Binding& binding, const Accept& accept);
  void on_ready(ClaimState& flow, Binding& binding, const Ready& ready);
  void on_confirm(ClaimState& flow, Binding& binding, ChunkId id);
  void check_finished(ClaimState& flow, const Binding& binding);
  void release_if_whole(ClaimState& flow, Binding& binding);
  bool grant_next(NodeId id, std::deque<ClaimId>& turn);
  static void keep_slots(Source& source, int32_t group, const Ready& ready);
  std::optional<std::string> find_unannounced(const ClaimState& flow, const Binding& binding) const;
  std::string name_tokens(const RangeSet& tokens, const Piece& piece) const;

  std::unordered_map<ClaimId, Inflow> inflows_;
  std::map<NodeId, std::vector<Pair>> dialling_;
  std::map<NodeId, std::deque<ClaimId>> turns_;  // writable flows with something to grant
  NodeId last_served_{};
  std::map<ChunkKey, Chunk> chunks_;
  uint64_t chunks_granted_ = 0;
};

}  // namespace kvferry::core
