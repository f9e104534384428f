#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/types.h"

// The coordinator's table, as `kvferry status` receives it. Every string in it is a user's text.

namespace kvferry::core {

/// The pages of one group that a claim covers.
struct PageList {
  std::string group;
  std::vector<int32_t> pages;
};

struct NodeStatus {
  NodeId id{};
  Role role{};
  /// Such as "prefill-0/tp1".
  std::string name;
  std::string model;
  /// Where peers reach it; empty for a mere receiver, which only dials.
  std::string address;
  int64_t pending_claims = 0;
  /// Pages that its pending claims cover, counted once per claim.
  int64_t held_pages = 0;
  /// Where its link to the coordinator comes from.
  std::string host = {};
  bool draining = false;
};

/// A node that the coordinator has lately lost, or a host that it has turned away.
struct AbsentStatus {
  bool refused = false;
  /// Empty if it never got to say.
  std::string name;
  std::string host;
  std::string reason;
  /// Since it was last so.
  double age_s = 0;
};

/// The requests between two instances that have ended within the status's window.
struct PairStatus {
  /// Empty for a side that never came.
  std::string sender;
  std::string receiver;
  int64_t done = 0;
  int64_t failed = 0;
  int64_t cancelled = 0;
  /// Summed over the receiving ranks, of which `reports` have ended.
  int64_t reports = 0;
  int64_t payload_bytes = 0;
  double waiting_s = 0;
  double moving_s = 0;
  std::string last_error = {};
};

struct ClaimStatus {
  NodeId node{};
  std::string node_name;
  Role role{};
  /// On a sender "offered", "sending", then "released". On a receiver "reserved", "receiving", then
  /// "owned" if the transfer is done and "released" if not. Of a standing offer "holding", and of
  /// its takers "waiting" or "fetching from NAME".
  std::string state;
  std::vector<PageList> pages;
};

struct RequestStatus {
  std::string id;
  /// "offered", "reserved", "paired", "done", "failed" or "cancelled"; of a standing offer "wanted"
  /// or "published".
  std::string state;
  /// Why it failed, if it did.
  std::string error;
  double age_s = 0;
  std::vector<ClaimStatus> claims;
};

struct Status {
  std::vector<NodeStatus> nodes;
  /// Pending ones first, then the most recently ended.
  std::vector<RequestStatus> requests;
  /// Requests that the coordinator knows but left out to keep the answer small.
  int64_t omitted_requests = 0;
  int64_t pending_requests = 0;
  std::vector<AbsentStatus> absent = {};
  /// Those with the most failures first, then the busiest.
  std::vector<PairStatus> pairs = {};
  int64_t omitted_pairs = 0;
  /// Of all pairs, the omitted ones too.
  PairStatus total = {};
  /// How far back the pairs' figures reach.
  double window_s = 0;
};

}  // namespace kvferry::core
