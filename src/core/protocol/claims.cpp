#include "core/protocol/claims.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/assert.h"
#include "base/text.h"
#include "core/protocol/mismatch.h"

namespace kvferry::core {
namespace {

constexpr size_t kRecentFailures = 1024;

double in_seconds(Duration duration) { return Seconds(duration).count(); }

}  // namespace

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
  if (claim.standing && claim.role == Role::kSender)
    return {ErrorCode::kTimeout, start + ": the offer has stood its time"};
  if (const Peer* const silent = claim.silent_peer())
    return {ErrorCode::kTimeout,
            fmt::format("{}: {} never offered this request id", start, silent->name)};
  if (claim.has_all_peers())
    return {ErrorCode::kTimeout, start + ": " + claim.pipeline->awaited(claim)};
  if (!coordinator_) {
    return {ErrorCode::kUnreachable,
            start + ": the coordinator is unreachable: " + coordinator_trouble_};
  }
  if (claim.bindings.empty()) {
    if (claim.last_loss) return {ErrorCode::kTimeout, start + ": " + claim.last_loss->message};
    const std::string who =
        claim.role == Role::kSender ? "no receiver came to reserve"
        : claim.standing            ? "no whole instance came to publish"
        : claim.origin.instance.empty()
            ? "no sender came to offer"
            : fmt::format("no sender named {} came to offer", quote(claim.origin.instance));
    return {ErrorCode::kTimeout, fmt::format("{}: {} this request id", start, who)};
  }
  std::string met;
  for (const Binding& binding : claim.bindings)
    met += (met.empty() ? "" : ", ") + binding.peer->name;
  return {ErrorCode::kTimeout, start + ": of the ranks that it needs, only " + met + " came"};
}

void Claims::extend(const std::string& request, Duration duration) {
  ClaimState* const claim = find(request);
  extend_here(claim, duration);
  if (claim != nullptr && claim->standing) return announce(*claim);
  tell_coordinator(Extend{request, duration});
  remember(Extend{request, duration});
}

void Claims::extend_here(ClaimState* claim, Duration duration) {
  if (claim != nullptr) set_deadline(*claim, std::max(claim->deadline, node_.now + duration));
}

// ---- The life of a claim ----

bool ClaimState::has_all_peers() const {
  return !bindings.empty() && shares == bindings.front().peer->plan.total_shares;
}

const Peer* ClaimState::silent_peer() const {
  const auto it = std::ranges::find(bindings, kUnknownClaim, &Binding::claim);
  return it == bindings.end() || role == Role::kSender ? nullptr : it->peer.get();
}

Binding* ClaimState::binding_to(NodeId peer) {
  const auto it = std::find_if(bindings.begin(), bindings.end(), [&](const Binding& binding) {
    return binding.peer->hello.node == peer;
  });
  return it == bindings.end() ? nullptr : &*it;
}

void Claims::start(ClaimState claim, Duration timeout) {
  const bool fresh = by_request_.emplace(claim.request, claim.id).second;
  KVFERRY_ASSERT(fresh && !claims_.contains(claim.id));
  claim.started = node_.now;
  set_deadline(claim, node_.now + timeout);
  announce_with_pages(claim);
  ClaimState& started = claims_.emplace(ClaimId{claim.id}, std::move(claim)).first->second;
  if (started.role == Role::kReceiver) return name_peer(started, started.origin.instance);
  for (const auto& [link, bind] : early_.take(started.request)) on_routed(link, bind.route, bind);
}

ClaimState* Claims::find(const std::string& request) {
  const auto it = by_request_.find(request);
  return it == by_request_.end() ? nullptr : live(it->second);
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
    if (claim.standing && claim.role == Role::kSender) break;
    const Shard& bound = binding.peer->hello.shard;
    if (bound.instance != peer.hello.shard.instance || overlap(bound, peer.hello.shard)) {
      return Failure{ErrorCode::kDuplicate,
                     fmt::format("{} is already bound to {}", node_.name, binding.peer->name)};
    }
    if (auto mismatch = find_rank_mismatch(bound, peer.hello.shard)) return mismatch;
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
  name_peer(claim, peer->hello.shard.instance);
  return claim.bindings.emplace_back(Binding{std::move(peer), theirs});
}

void Claims::unbind(ClaimState& claim, NodeId peer, const std::optional<Failure>& why) {
  Binding* const binding = claim.binding_to(peer);
  set_moving(claim, *binding, false);
  if (why && !binding->settled) abort(claim, *binding, *why);
  claim.shares -= binding->peer->plan.share;
  bound_[binding->peer->link].erase(claim.id);
  if (bound_[binding->peer->link].empty()) bound_.erase(binding->peer->link);
  claim.bindings.erase(claim.bindings.begin() + (binding - claim.bindings.data()));
}

void Claims::abort(const ClaimState& claim, const Binding& binding, const Failure& failure) {
  send(claim, binding, Abort{{}, failure, binding.claim == kUnknownClaim ? claim.request : ""});
}

void Claims::settle(ClaimState& claim, Binding& binding) {
  binding.settled = true;
  set_moving(claim, binding, false);
  if (claim.has_all_peers() && std::all_of(claim.bindings.begin(), claim.bindings.end(),
                                           [](const Binding& other) { return other.settled; })) {
    complete(claim);
  }
}

void Claims::complete(ClaimState& claim) {
  tell_coordinator(outcome_of(claim));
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
  // What ends an offer is a loss to its takers, and no cancel of theirs.
  const Failure told =
      claim->standing && claim->role == Role::kSender
          ? Failure{ErrorCode::kPeerLost,
                    fmt::format("{} has withdrawn its offer: {}", node_.name, failure.message)}
          : failure;
  if (claim->role == Role::kSender) recent_failures_.emplace(id, told);
  if (recent_failures_.size() > kRecentFailures) recent_failures_.erase(recent_failures_.begin());
  for (const Binding& binding : claim->bindings) {
    if (!binding.settled) abort(*claim, binding, told);
  }
  tell_coordinator(outcome_of(*claim));
  if (failure.code != ErrorCode::kDuplicate && !claim->standing)
    remember(Cancel{claim->request, failure, claim->role});
  wind_down(*claim);
}

void Claims::fail_all(const Failure& failure) {
  for (const ClaimId id : live_claims()) fail(id, failure);
}

void Claims::fail_protocol(ClaimState& claim, const Peer& peer, std::string_view what) {
  const Failure failure{ErrorCode::kProtocol,
                        fmt::format("{} sent {} {}", peer.name, node_.name, what)};
  on_peer_failed(claim, *claim.binding_to(peer.hello.node), failure);
}

Failure Claims::cancellation() const {
  return {ErrorCode::kCancelled, "cancelled by " + node_.name};
}

void Claims::cancel(const std::string& request) {
  if (const auto it = by_request_.find(request); it != by_request_.end()) {
    return fail(it->second, cancellation());
  }
  for (const auto& [link, bind] : early_.take(request))
    links_.send(link, Abort{{bind.route.to, bind.route.from}, cancellation()});
  tell_coordinator(Cancel{request, cancellation(), node_.hello.shard.role});
  remember(Cancel{request, cancellation(), node_.hello.shard.role});
}

void Claims::end(ClaimState& claim) {
  KVFERRY_ASSERT(claim.stopped && claim.running_copies == 0);
  const Duration elapsed = node_.now - claim.started;
  claim.report.seconds = in_seconds(elapsed);
  claim.report.waiting_seconds = in_seconds(elapsed - claim.moving.read(node_.now));
  claim.report.ended = true;
  node_.emit(action::End{claim.id, std::move(claim.failure), std::move(claim.report),
                         std::move(claim.payload), std::move(claim.num_tokens)});
  by_request_.erase(claim.request);
  claims_.erase(ClaimId{claim.id});
}

// ---- Peers ----

void Claims::on_routed(LinkId link, const Route& route, const Message& message) {
  const auto* const bind = std::get_if<Bind>(&message);
  const auto* const aborted = std::get_if<Abort>(&message);
  const bool early = route.to.claim == kUnknownClaim;
  if (early && bind == nullptr && aborted == nullptr) return;
  ClaimState* claim =
      early ? find(bind != nullptr ? bind->request : aborted->request) : live(route.to.claim);
  if (early && claim != nullptr && claim->role != Role::kSender) claim = nullptr;
  const PeerPtr peer = links_.peer(link, claim != nullptr ? claim->role : Role::kSender);
  if (!peer) return;
  // Claim numbers start again with every process; only the identities tell them apart.
  if (route.from.node != peer->hello.node || route.to.node != node_.hello.node) return;

  if (early && claim == nullptr) return on_early(link, message);

  Binding* const binding = claim != nullptr ? claim->binding_to(route.from.node) : nullptr;
  // Only an offer that has accepted this claim's Bind, which named the request, writes to it.
  if (binding != nullptr && binding->claim == kUnknownClaim && claim->role == Role::kReceiver)
    binding->claim = route.from.claim;
  const bool bound = binding != nullptr && binding->claim == route.from.claim;
  if (bound && (binding->settled || binding->peer != peer)) return;
  if (aborted != nullptr && bound) {
    binding->settled = true;  // no need to tell it what it has told us
    on_peer_failed(*claim, *binding, aborted->failure);
  } else if (claim != nullptr && bound != (bind != nullptr)) {
    claim->pipeline->on_routed(*claim, peer, route, message);
  } else if (claim == nullptr && bind != nullptr) {
    // A claim that has ended confirms nothing. It only tells a latecomer why.
    const auto known = recent_failures_.find(route.to.claim);
    links_.send(link,
                Abort{{route.to, route.from},
                      known != recent_failures_.end()
                          ? known->second
                          : Failure{bind->standing ? ErrorCode::kPeerLost : ErrorCode::kDuplicate,
                                    node_.name + " no longer offers this request id"}});
  }
}

void Claims::on_early(LinkId link, const Message& message) {
  const auto* const bind = std::get_if<Bind>(&message);
  if (bind == nullptr) return early_.remove(link, std::get<Abort>(message));
  if (early_.add(link, *bind)) return;
  links_.send(link, Abort{{bind->route.to, bind->route.from},
                          {ErrorCode::kRefused, "too many requests wait for " + node_.name}});
}

void Claims::on_peer_failed(ClaimState& claim, const Binding& binding, const Failure& failure) {
  const PeerPtr peer = binding.peer;
  claim.standing ? claim.pipeline->on_peer_failed(claim, *peer, failure) : fail(claim.id, failure);
}

void Claims::on_peer_lost(LinkId link, Role role, const Failure& failure) {
  if (role == Role::kBoth) early_.remove_all(link);
  const auto bound = bound_.find(link);
  if (bound == bound_.end()) return;
  for (const ClaimId id : std::set(bound->second.begin(), bound->second.end())) {
    ClaimState& claim = claims_.at(id);
    const Binding& binding =
        *std::ranges::find(claim.bindings, link, [](const Binding& one) { return one.peer->link; });
    if (binding.settled || !plays(role, claim.role)) continue;
    on_peer_failed(claim, binding,
                   {failure.code, fmt::format("{} lost {}: {}", node_.name, binding.peer->name,
                                              failure.message)});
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
          claim.slots[pieces.front().group].select(region.tokens),
          path,
          peer.checksum,
          number(receiver) + number(key.id)};
}

bool Claims::suits_pages(const ClaimState& claim, const Peer& peer, const Region& region,
                         const Path& path) const {
  if (path.least_run_bytes == 0 || peer.checksum || node_.dense_row_bytes.empty()) return false;
  const std::span<const Piece> pieces = region.of(peer.plan);
  const int32_t group = pieces.front().group;
  const std::vector<int64_t>& dense = node_.dense_row_bytes[group];
  if (std::ranges::any_of(pieces, [&](const Piece& piece) {
        return piece.row_bytes != dense[piece.part] || piece.is_converted_by(claim.role);
      }))
    return false;

  int64_t runs = 0;
  int32_t end = -1;
  const auto page_size = static_cast<int32_t>(node_.page_sizes[group]);
  claim.slots[group].select(region.tokens).for_each_block([&](int32_t /*position*/, Range slots) {
    runs += slots.begin != end || (page_size > 1 && slots.begin % page_size == 0) ? 1 : 0;
    end = slots.end;
  });
  return region.payload_bytes(peer.plan) >= runs * std::ssize(pieces) * path.least_run_bytes;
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
