#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/protocol/channels.h"
#include "core/protocol/claims.h"
#include "core/protocol/turns.h"
#include "core/protocol/window.h"

namespace kvferry::core {

/// What a receiver's caller asks for.
struct Reservation {
  std::string request;
  Duration timeout{};
  /// By group. Tokens without a slot are not wanted.
  std::vector<SlotTable> slots;
  /// By group, or empty. Where one is set, the stream may end at that token or any later.
  std::vector<std::optional<int32_t>> min_tokens = {};
  /// The instance that will send it, if that is known.
  std::string sender = {};
  /// It is a fetch.
  bool standing = false;
};

/// The receiving side of the protocol. It knows what is wanted, cuts what is ready into chunks,
/// grants them in turn, and alone decides whether a chunk may still be written to pages.
class ReceivePipeline final : private Pipeline {
 public:
  ReceivePipeline(NodeContext& node, Links& links, Channels& channels, Claims& claims,
                  StagingBuffers& buffers)
      : node_(node), links_(links), channels_(channels), claims_(claims), buffers_(buffers) {}
  virtual ~ReceivePipeline() = default;

  /// The request has no other pending transfer on this node.
  void reserve(ClaimId id, Reservation reservation);
  /// The slots may be written from now on.
  void on_writable(ClaimId id);

  /// Grants the chunks that there is room for.
  void pump();
  void on_carried(ChunkKey key, const Carried& carried);
  void on_copied(ChunkKey key, const Copied& copied);

  /// Goes on with the pairings that wait for a link to this sender, or for a path from it.
  void approach(NodeId sender);
  void on_unreachable(NodeId sender, const Failure& failure);
  void on_link_down(LinkId link) { windows_.erase(link); }

 private:
  /// From its grant to its confirmation.
  struct Chunk {
    ClaimId claim{};
    /// The claim's, when it was granted. That of a holder that has been left counts for nothing.
    uint32_t round = 0;
    PeerPtr peer;
    BufferId buffer;
    Region region;
    Path path;
    std::optional<Window::Stamp> stamp = {};
    bool offers_pages = false;
    bool scattering = false;
    Landed landed = {};
    /// It counts as the sender's fault only if the sender stands by the chunk.
    std::string_view damage = {};
  };

  /// What one sender has said of one group.
  struct SourceGroup {
    bool in_plan = false;
    /// The tokens that it has announced, in any layer.
    RangeSet seen;
    /// Those of them that are to come from this sender, and from no other of its `cp_size`.
    TokenSet owed;
    /// The sender's own, if its pool may be read.
    SlotTable slots;
  };

  /// What one sender owes one transfer.
  struct Source {
    std::vector<SourceGroup> groups;
    std::vector<RangeSet> announced;  // by piece
    /// The pieces of layers that an earlier holder has delivered.
    RangeSet needless;
    int64_t ready_count = 0;
    std::optional<int64_t> final_ready_count;
    std::deque<ChunkCutter> ungranted;
    std::map<ChunkId, Chunk> landed;  // and not yet confirmed
    // Of what has been announced.
    int64_t ungranted_bytes = 0;
    int64_t unconfirmed_bytes = 0;
    bool accepted = false;
    bool has_slots = false;

    bool sealed() const { return final_ready_count == ready_count; }
    /// Whether all that was announced has landed, but for so many bytes.
    bool lacks_only(int64_t bytes) const;
  };

  struct Inflow {
    std::vector<TokenSet> wanted;  // by group
    /// By group, whether a sender has had the last word on its length.
    std::vector<bool> counted;
    /// By layer, the heads of tokens that have yet to be confirmed.
    std::vector<int64_t> missing;
    std::map<LinkId, Source> sources;
    bool writable = false;
    /// Copies from a holder that it has left are running, and might overwrite those from the next.
    bool draining = false;
    /// Whose payload the claim has: its last layer, and its ranks negated, so that more is better.
    std::array<int32_t, 3> payload_source{-1};
  };

  // receive_binding.cpp: finding senders
  void on_advice(ClaimState& claim, const Message& message) override;
  void on_peer_failed(ClaimState& claim, const Peer& peer, const Failure& failure) override;
  void stop(ClaimState& claim) override;
  void bind(ClaimState& claim, const PeerPtr& peer, ClaimId theirs);
  void shun(ClaimState& claim, const std::string& holder, const Failure& failure);
  void start_round(ClaimState& claim, uint32_t round);
  void drop_chunks(const ClaimState& claim);

  // receive_notices.cpp: what they say that they have
  void on_routed(ClaimState& claim, const PeerPtr& peer, const Route& route,
                 const Message& message) override;
  std::string awaited(const ClaimState& claim) const override;
  void on_accept(ClaimState& claim, Binding& binding, const Accept& accept);
  void on_ready(ClaimState& claim, Binding& binding, const Ready& ready);
  void on_seal(ClaimState& claim, Binding& binding, const Seal& seal);
  std::optional<Failure> take_counts(ClaimState& claim, const Peer& peer,
                                     const std::vector<Want>& counts, bool last_word);
  std::vector<const Source*> team_of(const ClaimState& claim, const Peer& peer);
  std::optional<Failure> find_lack(const ClaimState& claim, const Peer& peer);
  std::optional<std::string> find_unannounced(const ClaimState& claim, const Peer& peer) const;
  std::string name_tokens(const TokenSet& tokens, const Piece& piece) const;
  void release_if_whole(ClaimState& claim, Binding& binding);
  void release_all_whole(ClaimState& claim);
  /// By layer, the heads of so many tokens of a group.
  void add_heads(std::vector<int64_t>& heads, int32_t group, int64_t tokens) const;

  // receive_pipeline.cpp: chunks
  Source& source_of(const ClaimState& claim, const Peer& peer);
  void queue_up(const ClaimState& claim, const Peer& peer, bool was_served = false);
  bool grant_next(LinkId link, const Turns& turns);
  ClaimState* claim_of(const Chunk& chunk);
  ClaimState* finish_copy(const Chunk& chunk, const std::optional<Failure>& failure);
  void scatter(ClaimState& claim, ChunkKey key, Chunk& chunk, const Carried& arrived);
  void land(ClaimState& claim, ChunkId id, Chunk chunk, const Copied& copied);
  void on_confirm(ClaimState& claim, Binding& binding, const Confirm& confirm);
  void grant_again(const ClaimState& claim, Chunk chunk);

  NodeContext& node_;
  Links& links_;
  Channels& channels_;
  Claims& claims_;
  StagingBuffers& buffers_;
  std::unordered_map<ClaimId, Inflow> inflows_;
  std::map<NodeId, std::vector<Pair>> pairings_;  // that wait for their sender
  std::map<LinkId, Turns> turns_;                 // writable claims with something to grant
  std::map<LinkId, Window> windows_;
  LinkId last_served_{};
  std::map<ChunkKey, Chunk> chunks_;  // that hold a buffer
  uint64_t chunks_granted_ = 0;
};

}  // namespace kvferry::core
