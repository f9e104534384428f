#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "transport/ucx/ports.h"
#include "transport/ucx/rail.h"

namespace kvferry::transport {

/// The rails that a node has started. They last as long as it does. For one thread at a time.
class RailSet {
 public:
  explicit RailSet(const NodeResources& node) : node_(node) {}

  /// Those that a new peer should use, as the ports are now. Starts what is missing, which is slow.
  /// Throws std::runtime_error if there is none, and also warns if there are active ports.
  std::vector<Rail*> choose();
  /// Whether none has ever started.
  bool empty() const;

 private:
  struct Attempt {
    std::unique_ptr<Rail> rail;
    std::string failure;
    core::Time time;
  };

  const Attempt& start(const RdmaPort& port);
  std::string remedies() const;
  void warn_once(const std::string& text);

  const NodeResources& node_;
  std::map<std::string, Attempt> attempts_;
  std::string warned_;
};

}  // namespace kvferry::transport
