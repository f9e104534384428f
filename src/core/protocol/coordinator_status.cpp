// The coordinator's table as an operator sees it.

#include <algorithm>

#include "base/limits.h"
#include "core/protocol/coordinator_machine.h"
#include "kvferry/options.h"

namespace kvferry::core {
namespace {

constexpr size_t kMaxListedRequests = 1000;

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

Status CoordinatorMachine::status(const std::optional<std::string>& only) const {
  Status status;
  for (const auto& [link, member] : members_) {
    const Identity& node = *member.node;
    NodeStatus row{node.id,
                   node.shard.role,
                   node.name,
                   node.shard.model,
                   node.address,
                   std::ssize(member.pending),
                   0};
    for (const auto& [claim, request] : member.pending) {
      for (const PageList& list : request->find(node.id, claim)->pages) {
        row.held_pages += std::ssize(without_repeats(list).pages);
      }
    }
    status.nodes.push_back(std::move(row));
  }

  size_t room = kMaxStatusBytes / 2;
  const auto add = [&](const Request& request) {
    if (request.entries.empty() && !request.failure) return;  // only extended, or withdrawn
    if (status.requests.size() < kMaxListedRequests && room > 0) {
      RequestStatus row = status_of(request);
      room -= std::min(room, encoded_bytes(row));
      if (room > 0) return status.requests.push_back(std::move(row));
    }
    ++status.omitted_requests;
  };
  if (!only) {
    std::for_each(active_.begin(), active_.end(), add);
    std::for_each(idle_.rbegin(), idle_.rend(), add);
  } else {
    for (const auto& by_id : by_id_) {
      if (const auto it = by_id.find(*only); it != by_id.end()) add(*it->second);
    }
  }
  return status;
}

}  // namespace kvferry::core
