#pragma once

#include <array>
#include <map>
#include <mutex>
#include <string>

#include "engine/transfer_table.h"
#include "metrics/page.h"

namespace kvferry::engine {

/// What a node's transfers have moved and how long they took, in all and by peer and path. The
/// number of series is bounded. The node's thread counts, and any other may write the page.
class Traffic {
 public:
  static constexpr size_t kMaxPeers = 128;
  static constexpr size_t kMaxPaths = 4;
  /// A peer that has been idle for so long gives its place to a new one.
  static constexpr std::chrono::minutes kIdleTime{10};

  void on_progress(core::Role role, const core::action::Progress& progress, core::Time now);
  /// Not for a standing offer, whose end is no failure and whose time is no wait.
  void on_end(core::Role role, const core::action::End& end, core::Time now);

  void write(metrics::Page& page, const TransferTable& table) const;

 private:
  struct Bytes {
    double payload = 0;
    double wire = 0;
  };

  /// With one peer, in one direction.
  struct Flow {
    bool used = false;
    double done = 0;
    double failed = 0;
    double waiting_s = 0;
    double moving_s = 0;
    std::map<std::string, Bytes, std::less<>> paths;
    /// Only counted for a page.
    double moving = 0;
  };

  struct Peer {
    core::Time last_used;
    std::array<Flow, 2> flows;  // by this node's role
  };

  struct Counts {
    Bytes bytes;
    std::array<int64_t, core::number(ErrorCode::kCorrupt) + 1> outcomes{};
    // By role.
    std::array<metrics::Histogram, 2> waiting;
    std::array<metrics::Histogram, 2> moving;
    std::map<std::string, Peer, std::less<>> peers;
  };

  Flow& flow_of(std::string_view instance, core::Role role, core::Time now);
  static void write_peers(metrics::Page& page, const Counts& counts);

  mutable std::mutex mutex_;
  Counts counts_;
  core::Time next_sweep_;
};

}  // namespace kvferry::engine
