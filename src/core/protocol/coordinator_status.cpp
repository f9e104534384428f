// The coordinator's table as an operator sees it.

#include <algorithm>
#include <tuple>

#include "base/limits.h"
#include "core/protocol/coordinator_machine.h"
#include "kvferry/options.h"

namespace kvferry::core {
namespace {

constexpr size_t kMaxListedRequests = 1000;
constexpr size_t kMaxListedPairs = 1000;

/// An upper bound on what a request adds to a Status message.
size_t encoded_bytes(const RequestStatus& request) {
  constexpr size_t kTableBytes = 128;
  size_t bytes = kTableBytes + request.id.size() + request.error.size();
  for (const ClaimStatus& claim : request.claims) {
    bytes += kTableBytes + claim.node_name.size() + claim.state.size();
    for (const PageList& list : claim.pages) {
      bytes += kTableBytes + list.group.size() + list.pages.size() * sizeof(int32_t);
    }
  }
  return bytes;
}

/// Pushes that share a page each name it.
PageList without_repeats(PageList list) {
  std::sort(list.pages.begin(), list.pages.end());
  list.pages.erase(std::unique(list.pages.begin(), list.pages.end()), list.pages.end());
  return list;
}

}  // namespace

// ---- What is kept for it alone ----

void CoordinatorMachine::on_refused(std::string_view host, std::string_view reason) {
  note_absence({std::nullopt, std::string(host)},
               {nullptr, std::string(host), std::string(reason), now_});
}

void CoordinatorMachine::note_absence(const AbsenceKey& key, Absence absence) {
  if (absent_.size() == kMaxAbsent && !absent_.contains(key)) {
    std::erase_if(absent_, [this](const auto& old) { return old.second.is_over(now_); });
    if (absent_.size() == kMaxAbsent) return;
  }
  absence.reason.resize(std::min(absence.reason.size(), kMaxNameBytes));
  absent_[key] = std::move(absence);
}

/// A rank makes up for a lost one of its name. Many have a new name at each start, so failing that,
/// it makes up for one that held the same part of the same model on its host.
void CoordinatorMachine::note_arrival(const Identity& node) {
  if (absent_.erase({node.shard.role, node.name}) > 0) return;
  const auto place_of = [](const Identity& one) {
    const Shard& shard = one.shard;
    return std::tie(one.host, shard.role, shard.model, shard.tp_rank, shard.tp_size, shard.cp_rank,
                    shard.cp_size);
  };
  const auto lost = std::ranges::find_if(absent_, [&](const auto& entry) {
    const Absence& old = entry.second;
    return old.node && !old.is_over(now_) && place_of(*old.node) == place_of(node) &&
           old.node->shard.layers() == node.shard.layers();
  });
  if (lost != absent_.end()) absent_.erase(lost);
}

void CoordinatorMachine::count_outcome(const Request& request, const Entry& entry,
                                       const Outcome& outcome) {
  if (request.standing && entry.role == Role::kSender) return;
  ++outcomes_.at(outcome.failure ? number(outcome.failure->code) : 0);
  if (entry.role == Role::kSender) return;
  const PairTotals::Names pair{outcome.peer, entry.node->shard.instance};
  // A hand-over counts once, however many ranks it has. Each rank fetches for itself.
  const bool counts =
      request.standing || (&entry == request.first(Role::kReceiver) && !request.failure);
  if (!pair.sender.empty()) pairs_.add_report(pair, outcome, counts && !outcome.failure, now_);
  if (outcome.failure &&
      (request.standing || (outcome.failure->code == ErrorCode::kDuplicate && !request.failure)))
    pairs_.add_failure(pair, *outcome.failure, now_);
}

void CoordinatorMachine::count_failure(const Request& request, const Failure& failure) {
  PairTotals::Names pair;
  if (const Entry* const receiver = request.first(Role::kReceiver))
    pair = {receiver->origin.instance, receiver->node->shard.instance};
  if (const Entry* const sender = request.first(Role::kSender))
    pair.sender = sender->node->shard.instance;
  pairs_.add_failure(pair, failure, now_);
}

// ---- The answer ----

RequestStatus CoordinatorMachine::status_of(const Request& request) const {
  RequestStatus status{request.id, "", "", Seconds(now_ - request.created).count(), {}};
  for (const Entry& entry : request.entries) {
    const bool sender = entry.role == Role::kSender;
    ClaimStatus claim{entry.node->id, entry.node->name, entry.role, "released", {}};
    if (entry.state == Entry::State::kWaiting) claim.state = sender ? "offered" : "reserved";
    if (entry.state == Entry::State::kPaired) claim.state = sender ? "sending" : "receiving";
    if (entry.state == Entry::State::kDone && !sender) claim.state = "owned";
    if (request.standing && sender) claim.state = "holding";
    if (request.standing && !sender)
      claim.state = entry.origin.instance.empty()
                        ? "waiting"
                        : "fetching from " + entry.origin.instance.substr(0, kMaxPathBytes);
    for (const PageList& list : entry.pages) claim.pages.push_back(without_repeats(list));
    status.claims.push_back(std::move(claim));
  }

  if (request.standing) {
    status.state = request.first(Role::kSender) == nullptr ? "wanted" : "published";
  } else if (request.failure) {
    status.state = request.failure->code == ErrorCode::kCancelled ? "cancelled" : "failed";
    status.error = request.failure->message;
  } else if (!request.active) {
    status.state = "done";
  } else if (request.first(Role::kSender) == nullptr) {
    status.state = "reserved";
  } else {
    status.state = request.first(Role::kReceiver) == nullptr ? "offered" : "paired";
  }
  return status;
}

bool CoordinatorMachine::is_called(const Identity& node, const std::optional<std::string>& name) {
  return !name || *name == node.name || *name == node.shard.instance || *name == node.address ||
         *name == node.host || (name->size() == 2 * sizeof node.id && *name == to_hex(node.id));
}

void CoordinatorMachine::list_nodes(const std::optional<std::string>& name, Status& status) const {
  for (const auto& [link, member] : members_) {
    const Identity& node = *member.node;
    if (!is_called(node, name)) continue;
    NodeStatus row{node.id,
                   node.shard.role,
                   node.name,
                   node.shard.model,
                   node.address,
                   std::ssize(member.pending),
                   0,
                   node.host,
                   member.draining};
    for (const auto& [claim, request] : member.pending) {
      for (const PageList& list : request->find(node.id, claim)->pages) {
        row.held_pages += std::ssize(without_repeats(list).pages);
      }
    }
    status.nodes.push_back(std::move(row));
  }
  for (const auto& [key, absence] : absent_) {
    const bool asked =
        absence.node ? is_called(*absence.node, name) : !name || name == absence.host;
    if (!asked || absence.is_over(now_)) continue;
    status.absent.push_back({!absence.node, absence.node ? absence.node->name : "", absence.host,
                             absence.reason, Seconds(now_ - absence.noted).count()});
  }
}

void CoordinatorMachine::list_pairs(const Query& query, Status& status) const {
  std::set<std::string_view> instances;
  if (query.node) {
    instances.insert(*query.node);
    for (const auto& [link, member] : members_) {
      if (is_called(*member.node, query.node)) instances.insert(member.node->shard.instance);
    }
    for (const auto& [key, absence] : absent_) {
      if (absence.node && is_called(*absence.node, query.node))
        instances.insert(absence.node->shard.instance);
    }
  }
  PairStatus& total = status.total;
  for (PairStatus& pair : pairs_.rows(now_)) {
    if (query.node && !instances.contains(pair.sender) && !instances.contains(pair.receiver))
      continue;
    total.done += pair.done;
    total.failed += pair.failed;
    total.cancelled += pair.cancelled;
    total.reports += pair.reports;
    total.payload_bytes += pair.payload_bytes;
    total.waiting_s += pair.waiting_s;
    total.moving_s += pair.moving_s;
    if (!query.failed || pair.failed > 0) status.pairs.push_back(std::move(pair));
  }
  std::ranges::stable_sort(status.pairs, std::greater(), [](const PairStatus& pair) {
    return std::tuple(pair.failed, pair.payload_bytes);
  });
  const size_t listed = std::min(status.pairs.size(), kMaxListedPairs);
  status.omitted_pairs = static_cast<int64_t>(status.pairs.size() - listed);
  status.pairs.resize(listed);
  status.window_s =
      Seconds(now_ - std::max(PairTotals::window_start(now_), first_hello_.value_or(now_))).count();
}

void CoordinatorMachine::list_requests(const Query& query, Status& status) const {
  size_t room = kMaxStatusBytes / 2;
  const auto add = [&](const Request& request) {
    if (request.entries.empty() && !request.failure) return;  // only extended, or withdrawn
    if (query.node && std::ranges::none_of(request.entries, [&](const Entry& entry) {
          return is_called(*entry.node, query.node);
        }))
      return;
    status.pending_requests += request.active ? 1 : 0;
    if (query.failed && (!request.failure || request.failure->code == ErrorCode::kCancelled))
      return;
    if (status.requests.size() < kMaxListedRequests && room > 0) {
      RequestStatus row = status_of(request);
      room -= std::min(room, encoded_bytes(row));
      if (room > 0) return status.requests.push_back(std::move(row));
    }
    ++status.omitted_requests;
  };
  if (!query.request) {
    std::for_each(active_.begin(), active_.end(), add);
    std::for_each(idle_.rbegin(), idle_.rend(), add);
  } else {
    for (const auto& by_id : by_id_) {
      if (const auto it = by_id.find(*query.request); it != by_id.end()) add(*it->second);
    }
  }
}

Status CoordinatorMachine::roll_call() const {
  Status status;
  list_nodes(std::nullopt, status);
  return status;
}

Status CoordinatorMachine::status(const Query& query) const {
  Status status;
  list_nodes(query.node, status);
  if (!query.request) list_pairs(query, status);
  list_requests(query, status);
  return status;
}

}  // namespace kvferry::core
