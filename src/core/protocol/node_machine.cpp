#include "core/protocol/node_machine.h"

#include <algorithm>
#include <utility>

namespace kvferry::core {

std::vector<Action> NodeMachine::take_actions() {
  // Whichever goes first may take the last buffer, so they take turns at that.
  const int32_t in_use = buffers_.in_use();
  if (sends_first_) sending_.pump();
  receiving_.pump();
  if (!sends_first_) sending_.pump();
  if (buffers_.in_use() > in_use) sends_first_ = !sends_first_;
  channels_.note_shortages(buffers_.take_shortages());
  advance_closing();
  return std::exchange(node_.actions, {});
}

void NodeMachine::on_timer() {
  claims_.on_timer();
  links_.on_timer();
  channels_.on_timer();
  advance_closing();
}

Time NodeMachine::next_timer() const {
  return std::min({claims_.next_timer(), links_.next_timer(), channels_.next_timer(),
                   sending_.next_timer(), phase_deadline_});
}

void NodeMachine::on_copied(ChunkKey key, const Copied& copied) {
  key.channel.role == Role::kSender ? sending_.on_copied(key, copied)
                                    : receiving_.on_copied(key, copied);
}

void NodeMachine::on_carried(ChunkKey key, const Carried& carried) {
  key.channel.role == Role::kSender ? sending_.on_carried(key, carried)
                                    : receiving_.on_carried(key, carried);
}

void NodeMachine::on_peer_message(LinkId link, const Message& message) {
  const Route* const route = route_of(message);
  route != nullptr ? claims_.on_routed(link, *route, message) : channels_.on_message(link, message);
}

void NodeMachine::on_peer_down(NodeId node, LinkId link, const Failure& failure) {
  channels_.on_link_down(link);
  claims_.on_peer_lost(link, Role::kBoth, failure);
  sending_.on_link_down(link);
  receiving_.on_link_down(link);
  receiving_.on_unreachable(node, failure);
}

void NodeMachine::on_paths_lost(const Peer& sender, const Failure& failure) {
  claims_.on_peer_lost(sender.link, Role::kReceiver, failure);
  receiving_.on_unreachable(sender.hello.node, failure);
}

void NodeMachine::close(Duration drain) {
  if (phase_ > Phase::kDraining) return;
  phase_ = Phase::kDraining;
  phase_deadline_ = std::min(phase_deadline_, node_.now + drain);
}

void NodeMachine::advance_closing() {
  const auto enter = [this](Phase phase, Time deadline) {
    phase_ = phase;
    phase_deadline_ = deadline;
  };
  if (phase_ == Phase::kDraining && (claims_.size() == 0 || node_.now >= phase_deadline_)) {
    claims_.fail_all({ErrorCode::kCancelled, node_.name + " was closed"});
    enter(Phase::kCancelling, Time::max());
  }
  // A claim that has failed is still there while a copy of its runs.
  if (phase_ == Phase::kCancelling && claims_.size() == 0) {
    claims_.leave_coordinator();
    node_.emit(action::StopListening{});
    links_.drop_all({ErrorCode::kPeerLost, "it was closed"});
    enter(Phase::kParting, node_.now + node_.patience.parting);
  }
  if (phase_ == Phase::kParting &&
      ((links_.empty() && channels_.empty()) || node_.now >= phase_deadline_)) {
    enter(Phase::kClosed, Time::max());
  }
}

}  // namespace kvferry::core
