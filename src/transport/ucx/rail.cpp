#include "transport/ucx/rail.h"

#include <poll.h>

#include <cstring>
#include <stdexcept>

#include "base/log.h"
#include "base/thread.h"

namespace kvferry::transport {
namespace {

using core::Staging;

/// The memory domains that have a key in a packed one, a bit each. A registration succeeds even if
/// UCX has passed over the NIC, and no call says whether it has. This is UCX's wire format, which
/// its releases keep: a mask of domains, a memory type, and each domain's key after its length.
uint64_t domains_with_keys(const std::vector<uint8_t>& packed) {
  uint64_t listed = 0;
  size_t position = sizeof listed + 1;
  if (packed.size() < position) return 0;
  std::memcpy(&listed, packed.data(), sizeof listed);
  uint64_t domains = 0;
  for (uint64_t bit = 1; bit != 0 && position < packed.size(); bit <<= 1U) {
    if ((listed & bit) == 0) continue;
    if (packed[position] > 0) domains |= bit;
    position += 1 + packed[position];
  }
  return domains;
}

}  // namespace

RailServer::RailServer(const UcxContext& context, Device device)
    : ucx_(context.library()),
      worker_(context.make_worker()),
      address_(context.address_of(worker_.get())) {
  int descriptor = -1;
  ucx_.check(ucx_.ucp_worker_get_efd(worker_.get(), &descriptor), "asking for its descriptor");
  thread_ = start_thread("kvferry rail", [this, device, descriptor] {
    try {
      const gpu::DeviceScope scope(device);
      serve(descriptor);
    } catch (const std::runtime_error& error) {
      log::warn("an RDMA port accepts no more peers: {}", error.what());
    }
  });
}

RailServer::~RailServer() {
  stopping_ = true;
  if (const ucs_status_t status = ucx_.ucp_worker_signal(worker_.get()); status != UCS_OK)
    log::warn("UCX could not wake a thread: {}", ucx_.ucs_status_string(status));
  thread_.join();
}

void RailServer::serve(int descriptor) {
  UcxLibrary::capture_log_of_this_thread();
  while (!stopping_) {
    if (ucx_.ucp_worker_progress(worker_.get()) > 0) continue;
    const ucs_status_t armed = ucx_.ucp_worker_arm(worker_.get());
    if (armed != UCS_ERR_BUSY) ucx_.check(armed, "going to sleep");
    // Arming swallows the signal. An interrupted wait is only one more round.
    pollfd readable{.fd = descriptor, .events = POLLIN};
    if (!stopping_) static_cast<void>(::poll(&readable, 1, armed == UCS_OK ? -1 : 1));
  }
}

RailReader::RailReader(const UcxContext& context)
    : ucx_(context.library()), worker_(context.make_worker()) {
  ucx_.check(ucx_.ucp_worker_get_efd(worker_.get(), &descriptor_), "asking for its descriptor");
}

Activity RailReader::poll(net::EventLoop& loop) {
  if (!watch_) watch_.emplace(loop, descriptor_, [this, &loop] { on_readable(loop); });
  if (ucx_.ucp_worker_progress(worker_.get()) > 0) {
    wake_waiters();
    return Activity::kBusy;
  }
  // An error shows in the requests that it ends. Until then the worker is polled.
  if (ucx_.ucp_worker_arm(worker_.get()) != UCS_OK) return Activity::kWaiting;
  watch_->arm();
  return Activity::kIdle;
}

void RailReader::wake_waiters() const {
  for (const std::function<void()>* const wake : waiters_) (*wake)();
}

void RailReader::on_readable(net::EventLoop& loop) {
  if (!waiters_.empty()) return wake_waiters();
  // UCX's own business, such as freeing a closed connection. The next read finishes what is left.
  constexpr int kRounds = 64;
  for (int round = 0; round < kRounds && poll(loop) != Activity::kIdle; ++round) {
  }
}

Rail::Rail(const NodeResources& node, const RdmaPort& port)
    : node_(node), port_(port.name), context_(node, UCP_FEATURE_RMA, rail_settings(port_)) {
  keys_[Staging::kHost] = context_.key_of(Staging::kHost);
  const uint64_t nic = domains_with_keys(keys_[Staging::kHost]);
  if (nic == 0) throw std::runtime_error("UCX has no transport for it");

  gpu_shortfall_ = context_.gpu_shortfall();
  try {
    std::vector<uint8_t> key = context_.key_of(Staging::kGpu);
    if ((domains_with_keys(key) & nic) != 0) {
      keys_[Staging::kGpu] = std::move(key);
    } else if (context_.has_gpu_staging()) {
      gpu_shortfall_ =
          port_ + " cannot register GPU memory; load nvidia-peermem, or use the open driver";
    }
  } catch (const std::runtime_error& error) {
    gpu_shortfall_ = error.what();
  }

  const core::Role role = node.hello.shard.role;
  if (core::plays(role, core::Role::kReceiver)) {
    reader_.emplace(context_);
    if (port.link_layer != "InfiniBand") scout_.emplace(context_, node.device);
  }
  if (core::plays(role, core::Role::kSender)) server_.emplace(context_, node.device);
}

signal::UcxRailT Rail::describe() const {
  const auto region = [this](Staging staging) {
    const gpu::Buffer& memory = node_.staging[staging];
    return std::make_unique<signal::UcxRegionT>(
        signal::UcxRegionT{.start = reinterpret_cast<uintptr_t>(memory.data()),
                           .bytes = static_cast<int64_t>(memory.size()),
                           .key = keys_[staging]});
  };
  signal::UcxRailT rail;
  rail.port = port_;
  rail.address = server_.value().address();
  rail.host = region(Staging::kHost);
  rail.gpu = region(Staging::kGpu);
  return rail;
}

}  // namespace kvferry::transport
