// The life of a claim, from its start to its one end.

#include "core/protocol/node.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/protocol/mismatch.h"

namespace kvferry::core {
namespace {

constexpr size_t kRecentFailures = 1024;

double in_seconds(Duration duration) { return Seconds(duration).count(); }

std::vector<int32_t> select(std::span<const int32_t> slots, const RangeSet& tokens) {
  std::vector<int32_t> chosen;
  chosen.reserve(tokens.count());
  for (const Range range : tokens) {
    chosen.insert(chosen.end(), slots.begin() + range.begin, slots.begin() + range.end);
  }
  return chosen;
}

}  // namespace

Node::Node(NodeConfig config)
    : config_(std::move(config)), name_(shard().name()), staging_(config_.staging_slots) {}

std::vector<Action> Node::take_actions() {
  pump();
  return std::exchange(actions_, {});
}

// ---- Time ----

void Node::on_timer() {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now_) {
    const ClaimId claim = deadlines_.begin()->second;
    fail(claim, timeout_of(claims_.at(claim)));
  }
  check_links();
  check_coordinator();
}

Time Node::next_timer() const {
  Time next = deadlines_.empty() ? Time::max() : deadlines_.begin()->first;
  if (!link_timers_.empty()) next = std::min(next, link_timers_.begin()->first);
  return coordinator_ ? std::min(next, coordinator_->next_timer()) : next;
}

void Node::set_deadline(ClaimState& flow, Time deadline) {
  deadlines_.erase({flow.deadline, flow.id});
  flow.deadline = deadline;
  deadlines_.emplace(deadline, flow.id);
}

Failure Node::timeout_of(const ClaimState& flow) const {
  const std::string start =
      fmt::format("{} timed out after {:.3g} s", name_, in_seconds(flow.deadline - flow.started));
  if (flow.has_all_peers()) return {ErrorCode::kTimeout, start + ": " + awaited(flow)};
  if (!coordinator_) {
    return {ErrorCode::kUnreachable,
            start + ": the coordinator is unreachable: " + coordinator_trouble_};
  }
  if (flow.bindings.empty()) {
    const char* const who =
        shard().role == Role::kSender ? "no receiver came to reserve" : "no sender came to offer";
    return {ErrorCode::kTimeout, fmt::format("{}: {} this request id", start, who)};
  }
  std::string met;
  for (const Binding& binding : flow.bindings)
    met += (met.empty() ? "" : ", ") + binding.peer->name;
  return {ErrorCode::kTimeout, start + ": of the ranks that it needs, only " + met + " came"};
}

void Node::extend(const std::string& request, Duration duration) {
  extend_here(request, duration);
  tell_coordinator(Extend{request, duration});
  remember(Extend{request, duration});
}

void Node::extend_here(const std::string& request, Duration duration) {
  const auto it = by_request_.find(request);
  ClaimState* const flow = it == by_request_.end() ? nullptr : live(it->second);
  if (flow != nullptr) set_deadline(*flow, std::max(flow->deadline, now_ + duration));
}

// ---- The life of a claim ----

bool Node::ClaimState::has_all_peers() const {
  return !bindings.empty() && shares == bindings.front().peer->plan.total_shares;
}

Node::Binding* Node::ClaimState::binding_to(NodeId peer) {
  const auto it = std::find_if(bindings.begin(), bindings.end(),
                               [&](const Binding& binding) { return binding.peer->id == peer; });
  return it == bindings.end() ? nullptr : &*it;
}

Node::ClaimState& Node::start(ClaimId claim, std::string request, Duration timeout,
                              std::vector<Want> wants, std::vector<std::vector<int32_t>> slots) {
  ClaimState& flow = claims_[claim];
  flow.id = claim;
  flow.request = std::move(request);
  flow.started = now_;
  flow.wants = std::move(wants);
  flow.slots = std::move(slots);
  by_request_[flow.request] = claim;
  set_deadline(flow, now_ + timeout);
  announce(flow);
  return flow;
}

Node::ClaimState* Node::live(ClaimId claim) {
  const auto it = claims_.find(claim);
  return it == claims_.end() || it->second.stopped ? nullptr : &it->second;
}

std::vector<ClaimId> Node::live_claims() const {
  std::vector<ClaimId> claims;
  for (const auto& [claim, flow] : claims_) {
    if (!flow.stopped) claims.push_back(claim);
  }
  std::sort(claims.begin(), claims.end());
  return claims;
}

std::optional<Failure> Node::obstacle(const ClaimState& flow, const Peer& peer) const {
  for (const Binding& binding : flow.bindings) {
    const Shard& bound = binding.peer->shard;
    if (bound.instance != peer.shard.instance || overlap(bound, peer.shard)) {
      return Failure{ErrorCode::kDuplicate,
                     fmt::format("{} is already bound to {}", name_, binding.peer->name)};
    }
    if (bound.tp_size != peer.shard.tp_size) return tp_size_mismatch(bound, peer.shard);
  }
  if (peer.mismatch) return peer.mismatch;
  if (peer.plan.pieces.empty()) {
    return Failure{ErrorCode::kDuplicate,
                   fmt::format("{} shares no data with {}", name_, peer.name)};
  }
  return std::nullopt;
}

Node::Binding& Node::tie(ClaimState& flow, std::shared_ptr<const Peer> peer, ClaimId claim) {
  flow.shares += peer->plan.share;
  links_.at(peer->id).tied.insert(flow.id);
  return flow.bindings.emplace_back(Binding{std::move(peer), claim});
}

void Node::settle(ClaimState& flow, Binding& binding) {
  binding.settled = true;
  if (flow.has_all_peers() && std::all_of(flow.bindings.begin(), flow.bindings.end(),
                                          [](const Binding& other) { return other.settled; })) {
    complete(flow);
  }
}

void Node::complete(ClaimState& flow) {
  tell_coordinator(Outcome{flow.id, std::nullopt});
  wind_down(flow);
}

void Node::wind_down(ClaimState& flow) {
  flow.stopped = true;
  deadlines_.erase({flow.deadline, flow.id});
  for (const Binding& binding : flow.bindings) {
    const auto link = links_.find(binding.peer->id);
    if (link != links_.end()) link->second.tied.erase(flow.id);
  }
  stop(flow);
  if (flow.running_copies == 0) end(flow);
}

void Node::fail(ClaimId claim, const Failure& failure) {
  ClaimState* const flow = live(claim);
  if (flow == nullptr) return;
  flow->failure = failure;
  flow->payload.reset();
  if (shard().role == Role::kSender) recent_failures_.emplace(claim, failure);
  if (recent_failures_.size() > kRecentFailures) recent_failures_.erase(recent_failures_.begin());
  for (const Binding& binding : flow->bindings) {
    if (!binding.settled) send(binding.peer->id, Abort{route_to(*flow, binding), failure});
  }
  tell_coordinator(Outcome{claim, failure});
  if (failure.code != ErrorCode::kDuplicate) remember(Cancel{flow->request, failure});
  wind_down(*flow);
}

void Node::fail_all(const Failure& failure) {
  for (const ClaimId claim : live_claims()) fail(claim, failure);
}

void Node::fail_protocol(ClaimState& flow, const Peer& peer, std::string_view what) {
  fail(flow.id, {ErrorCode::kProtocol, fmt::format("{} sent {} {}", peer.name, name_, what)});
}

Failure Node::cancellation() const { return {ErrorCode::kCancelled, "cancelled by " + name_}; }

void Node::cancel(const std::string& request) {
  if (const auto it = by_request_.find(request); it != by_request_.end()) {
    return fail(it->second, cancellation());
  }
  tell_coordinator(Cancel{request, cancellation()});
  remember(Cancel{request, cancellation()});
}

void Node::end(ClaimState& flow) {
  flow.report.seconds = in_seconds(now_ - flow.started);
  emit(action::End{flow.id, std::move(flow.failure), std::move(flow.report),
                   std::move(flow.payload)});
  by_request_.erase(flow.request);
  claims_.erase(ClaimId{flow.id});
}

// ---- Chunks ----

void Node::start_copy(ClaimState& flow, ChunkKey key, StagingSlot slot, const Plan& plan,
                      const Region& region, std::span<const int32_t> peer_slots) {
  const std::span<const Piece> pieces = region.of(plan);
  action::Copy copy{key,
                    flow.id,
                    slot,
                    {pieces.begin(), pieces.end()},
                    region.tokens,
                    select(flow.slots[pieces.front().group], region.tokens),
                    {}};
  if (slot.lane == Lane::kDirect) copy.peer_slots = select(peer_slots, region.tokens);
  ++flow.running_copies;
  emit(std::move(copy));
}

Node::ClaimState* Node::finish_copy(ClaimId claim, const std::optional<Failure>& failure) {
  if (failure) fail(claim, *failure);
  ClaimState& flow = claims_.at(claim);
  --flow.running_copies;
  if (!flow.stopped) return &flow;
  if (flow.running_copies == 0) end(flow);
  return nullptr;
}

void Node::count_chunk(ClaimState& flow, const Peer& peer, const Region& region,
                       int64_t wire_bytes) {
  count_bytes(flow, peer.paths[peer.lane_of(region.pieces.begin)], region.payload_bytes(peer.plan),
              wire_bytes);
}

void Node::count_bytes(ClaimState& flow, const std::string& path, int64_t payload, int64_t wire) {
  Report& report = flow.report;
  report.payload_bytes += payload;
  report.wire_bytes += wire;
  if (report.path.empty()) {
    report.path = path;
  } else if (report.path.find(path) == std::string::npos) {
    report.path += "+" + path;
  }
}

}  // namespace kvferry::core
