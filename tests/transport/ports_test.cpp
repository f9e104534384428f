// Which NICs a GPU takes. The machines are synthesised after the block diagrams of common 8-GPU
// servers, not recorded from real ones.

#include "transport/ucx/ports.h"

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

namespace kvferry::test {
namespace {

namespace fs = std::filesystem;

/// A folder with as much of sysfs as the choice reads.
class Machine {
 public:
  Machine() { fs::create_directories(root_ / "sys/bus/pci/devices"); }
  ~Machine() { fs::remove_all(root_); }
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;

  /// `bridges` leads from the host bridge to the device.
  void add_gpu(const std::string& bridges, int numa_node) {
    gpus_.push_back(add_device(bridges, numa_node).filename());
  }

  void add_nic(const std::string& bridges, int numa_node, int gigabits = 400) {
    const std::string name = fmt::format("mlx5_{}", nics_);
    const std::string verbs = fmt::format("uverbs{}", nics_++);
    const fs::path folder = root_ / "sys/class/infiniband" / name;
    write(folder / "ports/1/state", "4: ACTIVE");
    write(folder / "ports/1/rate", fmt::format("{} Gb/sec (4X)", gigabits));
    write(root_ / "sys/class/infiniband_verbs" / verbs / "ibdev", name);
    write(root_ / "dev/infiniband" / verbs, "");
    fs::create_directory_symlink(add_device(bridges, numa_node), folder / "device");
  }

  void take_down(const std::string& nic) const {
    write(root_ / "sys/class/infiniband" / nic / "ports/1/state", "1: DOWN");
  }
  void withhold(const std::string& verbs) const { fs::remove(root_ / "dev/infiniband" / verbs); }

  /// For a node on that GPU, or on the host.
  std::string ports_of(std::optional<int> gpu) const {
    std::vector<transport::RdmaPort> ports = transport::find_rdma_ports(root_);
    std::erase_if(ports, [](const auto& port) { return !port.active || !port.accessible; });
    std::optional<transport::PciPlace> place;
    if (gpu) place = transport::find_pci_device(gpus_.at(*gpu), root_);
    std::string names;
    for (const transport::RdmaPort& port : transport::choose_ports(ports, place))
      names += (names.empty() ? "" : " ") + port.name;
    return names;
  }

 private:
  static void write(const fs::path& file, const std::string& line) {
    fs::create_directories(file.parent_path());
    std::ofstream(file) << line << '\n';
  }

  fs::path add_device(const std::string& bridges, int numa_node) {
    const std::string address = fmt::format("0000:{:02x}:00.0", 0xa0 + devices_++);
    fs::path folder = root_ / "sys/devices" / bridges / address;
    write(folder / "numa_node", std::to_string(numa_node));
    fs::create_directory_symlink(folder, root_ / "sys/bus/pci/devices" / address);
    return folder;
  }

  fs::path root_ = fs::temp_directory_path() / fmt::format("kvferry-sysfs-{}", getpid());
  std::vector<std::string> gpus_;
  int nics_ = 0;
  int devices_ = 0;
};

/// A port of the one PCIe switch under a host bridge.
std::string switch_port(int bridge, int port) {
  return fmt::format("pci0000:{0}0/0000:{0}0:01.0/0000:{0}1:00.0/0000:{0}2:0{1}.0", bridge, port);
}

/// Each GPU shares a switch with one NIC, and each socket has a slower NIC for storage.
void add_switch_for_each_gpu(Machine& machine) {
  for (int gpu = 0; gpu < 8; ++gpu) {
    machine.add_gpu(switch_port(gpu, 0), gpu / 4);
    machine.add_nic(switch_port(gpu, 1), gpu / 4);
  }
  for (int socket = 0; socket < 2; ++socket)
    machine.add_nic(switch_port(8 + socket, 0), socket, 100);
}

TEST(RdmaPorts, GpuTakesTheNicOnItsOwnSwitch) {
  Machine machine;
  add_switch_for_each_gpu(machine);
  for (int gpu = 0; gpu < 8; ++gpu) EXPECT_EQ(machine.ports_of(gpu), fmt::format("mlx5_{}:1", gpu));
}

TEST(RdmaPorts, TwoGpusOnASwitchShareItsTwoNics) {
  Machine machine;
  for (int gpu = 0; gpu < 8; ++gpu) {
    machine.add_gpu(switch_port(gpu / 2, gpu % 2), gpu / 4);
    machine.add_nic(switch_port(3 - gpu / 2, 2 + gpu % 2), 1 - gpu / 4);  // numbered the other way
  }
  for (int gpu = 0; gpu < 8; ++gpu) {
    const int first = 6 - gpu / 2 * 2;
    EXPECT_EQ(machine.ports_of(gpu), fmt::format("mlx5_{}:1 mlx5_{}:1", first, first + 1));
  }
}

TEST(RdmaPorts, GpuWhoseNicIsDownOrWithheldStaysOnItsSocket) {
  Machine machine;
  add_switch_for_each_gpu(machine);
  machine.take_down("mlx5_5");
  machine.withhold("uverbs6");
  EXPECT_EQ(machine.ports_of(5), "mlx5_4:1 mlx5_7:1 mlx5_9:1");
  EXPECT_EQ(machine.ports_of(6), "mlx5_4:1 mlx5_7:1 mlx5_9:1");
}

TEST(RdmaPorts, VirtualMachineThatHidesItsTopologyGivesEachGpuAll) {
  Machine machine;
  for (int gpu = 0; gpu < 8; ++gpu) {
    machine.add_gpu("pci0000:00", -1);
    machine.add_nic("pci0000:00", -1);
  }
  EXPECT_EQ(machine.ports_of(3), machine.ports_of({}));
  EXPECT_EQ(std::ranges::count(machine.ports_of(3), ':'), 8);
}

TEST(RdmaPorts, HostTakesTheEightFastest) {
  Machine machine;
  machine.add_nic(switch_port(9, 0), 0, 25);
  for (int nic = 0; nic < 8; ++nic) machine.add_nic(switch_port(nic, 0), nic / 4);
  EXPECT_EQ(machine.ports_of({}),
            "mlx5_1:1 mlx5_2:1 mlx5_3:1 mlx5_4:1 mlx5_5:1 mlx5_6:1 mlx5_7:1 mlx5_8:1");
}

}  // namespace
}  // namespace kvferry::test
