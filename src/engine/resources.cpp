#include "engine/resources.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "base/log.h"
#include "core/cache/pool.h"
#include "transport/mapped/shared_memory.h"

namespace kvferry::engine {
namespace {

using core::Staging;

/// The greetings' buffer comes last.
size_t staging_bytes(const Settings& settings, Staging staging) {
  const int64_t count = settings.node.buffers[staging];
  return count == 0 ? 0
                    : count * buffer_bytes(settings.node.hello.chunk_bytes[staging]) +
                          core::action::kGreetingBytes;
}

void take_host_staging(const Settings& settings, transport::NodeResources& node) {
  const size_t bytes = staging_bytes(settings, Staging::kHost);
  gpu::Buffer& staging = node.staging[Staging::kHost];
  if (settings.sends() &&
      std::ranges::any_of(settings.transports, &transport::TransportKind::maps_staging)) {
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
  net::Address address = settings.advertise.value_or(net::Address{settings.listen.host});
  if (address.port == 0) address.port = port;
  if (settings.sends()) node.hello.address = address.to_string();
  take_host_staging(settings, node);
  try {
    node.staging[Staging::kGpu] =
        gpu::Buffer::on(settings.device, staging_bytes(settings, Staging::kGpu));
  } catch (const gpu::CudaError& error) {
    throw std::runtime_error(
        fmt::format("{}; leave more of the GPU free, or lower staging_bytes", error.what()));
  }
  return node;
}

std::span<std::byte> memory_of(const transport::NodeResources& node, core::BufferId buffer) {
  const gpu::Buffer& staging =
      node.staging[buffer.staging == Staging::kNone ? Staging::kHost : buffer.staging];
  const std::span all(staging.data(), staging.size());
  if (buffer.index == core::action::kGreetingBuffer) return all.last(core::action::kGreetingBytes);
  const int64_t bytes = buffer_bytes(node.hello.chunk_bytes[buffer.staging]);
  return all.subspan(buffer.index * bytes, bytes);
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
