#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/protocol/coordinator_machine.h"
#include "core/protocol/node_machine.h"
#include "support/test_pool.h"

namespace kvferry::test {

using namespace std::chrono_literals;

inline constexpr core::Duration kLease = 1s;
inline constexpr core::Duration kTimeout = 30s;

class Cluster;

/// Where a member stands, and what it has to work with.
struct Place {
  Rank rank = {};
  Memory memory = {};
  /// Left empty, "prefill" or "decode".
  std::string instance = {};
  int64_t chunk_bytes = 4096;
  int32_t buffers = 8;
  /// Claims to be on a GPU, so that such a receiver reads such a sender's pool.
  bool direct = false;
  core::Duration clock_offset = {};
  std::vector<std::string> transports = {"staged", "spare"};
};

/// A state machine over a real pool. Each call runs the cluster until it is still.
class Member {
 public:
  Member(Cluster& cluster, core::Role role, const Model& model, const Place& place,
         core::NodeId id);

  TestPool pool;

  core::NodeMachine& node();
  core::NodeId id() const { return node_->hello().node; }

  /// Allocates, fills and offers a whole request.
  void send(const std::string& request, int64_t tokens);
  /// Allocates and reserves. If it ends as done, the pool expects its bytes.
  void receive(const std::string& request, int64_t tokens);

  /// `opening.request` and `opening.timeout` have to be set.
  void open(core::Opening opening);
  /// Fills and pushes the layers of the portion that this rank has.
  void push(const std::string& request, const SlotLists& slots, const Portion& portion);
  void finish(const std::string& request, const std::optional<std::string>& payload = {});
  void reserve(const std::string& request, const SlotLists& slots,
               core::Duration timeout = kTimeout);
  void cancel(const std::string& request);
  void extend(const std::string& request, core::Duration duration);

  struct Transfer {
    core::ClaimId claim{};
    core::Role role{};
    SlotLists slots;
    std::optional<std::map<std::string, int64_t>> skip_tokens;
    std::vector<int32_t> arrived_layers;
    std::optional<core::action::End> end;
  };

  /// Its latest link to another member.
  core::LinkId link_to(const Member& other) const;
  /// The latest channel that it has opened.
  core::ChannelKey channel;
  /// What it has logged as warnings.
  std::vector<std::string> warnings;
  /// The transports over which nothing reaches it.
  std::set<std::string> deaf_to;

  // These hold for its `send` and its `receive`.
  std::string sender_name;
  bool publishes = false;
  bool fetches = false;

  /// The latest with that id.
  const Transfer& transfer(const std::string& request) const {
    return transfers_.at(latest_.at(request));
  }
  /// "pending", "done", or the error's code, such as "peer_lost".
  std::string state(const std::string& request) const;
  std::string error(const std::string& request) const;
  /// It holds no transfer and no buffer.
  bool idle() const { return node_->claims().size() == 0 && node_->buffers_in_use() == 0; }

 private:
  friend class Cluster;

  core::ClaimId begin(const std::string& request, core::Role role);
  std::byte* staged(core::BufferId slot);
  void copy(const core::action::Copy& copy);
  void on_end(core::action::End end);

  Cluster& cluster_;
  Place place_;
  std::unique_ptr<core::NodeMachine> node_;
  std::map<core::ClaimId, Transfer> transfers_;
  std::map<std::string, core::ClaimId> latest_;
  std::vector<std::byte> staging_;
  std::map<core::ChunkKey, core::action::Carry> carries_;
  /// The other end of each link.
  std::map<core::LinkId, std::pair<Member*, core::LinkId>> links_;
  std::map<core::ChannelKey, std::string> transports_;
  core::LinkId link_{};
  bool welcomed_ = false;
  bool alive_ = true;
  bool frozen_ = false;
};

/// Something on its way, which a test may hold back, drop, repeat or reorder.
struct Step {
  enum class Kind : uint8_t { kMessage, kGather, kWire, kScatter };

  Kind kind{};
  /// Null for the coordinator.
  const Member* from = nullptr;
  const Member* to = nullptr;
  core::Message message;
  std::function<void()> run;

  template <typename Body>
  bool is() const {
    return kind == Kind::kMessage && std::holds_alternative<Body>(message);
  }
};

/// A coordinator and its members, on a network that takes no time and a clock that the test moves.
/// Messages go through the wire format, and bytes through the one copy.
class Cluster {
 public:
  Member& sender(const Model& model, const Place& place = {});
  Member& receiver(const Model& model, const Place& place = {});

  Member& node(const Model& model, const Place& place = {});

  /// Steps for which it says true go to `held`.
  std::function<bool(const Step&)> hold;
  std::vector<Step> held;
  void run(const Step& step);
  /// Stops holding, and runs what was held.
  void release();

  void advance(core::Duration duration);
  /// Its links close.
  void kill(Member& member);
  /// It neither hears nor speaks any more.
  static void freeze(Member& member) { member.frozen_ = true; }
  /// What was sent to it meanwhile arrives.
  void thaw(Member& member);
  /// Whatever is held on its links dies with it.
  void stop_coordinator();
  void start_coordinator();

 private:
  friend class Member;

  Member& add(core::Role role, const Model& model, const Place& place);
  core::CoordinatorMachine& coordinator();
  void join(Member& member);
  void to_coordinator(Member& from, const core::Message& message);
  void deliver();
  void perform(Member& one, core::Action action);
  void dial(Member& receiver, const core::action::Dial& request);
  void start_carry(Member& one, const core::action::Carry& request);
  static void carry(Member& sender, core::ChunkKey key);
  void settle();

  core::Time now_{2h};
  std::unique_ptr<core::CoordinatorMachine> coordinator_ =
      std::make_unique<core::CoordinatorMachine>();
  uint64_t links_made_ = 0;
  std::deque<Member> members_;
  std::deque<Step> steps_;
  std::vector<Step> frozen_steps_;
};

}  // namespace kvferry::test
