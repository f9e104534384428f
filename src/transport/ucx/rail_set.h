#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "transport/ucx/ports.h"
#include "transport/ucx/rail.h"

namespace kvferry::transport {

struct RailChoice {
  std::vector<Rail*> rails = {};
  /// Why active ports cannot be used, with the remedy.
  std::string complaint = {};
  /// There has never been a rail, and no port that may yet come up would change that.
  bool lasting = false;
};

/// The rails that a node has started. They last as long as it does. For one thread at a time.
class RailSet {
 public:
  explicit RailSet(const NodeResources& node) : node_(node) {}

  /// Those to use as the ports are now. Starts what is missing, which is slow.
  RailChoice choose();

 private:
  struct Attempt {
    std::unique_ptr<Rail> rail;
    std::string failure;
    core::Time next_time;
    core::Duration rest{};
  };

  const Attempt& start(const RdmaPort& port);
  std::string remedies() const;

  const NodeResources& node_;
  std::optional<PciPlace> gpu_;
  /// By name and `has_ipv4`, because UCX keeps the GID that it found when the rail started.
  std::map<std::pair<std::string, bool>, Attempt> attempts_;
};

}  // namespace kvferry::transport
