#include "core/protocol/claims.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/assert.h"
#include "core/protocol/mismatch.h"

namespace kvferry::core {
namespace {

constexpr size_t kRecentFailures = 1024;

double in_seconds(Duration duration) { return Seconds(duration).count(); }

}  // namespace

std::vector<int32_t> select_slots(std::span<const int32_t> slots, const RangeSet& tokens) {
  std::vector<int32_t> chosen;
  chosen.reserve(tokens.count());
  for (const Range range : tokens) {
    KVFERRY_ASSERT(range.end <= std::ssize(slots));
    chosen.insert(chosen.end(), slots.begin() + range.begin, slots.begin() + range.end);
  }
  return chosen;
}

// ---- Time ----

void Claims::on_timer() {
  while (!deadlines_.empty() && deadlines_.begin()->first <= node_.now) {
    const ClaimId id = deadlines_.begin()->second;
    fail(id, timeout_of(claims_.at(id)));
  }
  check_coordinator();
}

Time Claims::next_timer() const {
  const Time next = deadlines_.empty() ? Time::max() : deadlines_.begin()->first;
  return coordinator_ ? std::min(next, coordinator_->next_timer()) : next;
}

void Claims::set_deadline(ClaimState& claim, Time deadline) {
  deadlines_.erase({claim.deadline, claim.id});
  claim.deadline = deadline;
  deadlines_.emplace(deadline, claim.id);
}

Failure Claims::timeout_of(const ClaimState& claim) const {
  const std::string start = fmt::format("{} timed out after {:.3g} s", node_.name,
                                        in_seconds(claim.deadline - claim.started));
  if (claim.has_all_peers())
    return {ErrorCode::kTimeout, start + ": " + claim.pipeline->awaited(claim)};
  if (!coordinator_) {
    return {ErrorCode::kUnreachable,
            start + ": the coordinator is unreachable: " + coordinator_trouble_};
  }
  if (claim.bindings.empty()) {
    const char* const who =
        claim.role == Role::kSender ? "no receiver came to reserve" : "no sender came to offer";
    return {ErrorCode::kTimeout, fmt::format("{}: {} this request id", start, who)};
  }
  std::string met;
  for (const Binding& binding : claim.bindings)
    met += (met.empty() ? "" : ", ") + binding.peer->name;
  return {ErrorCode::kTimeout, start + ": of the ranks that it needs, only " + met + " came"};
}

void Claims::extend(const std::string& request, Duration duration) {
  extend_here(request, duration);
  tell_coordinator(Extend{request, duration});
  remember(Extend{request, duration});
}

void Claims::extend_here(const std::string& request, Duration duration) {
  const auto it = by_request_.find(request);
  ClaimState* const claim = it == by_request_.end() ? nullptr : live(it->second);
  if (claim != nullptr) set_deadline(*claim, std::max(claim->deadline, node_.now + duration));
}

// ---- The life of a claim ----

bool ClaimState::has_all_peers() const {
  return !bindings.empty() && shares == bindings.front().peer->plan.total_shares;
}

Binding* ClaimState::binding_to(NodeId peer) {
  const auto it = std::find_if(bindings.begin(), bindings.end(), [&](const Binding& binding) {
    return binding.peer->hello.node == peer;
  });
  return it == bindings.end() ? nullptr : &*it;
}

void ClaimState::count(const Landed& chunk) {
  report.payload_bytes += chunk.payload_bytes;
  report.wire_bytes += chunk.wire_bytes;
  if (report.path.find(chunk.path) != std::string::npos || report.path.size() > kMaxNameBytes)
    return;
  report.path += (report.path.empty() ? "" : "+") + chunk.path;
}

void Claims::start(ClaimState claim, Duration timeout) {
  const bool fresh = by_request_.emplace(claim.request, claim.id).second;
  KVFERRY_ASSERT(fresh && !claims_.contains(claim.id));
  claim.started = node_.now;
  set_deadline(claim, node_.now + timeout);
  announce(claim);
  claims_.emplace(ClaimId{claim.id}, std::move(claim));
}

ClaimState* Claims::live(ClaimId id) {
  const auto it = claims_.find(id);
  return it == claims_.end() || it->second.stopped ? nullptr : &it->second;
}

std::vector<ClaimId> Claims::live_claims() const {
  std::vector<ClaimId> claims;
  for (const auto& [id, claim] : claims_) {
    if (!claim.stopped) claims.push_back(id);
  }
  std::sort(claims.begin(), claims.end());
  return claims;
}

std::optional<Failure> Claims::obstacle(const ClaimState& claim, const Peer& peer) const {
  for (const Binding& binding : claim.bindings) {
    const Shard& bound = binding.peer->hello.shard;
    if (bound.instance != peer.hello.shard.instance || overlap(bound, peer.hello.shard)) {
      return Failure{ErrorCode::kDuplicate,
                     fmt::format("{} is already bound to {}", node_.name, binding.peer->name)};
    }
    if (bound.tp_size != peer.hello.shard.tp_size) return tp_size_mismatch(bound, peer.hello.shard);
  }
  if (peer.mismatch) return peer.mismatch;
  if (peer.plan.pieces.empty()) {
    return Failure{ErrorCode::kDuplicate,
                   fmt::format("{} shares no data with {}", node_.name, peer.name)};
  }
  return std::nullopt;
}

Binding& Claims::bind(ClaimState& claim, PeerPtr peer, ClaimId theirs) {
  claim.shares += peer->plan.share;
  bound_[peer->link].insert(claim.id);
  return claim.bindings.emplace_back(Binding{std::move(peer), theirs});
}

void Claims::settle(ClaimState& claim, Binding& binding) {
  binding.settled = true;
  if (claim.has_all_peers() && std::all_of(claim.bindings.begin(), claim.bindings.end(),
                                           [](const Binding& other) { return other.settled; })) {
    complete(claim);
  }
}

void Claims::complete(ClaimState& claim) {
  tell_coordinator(Outcome{claim.id, std::nullopt});
  wind_down(claim);
}

void Claims::wind_down(ClaimState& claim) {
  KVFERRY_ASSERT(!claim.stopped);
  claim.stopped = true;
  deadlines_.erase({claim.deadline, claim.id});
  for (const Binding& binding : claim.bindings) {
    if (const auto bound = bound_.find(binding.peer->link); bound != bound_.end())
      bound->second.erase(claim.id);
  }
  claim.pipeline->stop(claim);
  claim.running_copies == 0 ? end(claim) : node_.emit(action::Recall{claim.id});
}

void Claims::fail(ClaimId id, const Failure& failure) {
  ClaimState* const claim = live(id);
  if (claim == nullptr) return;
  claim->failure = failure;
  claim->payload.reset();
  if (claim->role == Role::kSender) recent_failures_.emplace(id, failure);
  if (recent_failures_.size() > kRecentFailures) recent_failures_.erase(recent_failures_.begin());
  for (const Binding& binding : claim->bindings) {
    if (!binding.settled) send(*claim, binding, Abort{.failure = failure});
  }
  tell_coordinator(Outcome{id, failure});
  if (failure.code != ErrorCode::kDuplicate) remember(Cancel{claim->request, failure, claim->role});
  wind_down(*claim);
}

void Claims::fail_all(const Failure& failure) {
  for (const ClaimId id : live_claims()) fail(id, failure);
}

void Claims::fail_protocol(ClaimState& claim, const Peer& peer, std::string_view what) {
  fail(claim.id, {ErrorCode::kProtocol, fmt::format("{} sent {} {}", peer.name, node_.name, what)});
}

Failure Claims::cancellation() const {
  return {ErrorCode::kCancelled, "cancelled by " + node_.name};
}

void Claims::cancel(const std::string& request) {
  if (const auto it = by_request_.find(request); it != by_request_.end()) {
    return fail(it->second, cancellation());
  }
  tell_coordinator(Cancel{request, cancellation(), node_.hello.shard.role});
  remember(Cancel{request, cancellation(), node_.hello.shard.role});
}

void Claims::end(ClaimState& claim) {
  KVFERRY_ASSERT(claim.stopped && claim.running_copies == 0);
  claim.report.seconds = in_seconds(node_.now - claim.started);
  node_.emit(action::End{claim.id, std::move(claim.failure), std::move(claim.report),
                         std::move(claim.payload)});
  by_request_.erase(claim.request);
  claims_.erase(ClaimId{claim.id});
}

// ---- Peers ----

void Claims::on_routed(LinkId link, const Route& route, const Message& message) {
  ClaimState* const claim = live(route.to.claim);
  const PeerPtr peer = links_.peer(link, claim != nullptr ? claim->role : Role::kSender);
  if (!peer) return;
  // Claim numbers start again with every process; only the identities tell them apart.
  if (route.from.node != peer->hello.node || route.to.node != node_.hello.node) return;

  Binding* const binding = claim != nullptr ? claim->binding_to(route.from.node) : nullptr;
  const bool bound = binding != nullptr && binding->claim == route.from.claim;
  if (bound && (binding->settled || binding->peer != peer)) return;
  if (const auto* const abort = std::get_if<Abort>(&message); abort != nullptr && bound) {
    binding->settled = true;  // no need to tell it what it has told us
    fail(claim->id, abort->failure);
  } else if (claim != nullptr && bound != std::holds_alternative<Bind>(message)) {
    claim->pipeline->on_routed(*claim, peer, route, message);
  } else if (claim == nullptr && std::holds_alternative<Bind>(message)) {
    // A claim that has ended confirms nothing. It only tells a latecomer why.
    const auto known = recent_failures_.find(route.to.claim);
    links_.send(link, Abort{{route.to, route.from},
                            known != recent_failures_.end()
                                ? known->second
                                : Failure{ErrorCode::kDuplicate,
                                          node_.name + " no longer offers this request id"}});
  }
}

void Claims::on_peer_lost(LinkId link, Role role, const Failure& failure) {
  const auto bound = bound_.find(link);
  if (bound == bound_.end()) return;
  for (const ClaimId id : std::set(bound->second.begin(), bound->second.end())) {
    const ClaimState& claim = claims_.at(id);
    const Binding& binding =
        *std::ranges::find(claim.bindings, link, [](const Binding& one) { return one.peer->link; });
    if (binding.settled || !plays(role, claim.role)) continue;
    fail(id, {failure.code,
              fmt::format("{} lost {}: {}", node_.name, binding.peer->name, failure.message)});
  }
  if (role == Role::kBoth) bound_.erase(link);
}

// ---- Copies ----

action::Copy Claims::begin_copy(ClaimState& claim, const Peer& peer, ChunkKey key, BufferId buffer,
                                const Region& region, const Path& path) {
  KVFERRY_ASSERT(!claim.stopped &&
                 region.staged_bytes(peer.plan) <= peer.chunk_bytes[buffer.staging]);
  ++claim.running_copies;
  const std::span<const Piece> pieces = region.of(peer.plan);
  const NodeId receiver = claim.role == Role::kReceiver ? node_.hello.node : peer.hello.node;
  return {key,
          claim.id,
          buffer,
          {pieces.begin(), pieces.end()},
          region.tokens,
          select_slots(claim.slots[pieces.front().group], region.tokens),
          path,
          peer.checksum,
          number(receiver) + number(key.id)};
}

bool Claims::suits_pages(const ClaimState& claim, const Peer& peer, const Region& region,
                         const Path& path) const {
  constexpr int64_t kLeastRunBytes = 2048;
  if (!path.takes_pages || peer.checksum || node_.dense_row_bytes.empty()) return false;
  const std::span<const Piece> pieces = region.of(peer.plan);
  const int32_t group = pieces.front().group;
  const std::vector<int64_t>& dense = node_.dense_row_bytes[group];
  if (std::ranges::any_of(pieces,
                          [&](const Piece& piece) { return piece.row_bytes != dense[piece.part]; }))
    return false;

  int64_t runs = 0;
  int32_t last = -2;
  for (const int32_t slot : select_slots(claim.slots[group], region.tokens)) {
    runs += slot != last + 1 || slot % node_.page_sizes[group] == 0 ? 1 : 0;
    last = slot;
  }
  return region.payload_bytes(peer.plan) >= runs * std::ssize(pieces) * kLeastRunBytes;
}

ClaimState* Claims::finish_copy(ClaimId id, const std::optional<Failure>& failure) {
  if (failure) fail(id, *failure);
  ClaimState& claim = claims_.at(id);
  KVFERRY_ASSERT(claim.running_copies > 0);
  --claim.running_copies;
  if (!claim.stopped) return &claim;
  if (claim.running_copies == 0) end(claim);
  return nullptr;
}

}  // namespace kvferry::core
