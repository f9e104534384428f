#include "transport/ucx/routes.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "base/log.h"
#include "gpu/ipc.h"
#include "transport/ucx/system_limits.h"

namespace kvferry::transport {
namespace {

using core::Staging;

/// CUDA packs smaller allocations together, and exports them together.
constexpr size_t kIpcSampleBytes = size_t{2} << 20;
constexpr std::chrono::seconds kBetweenLooks{2};

std::string this_machine() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  return boot;
}

std::string this_process() {
  std::error_code absent;
  return fmt::format("{} in {}", getpid(),
                     std::filesystem::read_symlink("/proc/self/ns/pid", absent).string());
}

/// A node on loopback has no peer on another machine, so it takes RDMA only if told to.
bool wants_rdma(const net::Interface& interface) {
  if (!interface.loopback) return true;
  const std::string devices = ucx_variable("NET_DEVICES");
  return !devices.empty() && std::ranges::any_of(find_rdma_ports(), [](const RdmaPort& port) {
    return is_allowed_device(port.name);
  });
}

gpu::Buffer open_ipc_handle(const std::vector<uint8_t>& bytes) {
  gpu::IpcHandle handle{};
  if (bytes.size() != handle.size()) throw gpu::CudaError("the sender cannot export GPU memory");
  std::ranges::copy(bytes, handle.begin());
  return gpu::import_allocation(handle);
}

}  // namespace

UcxRoutes::UcxRoutes(const NodeResources& node)
    : node_(node),
      machine_(this_machine()),
      process_(this_process()),
      rails_(node),
      queue_(node.device) {
  const bool has_rails = has_rdma_devices() && (!node.interface || wants_rdma(*node.interface)) &&
                         !choose_rails().rails.empty();
  const bool has_gpu_staging = node.staging[Staging::kGpu].size() > 0;
  if (!named() && !has_gpu_staging) return;
  try {
    message_context(node.interface.value_or(net::Interface{}));
  } catch (const std::runtime_error& error) {
    if (named() && !has_rails) throw;
    log::at(named() ? log::Level::kInfo : log::Level::kWarn,
            "UCX cannot reach peers on this machine: {}", error.what());
  }
  if (has_gpu_staging && core::plays(node.hello.shard.role, core::Role::kSender))
    export_ipc_sample();
}

/// The staging itself will not do: UCX takes it amiss if another thread has just opened its handle.
void UcxRoutes::export_ipc_sample() {
  try {
    ipc_sample_ = gpu::Buffer::on(node_.device, kIpcSampleBytes);
    const gpu::IpcHandle handle = gpu::export_allocation(gpu::allocation_of(ipc_sample_.data()));
    ipc_handle_.assign(handle.begin(), handle.end());
  } catch (const gpu::CudaError& error) {
    log::info("cuda_ipc cannot work: {}", error.what());
  }
}

signal::UcxOfferT UcxRoutes::offer(const net::Interface& interface) const {
  return {.machine = machine_,
          .process = process_,
          .rdma = has_rdma_devices() && wants_rdma(interface),
          .gpu_staging = node_.staging[Staging::kGpu].size() > 0,
          .ipc_handle = ipc_handle_};
}

const UcxContext& UcxRoutes::message_context(const net::Interface& interface) {
  // UCX's TCP ports ask for no token, so they leave loopback only for a user who has named UCX.
  const net::Interface used = named() ? interface : net::Interface {};
  // Without the RMA feature, UCX has no handlers that would read or write any address for a peer.
  return message_contexts_
      .try_emplace(used.name, node_, UCP_FEATURE_AM, message_settings(used, named()))
      .first->second;
}

std::shared_ptr<PreparedRoute> UcxRoutes::prepare(std::function<void(PreparedRoute&)> fill) {
  auto result = std::make_shared<PreparedRoute>();
  queue_.add([wanted = std::weak_ptr(result), fill = std::move(fill)] {
    const std::shared_ptr<PreparedRoute> route = wanted.lock();
    if (!route) return;
    UcxLibrary::capture_log_of_this_thread();
    try {
      fill(*route);
    } catch (const std::exception& error) {
      route->failure = error.what();
    }
    route->ready = true;
  });
  return result;
}

RailChoice UcxRoutes::choose_rails() {
  RailChoice choice = rails_.choose();
  const std::string name = node_.hello.shard.name();
  if (!choice.complaint.empty() && std::exchange(complaint_, choice.complaint) != choice.complaint)
    log::warn("{}: {}", name, choice.complaint);
  const std::lock_guard lock(latest_mutex_);
  for (const Rail* const rail : choice.rails) {
    if (std::ranges::count(latest_rails_, rail) == 0)
      log::info("{} uses RDMA on {}", name, rail->port());
  }
  latest_rails_ = choice.rails;
  return choice;
}

std::shared_ptr<PreparedRoute> UcxRoutes::prepare_rdma() {
  return prepare([this](PreparedRoute& route) {
    const RailChoice choice = choose_rails();
    route.rails = choice.rails;
    route.lasting = choice.lasting;
    if (choice.rails.empty())
      route.failure = choice.complaint.empty() ? "no RDMA port is active" : choice.complaint;
  });
}

std::vector<Rail*> UcxRoutes::latest_rails() {
  if (const core::Time now = core::Time::clock::now(); now >= next_look_) {
    next_look_ = now + kBetweenLooks;
    look_ = prepare_rdma();
  }
  const std::lock_guard lock(latest_mutex_);
  return latest_rails_;
}

std::shared_ptr<PreparedRoute> UcxRoutes::prepare_messages(MessageRequest request) {
  return prepare([this, request = std::move(request)](PreparedRoute& route) {
    try {
      if (request.ipc_handle) route.ipc_proof = open_ipc_handle(*request.ipc_handle);
    } catch (const gpu::CudaError& error) {
      route.ipc_shortfall = fmt::format("cuda_ipc cannot work between the two: {}", error.what());
      if (request.needs_ipc) throw std::runtime_error(route.ipc_shortfall);
    }
    const UcxContext& context = message_context(request.interface);
    // Or two nodes of this process could count on the same last port.
    static auto* const kPortMutex = new std::mutex;
    std::unique_lock lock(*kPortMutex, std::defer_lock);
    if (!ucx_variable("TCP_PORT_RANGE").empty()) lock.lock();
    require_tcp_port();
    route.messages = {&context, context.make_worker(), request.same_machine};
  });
}

void UcxRoutes::unmap(gpu::Buffer ipc_proof) {
  if (ipc_proof.size() > 0) queue_.add([held = std::move(ipc_proof)] {});
}

}  // namespace kvferry::transport
