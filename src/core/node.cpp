#include "core/node.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "core/limits.h"
#include "core/mismatch.h"
#include "core/text.h"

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

std::shared_ptr<const Peer> meet(const Hello& own, const Hello& theirs, Paths paths) {
  auto peer = std::make_shared<Peer>();
  peer->id = theirs.node;
  peer->shard = theirs.shard;
  peer->name = theirs.shard.name();
  peer->paths = std::move(paths);
  peer->mismatch = own.shard.role == Role::kSender ? find_mismatch(own.shard, theirs.shard)
                                                   : find_mismatch(theirs.shard, own.shard);
  if (peer->mismatch) return peer;

  int64_t max_row_bytes = kMaxChunkBytes;
  for (const Lane lane : kEveryLane) {
    if (peer->paths[lane].empty()) continue;
    peer->chunk_bytes[lane] = std::min(own.chunk_bytes[lane], theirs.chunk_bytes[lane]);
    max_row_bytes = std::min(max_row_bytes, peer->chunk_bytes[lane]);
  }
  for (const GroupShape& group : own.shard.groups) {
    const GroupShape* const other = theirs.shard.find(group.name);
    peer->lanes.push_back(
        choose_lane(peer->paths, group.on_gpu && other != nullptr && other->on_gpu));
  }
  peer->plan = make_plan(own.shard, theirs.shard, max_row_bytes);
  for (const Piece& piece : peer->plan.pieces) {
    if (piece.row_bytes <= peer->chunk_bytes[peer->lanes[piece.group]]) continue;
    peer->mismatch = {ErrorCode::kProtocol, "no lane to " + peer->name + " has room for a head"};
  }
  return peer;
}

}  // namespace

Node::Node(NodeConfig config)
    : config_(std::move(config)), name_(shard().name()), staging_(config_.staging_slots) {}

std::vector<Action> Node::take_actions() {
  pump();
  return std::exchange(actions_, {});
}

template <typename Predicate>
void Node::fail_where(const Failure& failure, Predicate predicate) {
  std::vector<ClaimId> claims;
  for (auto& [claim, flow] : flows_) {
    if (predicate(flow)) claims.push_back(claim);
  }
  for (const ClaimId claim : claims) fail(claim, failure);
}

// ---- Time ----

void Node::on_timer() {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now_) {
    const ClaimId claim = deadlines_.begin()->second;
    fail(claim, timeout_of(flows_.at(claim)));
  }
  check_links();
}

void Node::check_links() {
  const auto silence = [&] { return fmt::format("silent for {:g} s", in_seconds(hello().lease)); };
  for (auto it = links_.begin(); it != links_.end();) {
    const NodeId id = it->first;
    const Link& link = (it++)->second;
    if (link.lease.expired(now_)) {
      emit(action::HangUp{id, silence()});
      on_peer_down(id, {ErrorCode::kPeerLost, silence()});
    } else if (link.lease.heartbeat_due(now_)) {
      send(id, Heartbeat{});
    }
  }
  if (coordinator_ && coordinator_->expired(now_)) {
    tell_coordinator(Leave{});
    emit(action::Reconnect{});
    on_coordinator_down(silence());
  } else if (coordinator_ && coordinator_->heartbeat_due(now_)) {
    tell_coordinator(Heartbeat{});
  }
}

Time Node::next_timer() const {
  Time next = deadlines_.empty() ? Time::max() : deadlines_.begin()->first;
  for (const auto& [id, link] : links_) next = std::min(next, link.lease.next_timer());
  return coordinator_ ? std::min(next, coordinator_->next_timer()) : next;
}

void Node::set_deadline(Flow& flow, Time deadline) {
  deadlines_.erase({flow.deadline, flow.id});
  flow.deadline = deadline;
  deadlines_.emplace(deadline, flow.id);
}

Failure Node::timeout_of(const Flow& flow) const {
  const std::string start =
      fmt::format("{} timed out after {:.3g} s", name_, in_seconds(flow.deadline - flow.started));
  if (flow.has_all_peers()) return {ErrorCode::kTimeout, start + ": " + awaited(flow)};
  if (!coordinator_) {
    return {ErrorCode::kUnreachable,
            start + ": the coordinator is unreachable: " + coordinator_trouble_};
  }
  if (flow.strands.empty()) {
    const char* const who =
        shard().role == Role::kSender ? "no receiver came to reserve" : "no sender came to offer";
    return {ErrorCode::kTimeout, fmt::format("{}: {} this request id", start, who)};
  }
  std::string met;
  for (const Strand& strand : flow.strands) met += (met.empty() ? "" : ", ") + strand.peer->name;
  return {ErrorCode::kTimeout, start + ": of the ranks that it needs, only " + met + " came"};
}

void Node::extend(const std::string& request, Duration duration) {
  extend_here(request, duration);
  tell_coordinator(Extend{request, duration});
}

void Node::extend_here(const std::string& request, Duration duration) {
  const auto it = by_request_.find(request);
  Flow* const flow = it == by_request_.end() ? nullptr : live(it->second);
  if (flow != nullptr) set_deadline(*flow, std::max(flow->deadline, now_ + duration));
}

// ---- The coordinator ----

void Node::on_coordinator_up() {
  coordinator_.emplace(hello().lease, hello().lease, now_);
  for (Message& message : std::exchange(unsent_, {})) tell_coordinator(std::move(message));
  for (const auto& [claim, flow] : flows_) {
    if (!flow.stopped) announce(flow);
  }
}

void Node::on_coordinator_down(std::string reason) {
  coordinator_.reset();
  coordinator_trouble_ = std::move(reason);
}

void Node::tell_coordinator(Message message) {
  if (coordinator_) {
    coordinator_->spoke(now_);
    emit(action::ToCoordinator{std::move(message)});
  } else if (std::holds_alternative<Cancel>(message) || std::holds_alternative<Extend>(message)) {
    if (unsent_.size() == kMaxPendingTransfers) unsent_.pop_front();
    unsent_.push_back(std::move(message));
  }
}

void Node::on_coordinator_message(const Message& message) {
  if (coordinator_) coordinator_->heard(now_);
  std::visit(
      Overloaded{
          [&](const Pair& pair) {
            if (Flow* const flow = live(pair.claim)) on_pair(*flow, pair);
          },
          [&](const Unneeded& unneeded) {
            if (Flow* const flow = live(unneeded.claim)) on_unneeded(*flow, unneeded);
          },
          [&](const Fail& failed) {
            if (Flow* const flow = live(failed.claim)) on_fail(*flow, failed);
          },
          [&](const Extend& extension) { extend_here(extension.request, extension.duration); },
          [&](const Refusal& refusal) {
            fail_where(refusal.failure, [](Flow& flow) { return !flow.has_all_peers(); });
          },
          [](const auto&) {},
      },
      message);
}

void Node::on_fail(Flow& flow, const Fail& failed) {
  // Once bound, a claim knows better than a coordinator that has restarted or lost touch whether
  // its place is its own and whether its peers are alive.
  if (flow.has_all_peers()) {
    if (failed.failure.code == ErrorCode::kDuplicate) return;
    if (failed.lost && (*failed.lost == hello().node || flow.strand_to(*failed.lost) != nullptr)) {
      return;
    }
  }
  fail(flow.id, failed.failure);
}

void Node::announce(const Flow& flow) {
  tell_coordinator(Claim{flow.id, flow.request, flow.wants});
  for (int32_t group = 0; group < std::ssize(flow.slots); ++group) {
    report_pages(flow, group, flow.slots[group]);
  }
}

void Node::report_pages(const Flow& flow, int32_t group, std::span<const int32_t> slots) {
  constexpr size_t kSlotsPerMessage = kMaxMessageBytes / 2 / sizeof(int32_t);
  for (size_t first = 0; coordinator_ && first < slots.size(); first += kSlotsPerMessage) {
    auto pages =
        pages_of(group, slots.subspan(first, std::min(kSlotsPerMessage, slots.size() - first)));
    if (pages.empty()) continue;
    tell_coordinator(Hold{flow.id, {shard().groups[group].name, std::move(pages)}});
  }
}

std::vector<int32_t> Node::pages_of(int32_t group, std::span<const int32_t> slots) const {
  const auto page_size = static_cast<uint32_t>(config_.page_sizes[group]);
  std::vector<int32_t> pages;
  pages.reserve(slots.size() / page_size + 1);
  uint32_t page_start = 0;
  for (const int32_t slot : slots) {
    if (slot < 0 || (!pages.empty() && static_cast<uint32_t>(slot) - page_start < page_size))
      continue;
    const uint32_t page = static_cast<uint32_t>(slot) / page_size;
    page_start = page * page_size;
    pages.push_back(static_cast<int32_t>(page));
  }
  return pages;
}

// ---- Peers ----

void Node::on_peer_up(const Hello& theirs, Paths paths) {
  const auto peer = meet(hello(), theirs, std::move(paths));
  links_.insert_or_assign(peer->id, Link{peer, Lease(hello().lease, theirs.lease, now_)});
  after_peer_up(peer);
}

void Node::on_peer_down(NodeId id, const Failure& failure) {
  if (const auto peer = find_peer(id)) {
    links_.erase(id);
    fail_where({failure.code, fmt::format("{} lost {}: {}", name_, peer->name, failure.message)},
               [&](Flow& flow) {
                 const Strand* const strand = flow.strand_to(id);
                 return strand != nullptr && !strand->settled;
               });
  }
  after_peer_down(id, failure);
}

void Node::on_peer_message(NodeId from, const Message& message) {
  const auto link = links_.find(from);
  if (link == links_.end()) return;
  link->second.lease.heard(now_);

  const Route* const route = route_of(message);
  if (route == nullptr) return;
  // Claim numbers start again with every process; only the identities tell them apart.
  if (route->from.node != from || route->to.node != hello().node) return;

  Flow* const flow = live(route->to.claim);
  if (flow == nullptr) {
    // A claim that has ended confirms nothing. It only tells a latecomer why.
    const auto failure = recent_failures_.find(route->to.claim);
    if (failure != recent_failures_.end() && std::holds_alternative<Bind>(message)) {
      send(from, Abort{{route->to, route->from}, failure->second});
    }
    return;
  }
  if (const auto* const abort = std::get_if<Abort>(&message)) {
    Strand* const strand = flow->strand_to(from);
    if (strand != nullptr && strand->claim == route->from.claim) {
      strand->settled = true;  // no need to tell it what it has told us
      fail(flow->id, abort->failure);
    }
    return;
  }
  const std::shared_ptr<const Peer> peer = link->second.peer;
  on_routed(*flow, peer, *route, message);
}

std::shared_ptr<const Peer> Node::find_peer(NodeId id) const {
  const auto it = links_.find(id);
  return it == links_.end() ? nullptr : it->second.peer;
}

Route Node::route_to(const Flow& flow, const Strand& strand) const {
  return {{hello().node, flow.id}, {strand.peer->id, strand.claim}};
}

void Node::send(NodeId peer, Message message) {
  const auto link = links_.find(peer);
  if (link == links_.end()) return;
  link->second.lease.spoke(now_);
  emit(action::ToPeer{peer, std::move(message)});
}

// ---- The life of a claim ----

bool Node::Flow::has_all_peers() const {
  return !strands.empty() && shares == strands.front().peer->plan.total_shares;
}

Node::Strand* Node::Flow::strand_to(NodeId peer) {
  const auto it = std::find_if(strands.begin(), strands.end(),
                               [&](const Strand& strand) { return strand.peer->id == peer; });
  return it == strands.end() ? nullptr : &*it;
}

Node::Flow& Node::start(ClaimId claim, std::string request, Duration timeout,
                        std::vector<Want> wants, std::vector<std::vector<int32_t>> slots) {
  Flow& flow = flows_[claim];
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

Node::Flow* Node::live(ClaimId claim) {
  const auto it = flows_.find(claim);
  return it == flows_.end() || it->second.stopped ? nullptr : &it->second;
}

std::optional<Failure> Node::obstacle(const Flow& flow, const Peer& peer) const {
  for (const Strand& strand : flow.strands) {
    const Shard& bound = strand.peer->shard;
    if (bound.instance != peer.shard.instance || overlap(bound, peer.shard)) {
      return Failure{ErrorCode::kDuplicate,
                     fmt::format("{} is already bound to {}", name_, strand.peer->name)};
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

Node::Strand& Node::tie(Flow& flow, std::shared_ptr<const Peer> peer, ClaimId claim) {
  flow.shares += peer->plan.share;
  return flow.strands.emplace_back(Strand{std::move(peer), claim});
}

void Node::settle(Flow& flow, Strand& strand) {
  strand.settled = true;
  if (flow.has_all_peers() && std::all_of(flow.strands.begin(), flow.strands.end(),
                                          [](const Strand& other) { return other.settled; })) {
    complete(flow);
  }
}

void Node::complete(Flow& flow) {
  tell_coordinator(Outcome{flow.id, std::nullopt});
  wind_down(flow);
}

void Node::wind_down(Flow& flow) {
  flow.stopped = true;
  deadlines_.erase({flow.deadline, flow.id});
  stop(flow);
  if (flow.running_copies == 0) end(flow);
}

void Node::fail(ClaimId claim, const Failure& failure) {
  Flow* const flow = live(claim);
  if (flow == nullptr) return;
  flow->failure = failure;
  if (shard().role == Role::kSender) recent_failures_.emplace(claim, failure);
  if (recent_failures_.size() > kRecentFailures) recent_failures_.erase(recent_failures_.begin());
  for (const Strand& strand : flow->strands) {
    if (!strand.settled) send(strand.peer->id, Abort{route_to(*flow, strand), failure});
  }
  if (coordinator_) {
    tell_coordinator(Outcome{claim, failure});
  } else if (failure.code != ErrorCode::kDuplicate) {
    tell_coordinator(Cancel{flow->request, failure});
  }
  wind_down(*flow);
}

void Node::fail_all(const Failure& failure) {
  fail_where(failure, [](const Flow&) { return true; });
}

void Node::fail_protocol(Flow& flow, const Peer& peer, std::string_view what) {
  fail(flow.id, {ErrorCode::kProtocol, fmt::format("{} sent {} {}", peer.name, name_, what)});
}

Failure Node::cancellation() const { return {ErrorCode::kCancelled, "cancelled by " + name_}; }

void Node::cancel(const std::string& request) {
  if (const auto it = by_request_.find(request); it != by_request_.end()) {
    fail(it->second, cancellation());
  } else {
    tell_coordinator(Cancel{request, cancellation()});
  }
}

void Node::end(Flow& flow) {
  flow.report.seconds = in_seconds(now_ - flow.started);
  emit(action::End{flow.id, std::move(flow.failure), std::move(flow.report),
                   std::move(flow.payload)});
  by_request_.erase(flow.request);
  flows_.erase(ClaimId{flow.id});
}

// ---- Chunks ----

void Node::start_copy(Flow& flow, ChunkKey key, StagingSlot slot, const Plan& plan,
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

Node::Flow* Node::finish_copy(ClaimId claim, const std::optional<Failure>& failure) {
  if (failure) fail(claim, *failure);
  Flow& flow = flows_.at(claim);
  --flow.running_copies;
  if (!flow.stopped) return &flow;
  if (flow.running_copies == 0) end(flow);
  return nullptr;
}

void Node::count_chunk(Flow& flow, const Peer& peer, const Region& region, int64_t wire_bytes) {
  count_bytes(flow, peer.paths[peer.lane_of(region.pieces.begin)], region.payload_bytes(peer.plan),
              wire_bytes);
}

void Node::count_bytes(Flow& flow, const std::string& path, int64_t payload, int64_t wire) {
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
