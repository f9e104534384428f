#pragma once

#include "engine/settings.h"
#include "transport/channel.h"

namespace kvferry::engine {

/// Takes all of a node's staging memory. The node's GPU is current, and `port` is where it listens
/// if it is a sender. Throws std::runtime_error if there is not enough.
transport::NodeResources take_resources(const Settings& settings, uint16_t port);

/// Of a buffer that has any, or a greeting's.
std::span<std::byte> memory_of(const transport::NodeResources& node, core::BufferId buffer);

/// Set once a framework has moved the memory of one of the caches.
std::optional<core::Failure> find_moved(const CacheGroups& caches);

}  // namespace kvferry::engine
