#pragma once

#include <functional>
#include <string>
#include <vector>

#include "fleet/process.h"

namespace kvferry::test {

/// Some hosts, each a network namespace with one link to a bridge and none to anywhere else. The
/// namespaces have no names, so they go with this process however it ends.
///
/// Without `ip` or the privilege, the hosts are ports on loopback, and cannot be partitioned.
class Network {
 public:
  enum class Kind : uint8_t { kLoopback, kNamespacesIfPossible };

  Network(int hosts, Kind kind);

  bool has_namespaces() const { return !hosts_.empty(); }
  /// Where the one server of a host listens.
  std::string address(int host) const;
  /// For Launch.
  int namespace_of(int host) const { return has_namespaces() ? hosts_[host].get() : -1; }
  /// Runs `call` with this thread on a host.
  void visit(int host, const std::function<void()>& call) const;

  // Packets vanish, and nobody is told.
  void set_cut_off(int host, bool cut) const;
  /// Hosts that are isolated cannot reach each other, but reach all others.
  void set_isolated(int host, bool isolated) const;

 private:
  void build(int hosts);

  std::vector<ReservedPort> ports_;
  Descriptor home_;
  Descriptor bridge_;
  std::vector<Descriptor> hosts_;
};

}  // namespace kvferry::test
