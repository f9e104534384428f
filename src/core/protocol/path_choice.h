#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/protocol/peer.h"

namespace kvferry::core {

/// A receiver's ordered list of paths from one sender, and what it has found out about each.
///
/// It wants a path through host memory and, between GPUs, the fastest one that avoids the host. A
/// path is used once a greeting has crossed it, and passed over once it has failed, until forgiven.
class PathChoice {
 public:
  struct Choice {
    ChannelId channel{};
    Path path;
    /// Its transport's place in the list.
    size_t place = 0;
  };

  /// What finding out takes next: to open a channel, or else to greet one of its paths.
  struct Step {
    std::string transport;
    std::optional<ChannelId> channel;
    Staging staging{};
    /// No transport comes after it.
    bool last = false;
  };

  explicit PathChoice(PeerPtr sender);

  /// Empty when nothing more is wanted, or left to try.
  std::optional<Step> next_step() const;
  /// Null if no proved path has that staging.
  const Choice* find(Staging staging) const {
    return proved_[staging] ? &*proved_[staging] : nullptr;
  }
  /// The fastest proved path for a group. Reading the sender's pool takes its slots.
  const Choice& best(int32_t group, bool has_slots) const;
  bool uses(ChannelId channel) const;

  void on_opened(const std::string& transport, ChannelId channel, const std::vector<Path>& paths);
  void on_greeted(ChannelId channel, const Path& path);
  /// The paths that are not to blame can be tried again on a new channel.
  void on_closed(const std::string& transport, const ByStaging<bool>& blamed);

  void forgive();

 private:
  struct Candidate {
    std::string transport;
    std::optional<ChannelId> channel = {};
    ByStaging<bool> lacks = {};
    ByStaging<bool> failed = {};
  };

  bool wants(Staging staging, size_t place) const;

  PeerPtr sender_;
  std::vector<Candidate> candidates_;
  ByStaging<std::optional<Choice>> proved_;
};

}  // namespace kvferry::core
