// What a node tells the coordinator, and how far it believes what it is told.

#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "core/protocol/claims.h"

namespace kvferry::core {

void Claims::on_coordinator_up() {
  coordinator_.emplace(node_.hello.lease, node_.hello.lease, node_.now);
  if (draining_) tell_coordinator(Drain{});
  for (Word& word : words_) {
    if (auto* const extension = std::get_if<Extend>(&word.message)) {
      extension->duration = std::max(Duration::zero(), word.said + extension->duration - node_.now);
    }
    word.said = node_.now;
    tell_coordinator(word.message);
  }
  for (const ClaimId id : live_claims()) announce_with_pages(claims_.at(id));
}

void Claims::on_coordinator_down(std::string reason) {
  coordinator_.reset();
  coordinator_trouble_ = std::move(reason);
}

void Claims::leave_coordinator() {
  tell_coordinator(Leave{});
  on_coordinator_down("this node has left it");
}

void Claims::announce_draining() {
  if (!std::exchange(draining_, true)) tell_coordinator(Drain{});
}

void Claims::check_coordinator() {
  if (!coordinator_) return;
  if (coordinator_->expired(node_.now)) {
    tell_coordinator(Leave{});
    node_.emit(action::Reconnect{});
    on_coordinator_down(fmt::format("silent for {:g} s", Seconds(node_.hello.lease).count()));
  } else if (coordinator_->heartbeat_due(node_.now)) {
    tell_coordinator(Heartbeat{});
  }
}

void Claims::tell_coordinator(Message message) {
  if (!coordinator_) return;
  coordinator_->spoke(node_.now);
  node_.emit(action::ToCoordinator{std::move(message)});
}

void Claims::remember(Message message) {
  if (words_.size() == kMaxPendingTransfers) words_.pop_front();
  words_.push_back({node_.now, std::move(message)});
}

void Claims::on_coordinator_message(const Message& message) {
  if (coordinator_) {
    coordinator_->heard(node_.now);
    while (!words_.empty() && words_.front().said + node_.hello.lease < node_.now)
      words_.pop_front();
  }
  std::visit(Overloaded{
                 [&](const Pair& pair) {
                   if (ClaimState* const claim = live(pair.claim))
                     claim->pipeline->on_advice(*claim, message);
                 },
                 [&](const Unneeded& unneeded) {
                   if (ClaimState* const claim = live(unneeded.claim))
                     claim->pipeline->on_advice(*claim, message);
                 },
                 [&](const Fail& failed) {
                   if (ClaimState* const claim = live(failed.claim)) on_fail(*claim, failed);
                 },
                 [&](const Extend& extension) {
                   ClaimState* const claim = find(extension.request);
                   if (claim != nullptr && !claim->standing) extend_here(claim, extension.duration);
                 },
                 [&](const Refusal& refusal) {
                   for (const ClaimId id : live_claims()) {
                     if (!claims_.at(id).has_all_peers()) fail(id, refusal.failure);
                   }
                 },
                 [](const auto&) {},
             },
             message);
}

void Claims::on_fail(ClaimState& claim, const Fail& failed) {
  // Once bound, a claim knows better than a coordinator that has restarted or lost touch whether
  // its place is its own and whether its peers are alive.
  if (claim.has_all_peers() && !(claim.standing && claim.role == Role::kSender)) {
    if (failed.failure.code == ErrorCode::kDuplicate && claim.silent_peer() == nullptr) return;
    if (failed.lost &&
        (*failed.lost == node_.hello.node || claim.binding_to(*failed.lost) != nullptr)) {
      return;
    }
  }
  // A fetch knows better why its last holder has failed it.
  const bool exhausted = claim.standing && failed.failure.code == ErrorCode::kPeerLost;
  fail(claim.id, exhausted ? Failure(claim.last_loss.value_or(failed.failure)) : failed.failure);
}

void Claims::announce(const ClaimState& claim) {
  const Duration left = std::max(Duration::zero(), claim.deadline - node_.now);
  Origin origin = claim.origin;
  if (claim.standing && !claim.has_all_peers()) origin.instance.clear();  // to be paired again
  tell_coordinator(Claim{claim.id, claim.request, claim.wants, left, claim.role, claim.standing,
                         std::move(origin)});
}

void Claims::announce_with_pages(const ClaimState& claim) {
  if (!coordinator_) return;
  announce(claim);
  for (int32_t group = 0; group < std::ssize(claim.slots); ++group) {
    for (const auto& [first, slots] : claim.slots[group].segments())
      report_pages(claim, group, slots);
  }
}

void Claims::report_pages(const ClaimState& claim, int32_t group, const Blocks& slots) {
  constexpr int32_t kSlotsPerMessage = kMaxMessageBytes / 2 / sizeof(int32_t);
  for (int32_t first = 0; coordinator_ && first < slots.size(); first += kSlotsPerMessage) {
    std::vector<int32_t> pages =
        slots.slice({first, std::min(first + kSlotsPerMessage, slots.size())})
            .pages(static_cast<int32_t>(node_.page_sizes[group]));
    if (pages.empty()) continue;
    tell_coordinator(Hold{claim.id, {node_.hello.shard.groups[group].name, std::move(pages)}});
  }
}

}  // namespace kvferry::core
