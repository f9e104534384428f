// Which NICs a GPU takes, on real machines as their makers have recorded them.

#include "transport/ucx/ports.h"

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <iterator>
#include <sstream>

#include "transport/recorded_machines.h"

namespace kvferry::test {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

/// A folder with as much of sysfs as the choice reads.
class Machine {
 public:
  explicit Machine(const RecordedMachine& record) {
    fs::create_directories(root_ / "sys/bus/pci/devices");
    for (const RecordedDevice& gpu : record.gpus) gpus_.push_back(add_device(gpu).filename());
    for (const RecordedDevice& nic : record.nics) add_nic(nic, record.gigabits);
  }
  ~Machine() { fs::remove_all(root_); }
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;

  void add_nic(const RecordedDevice& nic, int gigabits) {
    const fs::path device = add_device(nic);
    for (const int number : nic.ports) {
      const std::string name = fmt::format("mlx5_{}", number);
      const std::string verbs = fmt::format("uverbs{}", number);
      const fs::path folder = root_ / "sys/class/infiniband" / name;
      write(folder / "ports/1/state", "4: ACTIVE");
      write(folder / "ports/1/rate", fmt::format("{} Gb/sec (4X)", gigabits));
      write(root_ / "sys/class/infiniband_verbs" / verbs / "ibdev", name);
      write(root_ / "dev/infiniband" / verbs, "");
      fs::create_directory_symlink(device, folder / "device");
    }
  }

  void take_down(const std::string& nic) const {
    write(root_ / "sys/class/infiniband" / nic / "ports/1/state", "1: DOWN");
  }
  void withhold(const std::string& verbs) const { fs::remove(root_ / "dev/infiniband" / verbs); }

  /// For a node on that GPU, or on the host: the numbers of its devices, as in "3 4".
  std::string ports_of(std::optional<int> gpu) const {
    std::vector<transport::RdmaPort> ports = transport::find_rdma_ports(root_);
    std::erase_if(ports, [](const auto& port) { return !port.active || !port.accessible; });
    std::optional<transport::PciPlace> place;
    if (gpu) place = transport::find_pci_device(gpus_.at(*gpu), root_);
    std::string numbers;
    for (const transport::RdmaPort& port : transport::choose_ports(ports, place))
      numbers += (numbers.empty() ? "" : " ") + port.name.substr(5, port.name.find(':') - 5);
    return numbers;
  }

  std::string ports_of_each_gpu() const {
    std::string text = ports_of(0);
    for (int gpu = 1; gpu < std::ssize(gpus_); ++gpu) text += ", " + ports_of(gpu);
    return text;
  }

 private:
  static void write(const fs::path& file, const std::string& line) {
    fs::create_directories(file.parent_path());
    std::ofstream(file) << line << '\n';
  }

  /// The records leave out host bridges and the port above each step, so each step gets its own.
  fs::path add_device(const RecordedDevice& device) const {
    const std::vector<std::string> steps = words_of(device.steps);
    fs::path folder = root_ / "sys/devices" / fmt::format("pci{:0>4}:00", steps.front());
    for (const std::string& step : steps) {
      const bool is_domain = step.size() == 4;
      folder /= is_domain ? step + ":00:00.0" : fmt::format("port-{0}/0000:{0}:00.0", step);
    }
    write(folder / "numa_node", std::to_string(device.numa_node));
    fs::create_directory_symlink(folder, root_ / "sys/bus/pci/devices" / folder.filename());
    return folder;
  }

  fs::path root_ = fs::temp_directory_path() / fmt::format("kvferry-sysfs-{}", getpid());
  std::vector<std::string> gpus_;
};

TEST(RdmaPorts, GpuTakesTheNicOnItsOwnSwitch) {
  EXPECT_EQ(Machine(oracle_h100()).ports_of_each_gpu(),
            "18 19, 26 27, 28 29, 30 31, 32 33, 20 21, 22 23, 24 25");
  EXPECT_EQ(Machine(ibm_h100()).ports_of_each_gpu(), "7, 6, 5, 4, 3, 2, 1, 0");
}

TEST(RdmaPorts, GpusShareOnlyTheNicsThatAreEquallyNear) {
  EXPECT_EQ(Machine(oracle_a100()).ports_of_each_gpu(),
            "18 19, 26 27, 28 29 30 31, 28 29 30 31, 32 33, 20 21, 22 23 24 25, 22 23 24 25");
  EXPECT_EQ(Machine(amd_gfx90a()).ports_of_each_gpu(), "1 2, 1 2, 3 4, 3 4, 6, 7, 8, 9");
}

TEST(RdmaPorts, VirtualMachineThatHidesItsSwitchesGivesAGpuThoseOfItsNumaNode) {
  EXPECT_EQ(Machine(azure_a100()).ports_of_each_gpu(), "0 1, 0 1, 2 3, 2 3, 4 5, 4 5, 6 7, 6 7");
}

TEST(RdmaPorts, VirtualMachineThatHidesItsNumaNodesTooGivesEachGpuAll) {
  RecordedMachine record = azure_a100();
  for (RecordedDevice& gpu : record.gpus) gpu.numa_node = -1;
  for (RecordedDevice& nic : record.nics) nic.numa_node = -1;
  EXPECT_EQ(Machine(record).ports_of(3), "0 1 2 3 4 5 6 7");
}

TEST(RdmaPorts, GpuWhoseNicIsDownOrWithheldTakesTheNextNearest) {
  const Machine machine(amd_gfx90a());
  machine.take_down("mlx5_6");
  EXPECT_EQ(machine.ports_of(4), "7");
  machine.withhold("uverbs7");
  EXPECT_EQ(machine.ports_of(4), "8 9");
}

TEST(RdmaPorts, HostTakesTheEightFastest) {
  Machine machine(amd_gfx90a());
  machine.add_nic({0, "41", {0}}, 25);
  EXPECT_EQ(machine.ports_of({}), "1 2 3 4 6 7 8 9");
}

}  // namespace
}  // namespace kvferry::test
