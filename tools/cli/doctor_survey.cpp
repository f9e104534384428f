#include <arpa/inet.h>
#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <sstream>
#include <stdexcept>

#include "cli/doctor.h"
#include "gpu/device.h"
#include "transport/ucx/library.h"
#include "transport/ucx/ports.h"
#include "transport/ucx/rail_set.h"
#include "transport/ucx/settings.h"
#include "transport/ucx/system_limits.h"

#ifdef KVFERRY_WITH_NCCL
#include "transport/nccl/library.h"
#endif

namespace kvferry::cli {
namespace {

namespace fs = std::filesystem;

/// Empty if the file cannot be read.
std::string first_line(const fs::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

void add_once(std::vector<std::string>& list, const std::string& entry) {
  if (std::ranges::count(list, entry) == 0) list.push_back(entry);
}

void survey_ucx(Survey& survey) {
  try {
    transport::UcxLibrary::capture_log_of_this_thread();
    const transport::UcxLibrary& ucx = transport::UcxLibrary::get();
    survey.ucx.version = ucx.version();
    survey.ucx_path = ucx.path();
    survey.ucx_transports = ucx.transports();
  } catch (const std::runtime_error& error) {
    survey.ucx.error = error.what();
  }

  const char* const library_path = std::getenv("LD_LIBRARY_PATH");
  std::istringstream folders(library_path != nullptr ? library_path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    const fs::path other = fs::path(folder) / "libucp.so.0";
    std::error_code absent;
    if (fs::exists(other, absent) && !fs::equivalent(other, survey.ucx_path, absent)) {
      add_once(survey.other_ucx_paths, other);
    }
  }
}

LoadedLibrary load_nccl() {
#ifdef KVFERRY_WITH_NCCL
  try {
    return {.version = transport::NcclLibrary::get().version()};
  } catch (const std::runtime_error& error) {
    return {.error = error.what()};
  }
#else
  return {.error = "this build has no NCCL support; build again with nvcc and nccl.h installed"};
#endif
}

/// Empty for what is no IP address, or one that holds on its link alone.
std::string routable_address(const sockaddr* address) {
  const void* bytes = nullptr;
  if (address != nullptr && address->sa_family == AF_INET) {
    bytes = &reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
  } else if (address != nullptr && address->sa_family == AF_INET6) {
    const in6_addr& v6 = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
    if (!IN6_IS_ADDR_LINKLOCAL(&v6)) bytes = &v6;
  }
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (bytes == nullptr) return "";
  return inet_ntop(address->sa_family, bytes, text.data(), text.size()) != nullptr ? text.data()
                                                                                   : "";
}

/// Those that a node could listen on.
void survey_interfaces(std::vector<Nic>& nics) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  std::map<std::string, std::string> addresses;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if ((entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    const std::string address = routable_address(entry->ifa_addr);
    if (address.empty()) continue;
    std::string& all = addresses[entry->ifa_name];
    all += (all.empty() ? "" : ", ") + address;
  }
  for (auto [name, details] : addresses) {
    const fs::path folder = fs::path("/sys/class/net") / name;
    if (double megabits = 0; std::ifstream(folder / "speed") >> megabits && megabits > 0) {
      details += fmt::format(", {:g} Gb/s", megabits / 1000);
    }
    if (const std::string mtu = first_line(folder / "mtu"); !mtu.empty()) details += ", MTU " + mtu;
    nics.push_back({name, details});
  }
}

void survey_rdma_ports(Survey& survey) {
  std::vector<transport::RdmaPort> ports = transport::find_rdma_ports();
  for (const transport::RdmaPort& port : ports) {
    survey.nics.push_back(
        {.name = port.name,
         .details = fmt::format("RDMA over {}, {:g} Gb/s", port.link_layer, port.gigabits),
         .rdma = true,
         .up = port.active});
  }
  std::erase_if(ports, [](const transport::RdmaPort& port) {
    return !port.active || !port.accessible || !transport::is_allowed_device(port.name);
  });
  for (int gpu = 0; gpu < gpu::count() && !ports.empty(); ++gpu) {
    const auto place = transport::find_pci_device(gpu::pci_address(Device::cuda(gpu)));
    survey.ports_of_gpus.push_back(transport::names_of(transport::choose_ports(ports, place)));
  }
}

/// Starts rails as a sender would: on the host with staging of the usual size, or on a GPU.
void start_rails(Survey& survey, Device device) {
  constexpr size_t kStagingBytes = 16 * transport::kHostChunks.usual;
  transport::NodeResources node{.device = device};
  node.hello.shard.role = core::Role::kSender;
  node.staging[core::Staging::kHost] = gpu::Buffer::on(Device::host(), kStagingBytes);
  if (device.is_cuda()) node.staging[core::Staging::kGpu] = gpu::Buffer::on(device, kStagingBytes);

  transport::RailSet rails(node);
  const transport::RailChoice choice = rails.choose();
  if (survey.rdma_complaint.empty()) survey.rdma_complaint = choice.complaint;
  for (const transport::Rail* const rail : choice.rails) {
    if (!device.is_cuda())
      survey.rdma_ports += (survey.rdma_ports.empty() ? "" : ", ") + rail->port();
    if (!rail->gpu_shortfall().empty()) survey.gpudirect_shortfall = rail->gpu_shortfall();
  }
}

void survey_rails(Survey& survey) {
  if (!transport::has_rdma_devices()) return;
  start_rails(survey, Device::host());
  if (survey.rdma_ports.empty() || survey.gpus.empty()) return;
  try {
    const gpu::DeviceScope scope(Device::cuda());
    start_rails(survey, Device::cuda());
  } catch (const gpu::CudaError& error) {
    survey.gpudirect_shortfall = error.what();
  }
}

}  // namespace

Survey survey_machine() {
  Survey survey{.built_with_cuda = KVFERRY_WITH_CUDA != 0,
                .has_nvidia_driver = access("/dev/nvidiactl", F_OK) == 0,
                .nccl = load_nccl()};
  for (int gpu = 0; gpu < gpu::count(); ++gpu) {
    survey.gpus.push_back(gpu::name(Device::cuda(gpu)));
  }
  survey_ucx(survey);
  survey_interfaces(survey.nics);
  survey_rdma_ports(survey);
  survey_rails(survey);
  survey.locked_memory_limit_bytes = transport::locked_memory_limit_bytes();
  return survey;
}

}  // namespace kvferry::cli
