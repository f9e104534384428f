#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/protocol/node.h"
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
};

/// The sending side of the protocol. It announces what is ready, gathers what it is granted, and
/// confirms what has landed for as long as it holds its pages. Keeping count of what is wanted is
/// the receivers' job.
class SenderMachine final : public Node {
 public:
  using Node::Node;

  /// The request has no other pending transfer on this node.
  void open(ClaimId claim, Opening opening);
  /// An Offer has passed the push, and its slots may be read from now on.
  void push(ClaimId claim, const Push& push);
  void finish(ClaimId claim, Payload payload);

  void on_copied(ChunkKey key, const Copied& copied) override;
  void on_carried(ChunkKey key, bool whole) override;

 private:
  /// A push, as receivers that bind later must still hear of it.
  struct Notice {
    int32_t group = 0;
    RangeSet layers;
    Range tokens;
    RangeSet absent;
  };

  struct Group {
    std::optional<int32_t> num_tokens;
    std::optional<int32_t> skip_tokens;
    std::vector<RangeSet> readable;  // by layer
  };

  struct Outflow {
    std::vector<Group> groups;
    std::vector<Notice> notices;
    std::map<NodeId, int64_t> ready_counts;
    Payload payload;
    bool payload_later = false;
    bool finished = false;
  };

  struct Chunk {
    ClaimId claim{};
    std::shared_ptr<const Peer> peer;
    StagingSlot staging;
    Region region;
    bool carrying = false;  // else it is being gathered
  };

  void on_routed(ClaimState& flow, const std::shared_ptr<const Peer>& peer, const Route& route,
                 const Message& message) override;
  void on_unneeded(ClaimState& flow, const Unneeded& unneeded) override;
  void after_peer_down(NodeId peer, const Failure& failure) override;
  void stop(ClaimState& flow) override;
  void pump() override;
  std::string awaited(const ClaimState& flow) const override;

  void on_bind(ClaimState& flow, const std::shared_ptr<const Peer>& peer, const Bind& bind);
  std::optional<Failure> adopt(const ClaimState& flow, const Peer& peer,
                               const std::vector<Want>& wants);
  void publish_skips(const ClaimState& flow);
  void notify(const ClaimState& flow, const Binding& binding, const Notice& notice);
  void on_grant(ClaimState& flow, const Peer& peer, const Grant& grant);
  bool can_serve(const ClaimState& flow, const Peer& peer, const Grant& grant) const;
  bool start_next(NodeId peer, std::deque<Grant>& grants);

  std::unordered_map<ClaimId, Outflow> outflows_;
  std::map<NodeId, std::deque<Grant>> grants_;  // waiting for a staging slot
  NodeId last_served_{};
  std::map<ChunkKey, Chunk> chunks_;
};

}  // namespace kvferry::core
