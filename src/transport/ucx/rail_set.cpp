#include "transport/ucx/rail_set.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "transport/ucx/system_limits.h"

namespace kvferry::transport {
namespace {

/// A fleet that arrives at once must not wait for the same failure once for each peer.
constexpr core::Duration kShortestRailRest = std::chrono::seconds(5);
constexpr core::Duration kLongestRailRest = std::chrono::seconds(80);
/// What a rail's workers pin besides the staging, generously.
constexpr uint64_t kWorkerBytes = uint64_t{32} << 20;

bool has_libibverbs() {
  return std::unique_ptr<void, int (*)(void*)>(dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NODELETE),
                                               dlclose) != nullptr;
}

}  // namespace

RailChoice RailSet::choose() {
  std::vector<RdmaPort> ports = find_rdma_ports();
  const bool may_come_up = std::ranges::any_of(ports, [](const RdmaPort& port) {
    const bool up = port.active && (port.has_ipv4 || port.link_layer != "Ethernet");
    return !up && port.accessible && is_allowed_device(port.name);
  });
  std::erase_if(ports, [](const RdmaPort& port) { return !port.active; });
  const std::string active = names_of(ports);

  std::string cause = "this process cannot open /dev/infiniband; give a container those devices";
  std::erase_if(ports, [](const RdmaPort& port) { return !port.accessible; });
  if (!ports.empty()) {
    cause = fmt::format("UCX_NET_DEVICES={} leaves them out; unset it, or add one",
                        ucx_variable("NET_DEVICES"));
  }
  std::erase_if(ports, [](const RdmaPort& port) { return !is_allowed_device(port.name); });

  if (node_.device.is_cuda() && !gpu_) gpu_ = find_pci_device(gpu::pci_address(node_.device));
  RailChoice choice;
  std::vector<RdmaPort> failed;
  // Where the nearest do not start, the next nearest get their turn.
  while (choice.rails.empty() && !ports.empty()) {
    for (const RdmaPort& port : choose_ports(ports, gpu_)) {
      std::erase_if(ports, [&](const RdmaPort& other) { return other.name == port.name; });
      const Attempt& attempt = start(port);
      if (!attempt.rail && failed.empty()) cause = attempt.failure;
      attempt.rail ? choice.rails.push_back(attempt.rail.get()) : failed.push_back(port);
    }
  }
  if (const std::string unused = choice.rails.empty() ? active : names_of(failed); !unused.empty())
    choice.complaint = fmt::format("RDMA is active on {}, but cannot be used: {}", unused, cause);
  choice.lasting = !may_come_up && std::ranges::none_of(attempts_, [](const auto& entry) {
    return entry.second.rail != nullptr;
  });
  return choice;
}

const RailSet::Attempt& RailSet::start(const RdmaPort& port) {
  const auto [entry, fresh] = attempts_.try_emplace({port.name, port.has_ipv4});
  Attempt& attempt = entry->second;
  if (attempt.rail || core::Time::clock::now() < attempt.next_time) return attempt;
  try {
    attempt.rail = std::make_unique<Rail>(node_, port);
  } catch (const std::runtime_error& error) {
    // UCX's words have addresses in them, which would make each failure look new.
    if (fresh) attempt.failure = fmt::format("{}{}", remedies(), error.what());
    attempt.rest = std::clamp(2 * attempt.rest, kShortestRailRest, kLongestRailRest);
    attempt.next_time = core::Time::clock::now() + attempt.rest;
  }
  return attempt;
}

/// UCX says "No such device" or "Input/output error" for all of these.
std::string RailSet::remedies() const {
  try {
    if (const UcxLibrary& ucx = UcxLibrary::get(); !ucx.has_verbs_module()) {
      return fmt::format(
          "{} has no verbs module; name the lib folder of conda-forge's ucx or of HPC-X in "
          "KVFERRY_UCX_DIR; ",
          ucx.path());
    }
  } catch (const std::runtime_error&) {
    return "";  // the failure is this one, and has its own remedy
  }
  if (!has_libibverbs()) return "install libibverbs (Debian: libibverbs1 ibverbs-providers); ";
  std::string text;
  if (const std::string allowed = ucx_variable("TLS"); !allowed.empty())
    text += fmt::format("UCX_TLS={} must allow rc; ", allowed);
  const uint64_t needed =
      attempts_.size() * (node_.staging[core::Staging::kHost].size() + kWorkerBytes);
  if (const auto limit = locked_memory_limit_bytes(); limit && *limit < needed) {
    text += fmt::format(
        "only {} KiB of memory may be locked; run `ulimit -l unlimited`, or give Docker --ulimit "
        "memlock=-1; ",
        *limit >> 10U);
  }
  return !text.empty() ? text
                       : "check that `ibv_devinfo -v` shows the port with a GID (Debian's drivers "
                         "are in ibverbs-providers); ";
}

}  // namespace kvferry::transport
