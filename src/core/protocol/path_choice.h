#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/protocol/peer.h"

namespace kvferry::core {

/// A receiver's ordered list of paths from one sender, and what it has found out about each.
///
/// It wants a path through host memory and, between GPUs, the fastest one that avoids the host. A
/// path is used once a greeting has crossed it, and ruled out once it has failed.
class PathChoice {
 public:
  struct Choice {
    ChannelId channel{};
    Path path;
  };

  /// What finding out takes next: to open a channel, or else to greet one of its paths.
  struct Step {
    std::string transport;
    std::optional<ChannelId> channel;
    Staging staging{};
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
  void on_greeted(ChannelId channel, const Path& path) { proved_[path.staging] = {channel, path}; }
  /// The paths that are not to blame can be tried again on a new channel.
  void on_closed(const std::string& transport, const ByStaging<bool>& blamed);

 private:
  struct Candidate {
    std::string transport;
    std::optional<ChannelId> channel = {};
    ByStaging<bool> ruled_out = {};
  };

  bool wants(Staging staging) const;

  PeerPtr sender_;
  std::vector<Candidate> candidates_;
  ByStaging<std::optional<Choice>> proved_;
};

}  // namespace kvferry::core
