#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/protocol/channels.h"
#include "core/protocol/claims.h"
#include "core/protocol/link_gauge.h"
#include "core/protocol/offer.h"

namespace kvferry::core {

/// What a sender knows of a transfer when it opens it.
struct Opening {
  std::string request;
  Duration timeout{};
  /// By group; where empty, the receivers' count is adopted.
  std::vector<std::optional<int32_t>> num_tokens;
  Payload payload;
  bool payload_later = false;
  /// It is published: any number of receivers fetch it. All its counts are given.
  bool standing = false;
};

/// The sending side of the protocol. It announces what is ready, gathers what it is granted, and
/// confirms what has landed for as long as it holds its pages. Keeping count of what is wanted is
/// the receivers' job.
class SendPipeline final : private Pipeline {
 public:
  SendPipeline(NodeContext& node, Links& links, Channels& channels, Claims& claims,
               StagingBuffers& buffers)
      : node_(node), links_(links), channels_(channels), claims_(claims), buffers_(buffers) {}
  virtual ~SendPipeline() = default;

  /// The request has no other pending transfer on this node.
  void open(ClaimId id, Opening opening);
  /// An Offer has passed the push, and its slots may be read from now on.
  void push(ClaimId id, const Push& push);
  /// `num_tokens` is by group, and set where the stream ends at that token.
  void finish(ClaimId id, Payload payload,
              const std::vector<std::optional<int32_t>>& num_tokens = {});

  /// Starts the gathers that there is room for.
  void pump();
  void on_copied(ChunkKey key, const Copied& copied);
  void on_carried(ChunkKey key, const Carried& carried);
  void on_link_down(LinkId link);
  /// When `pump` has something to do by itself.
  Time next_timer() const;

 private:
  /// A push, as receivers that bind later must still hear of it.
  struct Notice {
    int32_t group = 0;
    RangeSet layers;
    Range tokens;
    TokenSet absent;
  };

  struct Group {
    std::optional<int32_t> num_tokens;
    /// The counts that all its receivers would take.
    int32_t least_tokens = 0;
    int32_t most_tokens = kMaxTokens;
    std::optional<int32_t> skip_tokens = {};
    std::vector<RangeSet> pushed = {};  // by layer
  };

  /// What one receiver has been told, and must be.
  struct Target {
    bool wants_slots = false;
    /// Chunks up to this were granted under other bindings.
    ChunkId earlier_chunk{};
    bool queued = false;
    int64_t ready_count = 0;
    /// The count at the latest Ready of which it may want something.
    int64_t last_wanted = 0;
    /// Chunks whose buffers were taken back, perhaps while it still read them.
    std::set<ChunkId> spoilt = {};
  };

  struct Outflow {
    std::vector<Group> groups;
    std::vector<Notice> notices;
    std::map<LinkId, Target> targets;
    Payload payload;
    bool payload_later = false;
    bool finished = false;
    /// A standing offer's takers that wait for their turn, and when the others last moved.
    std::deque<NodeId> queue;
    Time admitted;
    Time heard;
  };

  struct Chunk {
    ClaimId claim{};
    BufferId buffer;
    int64_t payload_bytes = 0;
    bool compressed = false;
    bool packed = false;
    /// Once it is being carried.
    std::optional<int64_t> wire_bytes = {};
    bool from_pages = false;
    bool dropped = false;
  };

  void on_routed(ClaimState& claim, const PeerPtr& peer, const Route& route,
                 const Message& message) override;
  void on_advice(ClaimState& claim, const Message& message) override;
  void on_peer_failed(ClaimState& claim, const Peer& peer, const Failure& failure) override;
  void stop(ClaimState& claim) override;
  std::string awaited(const ClaimState& claim) const override;

  void on_bind(ClaimState& claim, const PeerPtr& peer, const Bind& bind);
  std::optional<Failure> adopt(const ClaimState& claim, const Peer& peer,
                               const std::vector<Want>& wants);
  std::vector<Want> counts_of(const Outflow& out) const;
  void catch_up(ClaimState& claim, Binding& binding);
  void drop_chunks(const ClaimState& claim, LinkId link);
  void publish_skips(const ClaimState& claim);
  void notify(ClaimState& claim, Binding& binding, const Notice& notice);
  void on_grant(ClaimState& claim, const Peer& peer, const Grant& grant);
  bool can_serve(const ClaimState& claim, const Peer& peer, const Grant& grant) const;
  bool gather_next(std::deque<Grant>& grants);
  void carry(ChunkKey key, int64_t bytes, std::shared_ptr<const action::Copy> pages);
  bool should_compress(const Peer& peer, const Path& path, int32_t group);

  // send_standing.cpp
  void on_taker(ClaimState& claim, const PeerPtr& peer, const Bind& bind);
  void dismiss(ClaimState& claim, const Peer& taker, const std::optional<Failure>& why);
  Time next_turn(const Outflow& out) const;
  void admit_takers();

  NodeContext& node_;
  Links& links_;
  Channels& channels_;
  Claims& claims_;
  StagingBuffers& buffers_;
  std::unordered_map<ClaimId, Outflow> outflows_;
  std::map<LinkId, std::deque<Grant>> grants_;  // waiting for a buffer
  std::map<LinkId, ChunkId> latest_chunks_;
  std::set<ClaimId> with_queues_;
  LinkId last_served_{};
  std::map<ChunkKey, Chunk> chunks_;
  std::map<LinkId, LinkGauge> gauges_;  // where compression is left to choose
};

}  // namespace kvferry::core
