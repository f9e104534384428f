#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/protocol/channels.h"
#include "core/protocol/claims.h"

namespace kvferry::core {

/// The receiving side of the protocol. It knows what is wanted, cuts what is ready into chunks,
/// grants them in turn, and alone decides whether a chunk may still be written to pages.
class ReceivePipeline final : private Pipeline {
 public:
  ReceivePipeline(NodeContext& node, Links& links, Channels& channels, Claims& claims,
                  StagingBuffers& buffers)
      : node_(node), links_(links), channels_(channels), claims_(claims), buffers_(buffers) {}
  virtual ~ReceivePipeline() = default;

  /// `slots` is by group, and -1 where a token is not wanted. The request has no other pending
  /// transfer on this node.
  void reserve(ClaimId id, std::string request, Duration timeout,
               std::vector<std::vector<int32_t>> slots);
  /// The slots may be written from now on.
  void on_writable(ClaimId id);

  /// Grants the chunks that there is room for.
  void pump();
  void on_carried(ChunkKey key, const Carried& carried);
  void on_copied(ChunkKey key, const Copied& copied);

  /// Goes on with the pairings that wait for a link to this sender, or for a path from it.
  void approach(NodeId sender);
  void on_unreachable(NodeId sender, const Failure& failure);

 private:
  /// From its grant to its confirmation.
  struct Chunk {
    ClaimId claim{};
    PeerPtr peer;
    BufferId buffer;
    Region region;
    Path path;
    bool offers_pages = false;
    bool scattering = false;
    Landed landed = {};
    /// It counts as the sender's fault only if the sender stands by the chunk.
    std::string_view damage = {};
  };

  /// What one sender owes one transfer.
  struct Source {
    std::vector<RangeSet> announced;  // by piece
    int64_t ready_count = 0;
    std::optional<int64_t> final_ready_count;
    std::deque<ChunkCutter> ungranted;
    std::map<ChunkId, Chunk> landed;  // and not yet confirmed
    int64_t ungranted_bytes = 0;      // whether pushed or not
    int64_t unconfirmed_bytes = 0;
    bool accepted = false;
    bool has_slots = false;
    /// Of groups whose pool may be read: by token, the sender's slots.
    std::map<int32_t, std::vector<int32_t>> slots;
  };

  struct Inflow {
    std::vector<RangeSet> wanted;        // by group
    std::vector<int64_t> missing_bytes;  // by layer
    std::map<LinkId, Source> sources;
    bool writable = false;
    /// Whose payload the claim has: its last layer, and its rank negated, so that more is better.
    std::pair<int32_t, int32_t> payload_source{-1, 0};
  };

  using Turn = std::pair<ClaimId, NodeId>;

  void on_routed(ClaimState& claim, const PeerPtr& peer, const Route& route,
                 const Message& message) override;
  void on_advice(ClaimState& claim, const Message& message) override;
  void stop(ClaimState& claim) override;
  std::string awaited(const ClaimState& claim) const override;

  void bind(ClaimState& claim, const PeerPtr& peer, ClaimId theirs);
  void on_accept(ClaimState& claim, Binding& binding, const Accept& accept);
  void on_ready(ClaimState& claim, Binding& binding, const Ready& ready);
  void on_confirm(ClaimState& claim, Binding& binding, const Confirm& confirm);
  void check_finished(ClaimState& claim, const Binding& binding);
  void release_if_whole(ClaimState& claim, Binding& binding);
  bool grant_next(std::deque<Turn>& turns);
  void scatter(ClaimState& claim, ChunkKey key, Chunk& chunk, const Carried& arrived);
  void land(ClaimState& claim, ChunkId id, Chunk chunk, const Copied& copied);
  void grant_again(Chunk chunk);
  Source& source_of(const ClaimState& claim, const Peer& peer);
  static void keep_slots(Source& source, int32_t group, const Ready& ready);
  std::optional<std::string> find_unannounced(const ClaimState& claim,
                                              const Binding& binding) const;
  std::string name_tokens(const RangeSet& tokens, const Piece& piece) const;

  NodeContext& node_;
  Links& links_;
  Channels& channels_;
  Claims& claims_;
  StagingBuffers& buffers_;
  std::unordered_map<ClaimId, Inflow> inflows_;
  std::map<NodeId, std::vector<Pair>> pairings_;  // that wait for their sender
  std::map<LinkId, std::deque<Turn>> turns_;      // writable claims with something to grant
  LinkId last_served_{};
  std::map<ChunkKey, Chunk> chunks_;  // that hold a buffer
  uint64_t chunks_granted_ = 0;
};

}  // namespace kvferry::core
