#include "transport/ucx/ports.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <set>
#include <utility>

namespace kvferry::transport {
namespace {

namespace fs = std::filesystem;

/// A peer has no more chunks than this in flight, and each travels on one rail.
constexpr size_t kMaxPorts = 8;

/// Empty if the file cannot be read.
std::string first_line(const fs::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code absent;
  std::vector<fs::path> entries(fs::directory_iterator(folder, absent), {});
  std::ranges::sort(entries);
  return entries;
}

bool has_ipv4_gid(const fs::path& port) {
  return std::ranges::any_of(entries_of(port / "gids"), [](const fs::path& gid) {
    return first_line(gid).starts_with("0000:0000:0000:0000:0000:ffff:");
  });
}

PciPlace place_of(const fs::path& link) {
  std::error_code absent;
  PciPlace place{fs::canonical(link, absent)};
  if (int node = 0; std::ifstream(link / "numa_node") >> node) place.numa_node = node;
  return place;
}

/// Greater is nearer: the host bridge and switch ports that two devices share, then the NUMA node.
std::pair<int, bool> nearness(const PciPlace& a, const PciPlace& b) {
  const auto parting = std::ranges::mismatch(a.folder, b.folder).in1;
  const auto host_bridge = std::find_if(a.folder.begin(), parting, [](const fs::path& step) {
    return step.string().starts_with("pci") && step.string().find(':') != std::string::npos;
  });
  return {std::distance(host_bridge, parting), a.numa_node >= 0 && a.numa_node == b.numa_node};
}

}  // namespace

bool has_rdma_devices() { return !entries_of("/sys/class/infiniband").empty(); }

std::vector<RdmaPort> find_rdma_ports(const fs::path& root) {
  std::set<std::string> accessible;
  for (const fs::path& verbs : entries_of(root / "sys/class/infiniband_verbs")) {
    if (access((root / "dev/infiniband" / verbs.filename()).c_str(), R_OK | W_OK) == 0)
      accessible.insert(first_line(verbs / "ibdev"));
  }
  std::vector<RdmaPort> ports;
  for (const fs::path& device : entries_of(root / "sys/class/infiniband")) {
    for (const fs::path& port : entries_of(device / "ports")) {
      const std::string link_layer = first_line(port / "link_layer");
      ports.push_back({.name = device.filename().string() + ":" + port.filename().string(),
                       .active = first_line(port / "state").ends_with(" ACTIVE"),
                       .accessible = accessible.contains(device.filename()),
                       .link_layer = link_layer,
                       .has_ipv4 = link_layer == "Ethernet" && has_ipv4_gid(port),
                       .gigabits = std::strtod(first_line(port / "rate").c_str(), nullptr),
                       .place = place_of(device / "device")});
    }
  }
  return ports;
}

PciPlace find_pci_device(const std::string& address, const fs::path& root) {
  return place_of(root / "sys/bus/pci/devices" / address);
}

std::string names_of(const std::vector<RdmaPort>& ports) {
  std::string names;
  for (const RdmaPort& port : ports) names += (names.empty() ? "" : ", ") + port.name;
  return names;
}

std::vector<RdmaPort> choose_ports(std::vector<RdmaPort> ports,
                                   const std::optional<PciPlace>& gpu) {
  if (gpu && !ports.empty()) {
    const auto to_gpu = [&](const RdmaPort& port) { return nearness(port.place, *gpu); };
    const auto nearest = to_gpu(std::ranges::max(ports, {}, to_gpu));
    std::erase_if(ports, [&](const RdmaPort& port) { return to_gpu(port) < nearest; });
  }
  std::ranges::stable_sort(ports, std::greater(), &RdmaPort::gigabits);
  ports.resize(std::min(ports.size(), kMaxPorts));
  return ports;
}

}  // namespace kvferry::transport
