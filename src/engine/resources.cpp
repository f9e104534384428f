#include "engine/resources.h"

#include <fmt/core.h>

#include <cstring>

#include "base/log.h"
#include "core/cache/pool.h"
#include "transport/mapped/shared_memory.h"

namespace kvferry::engine {
namespace {

using core::Lane;

size_t lane_bytes(const Settings& settings, Lane lane) {
  return settings.node.staging_slots[lane] * slot_bytes(settings.node.hello.chunk_bytes[lane]);
}

void take_host_staging(const Settings& settings, transport::NodeResources& node) {
  const size_t bytes = lane_bytes(settings, Lane::kHost);
  gpu::Buffer& staging = node.staging[Lane::kHost];
  const std::string& name = node.hello.transport;
  if (settings.sends() && (name == "auto" || name == "mapped")) {
    try {
      const auto shared = transport::create_shared_memory(node.hello.node, bytes);
      staging = settings.device.is_cuda() ? shared.buffer.registered() : shared.buffer;
      node.staging_descriptor = shared.descriptor;
      return;
    } catch (const std::runtime_error& error) {
      log::warn("the staging memory cannot be shared: {}", error.what());
    }
  }
  staging = settings.device.is_cuda() ? gpu::Buffer::pinned(bytes)
                                      : gpu::Buffer::on(Device::host(), bytes);
  // The padding between pieces travels too, and the first request should not pay for page faults.
  std::memset(staging.data(), 0, bytes);
}

}  // namespace

transport::NodeResources take_resources(const Settings& settings, uint16_t port) {
  transport::NodeResources node{.hello = settings.node.hello,
                                .caches = settings.caches,
                                .device = settings.device,
                                .interface = settings.listen.interface(),
                                .max_sms = settings.max_sms};
  if (settings.sends()) node.hello.address = net::Address{settings.listen.host, port}.to_string();
  take_host_staging(settings, node);
  try {
    node.staging[Lane::kDevice] =
        gpu::Buffer::on(settings.device, lane_bytes(settings, Lane::kDevice));
  } catch (const gpu::CudaError& error) {
    throw std::runtime_error(
        fmt::format("{}; leave more of the GPU free, or lower staging_bytes", error.what()));
  }
  return node;
}

std::optional<core::Failure> find_moved(const CacheGroups& caches) {
  try {
    for (const auto& [name, cache] : caches) core::Pool::of(cache).check_unmoved();
    return std::nullopt;
  } catch (const std::invalid_argument& error) {
    return core::Failure{ErrorCode::kTransport, error.what()};
  }
}

}  // namespace kvferry::engine
