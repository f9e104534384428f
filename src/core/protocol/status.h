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
};

}  // namespace kvferry::core
