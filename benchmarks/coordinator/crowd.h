#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "kvferry/options.h"
#include "net/link.h"
#include "support/random.h"

namespace kvferry::bench {

/// Many nodes on one thread, half prefill and half decode. Each has a control link of its own and
/// tells the coordinator what a real node would, but has no pool and never dials a peer.
///
/// Calls throw std::runtime_error if a link is lost or a pairing is wrong.
class Crowd {
 public:
  static constexpr int kTokens = 1024;
  static constexpr int kPageSize = 16;

  /// Returns when the coordinator has welcomed all.
  Crowd(const std::string& coordinator, const std::string& token, int nodes);

  /// Keeps `in_flight` hand-overs going between random nodes for a time, and lets the last ones
  /// end. Returns how long each took, from its offer to its pairing.
  std::vector<Seconds> run(Seconds duration, size_t in_flight);

 private:
  struct Node {
    core::Hello hello;
    std::optional<net::Link> link;
    bool welcomed = false;
    bool spoke = false;  // since the last round of heartbeats
  };

  struct HandOver {
    Node* sender;
    Node* receiver;
    core::Time offered;
  };

  void on_message(Node& node, const core::Message& message);
  void start();
  void send(Node& node, const core::Message& message);
  void beat();
  void turn();

  net::EventLoop loop_;
  std::deque<Node> nodes_;  // senders at even places
  test::Random random_{1};
  std::unordered_map<core::ClaimId, HandOver> pending_;  // both of its claims have that number
  uint64_t started_ = 0;
  core::Time next_heartbeats_;
  std::vector<Seconds> delays_;
};

}  // namespace kvferry::bench
