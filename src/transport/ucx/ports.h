#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

// The machine's RDMA ports as the kernel describes them, and which of them a node should take.

namespace kvferry::transport {

/// Where a device hangs in the machine.
struct PciPlace {
  /// Its folder in sysfs, whose parents are the bridges above it. Empty if it is not on PCI.
  std::filesystem::path folder;
  int numa_node = -1;
};

struct RdmaPort {
  /// As UCX names it, such as "mlx5_0:1".
  std::string name;
  bool active = false;
  /// This process may open its device. A container sees ports that it has not been given.
  bool accessible = false;
  std::string link_layer = {};
  /// On Ethernet, its interface has an IPv4 address. That often comes a while after the link.
  bool has_ipv4 = false;
  double gigabits = 0;
  PciPlace place = {};
};

/// Asks no NIC, so it is quick enough for a node's thread.
bool has_rdma_devices();

/// Sorted by name. `root` is the folder that holds sys and dev.
std::vector<RdmaPort> find_rdma_ports(const std::filesystem::path& root = "/");

/// `address` is such as "0000:3b:00.0".
PciPlace find_pci_device(const std::string& address, const std::filesystem::path& root = "/");

/// Such as "mlx5_0:1, mlx5_1:1".
std::string names_of(const std::vector<RdmaPort>& ports);

/// The ports that are nearest to a GPU, or without one all; of those, the eight fastest.
std::vector<RdmaPort> choose_ports(std::vector<RdmaPort> ports, const std::optional<PciPlace>& gpu);

}  // namespace kvferry::transport
