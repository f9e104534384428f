// What a node tells the coordinator, and how far it believes what it is told.

#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "core/protocol/node.h"

namespace kvferry::core {

void Node::on_coordinator_up() {
  coordinator_.emplace(hello().lease, hello().lease, now_);
  for (Word& word : words_) {
    if (auto* const extension = std::get_if<Extend>(&word.message)) {
      extension->duration = std::max(Duration::zero(), word.said + extension->duration - now_);
    }
    word.said = now_;
    tell_coordinator(word.message);
  }
  for (const ClaimId claim : live_claims()) announce(claims_.at(claim));
}

void Node::on_coordinator_down(std::string reason) {
  coordinator_.reset();
  coordinator_trouble_ = std::move(reason);
}

void Node::check_coordinator() {
  if (!coordinator_) return;
  if (coordinator_->expired(now_)) {
    tell_coordinator(Leave{});
    emit(action::Reconnect{});
    on_coordinator_down(silence());
  } else if (coordinator_->heartbeat_due(now_)) {
    tell_coordinator(Heartbeat{});
  }
}

void Node::tell_coordinator(Message message) {
  if (!coordinator_) return;
  coordinator_->spoke(now_);
  emit(action::ToCoordinator{std::move(message)});
}

void Node::remember(Message message) {
  if (words_.size() == kMaxPendingTransfers) words_.pop_front();
  words_.push_back({now_, std::move(message)});
}

void Node::on_coordinator_message(const Message& message) {
  if (coordinator_) {
    coordinator_->heard(now_);
    while (!words_.empty() && words_.front().said + hello().lease < now_) words_.pop_front();
  }
  std::visit(
      Overloaded{
          [&](const Pair& pair) {
            if (ClaimState* const flow = live(pair.claim)) on_pair(*flow, pair);
          },
          [&](const Unneeded& unneeded) {
            if (ClaimState* const flow = live(unneeded.claim)) on_unneeded(*flow, unneeded);
          },
          [&](const Fail& failed) {
            if (ClaimState* const flow = live(failed.claim)) on_fail(*flow, failed);
          },
          [&](const Extend& extension) { extend_here(extension.request, extension.duration); },
          [&](const Refusal& refusal) {
            for (const ClaimId claim : live_claims()) {
              if (!claims_.at(claim).has_all_peers()) fail(claim, refusal.failure);
            }
          },
          [](const auto&) {},
      },
      message);
}

void Node::on_fail(ClaimState& flow, const Fail& failed) {
  // Once bound, a claim knows better than a coordinator that has restarted or lost touch whether
  // its place is its own and whether its peers are alive.
  if (flow.has_all_peers()) {
    if (failed.failure.code == ErrorCode::kDuplicate) return;
    if (failed.lost && (*failed.lost == hello().node || flow.binding_to(*failed.lost) != nullptr)) {
      return;
    }
  }
  fail(flow.id, failed.failure);
}

void Node::announce(const ClaimState& flow) {
  if (!coordinator_) return;
  const Duration left = std::max(Duration::zero(), flow.deadline - now_);
  tell_coordinator(Claim{flow.id, flow.request, flow.wants, left});
  for (int32_t group = 0; group < std::ssize(flow.slots); ++group) {
    report_pages(flow, group, flow.slots[group]);
  }
}

void Node::report_pages(const ClaimState& flow, int32_t group, std::span<const int32_t> slots) {
  constexpr size_t kSlotsPerMessage = kMaxMessageBytes / 2 / sizeof(int32_t);
  for (size_t first = 0; coordinator_ && first < slots.size(); first += kSlotsPerMessage) {
    auto pages =
        pages_of(group, slots.subspan(first, std::min(kSlotsPerMessage, slots.size() - first)));
    if (pages.empty()) continue;
    tell_coordinator(Hold{flow.id, {shard().groups[group].name, std::move(pages)}});
  }
}

std::vector<int32_t> Node::pages_of(int32_t group, std::span<const int32_t> slots) const {
  return pages_under(slots, static_cast<uint32_t>(config_.page_sizes[group]));
}

}  // namespace kvferry::core
