#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "transport/channel.h"

namespace kvferry::transport {

/// Those that Options::transport stands for, the best first. Throws std::invalid_argument.
std::vector<TransportKind> find_transports(const std::string& setting);

/// A node's transports by name. Each is either there or has a reason not to be.
struct Transports {
  std::map<std::string, std::unique_ptr<Transport>> usable;
  std::map<std::string, std::string> reasons;

  /// Throws std::runtime_error if there is only one to start, and that fails.
  static Transports start(const std::vector<TransportKind>& kinds, const NodeResources& node);
};

/// Changes a node's transports before it uses them, which is how tests inject faults.
using Tap = std::function<void(Transports&)>;

}  // namespace kvferry::transport
