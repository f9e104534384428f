#pragma once

#include <memory>

#include "transport/channel.h"
#include "transport/signals.h"

// A sender's GPU caches, made readable to a receiver on the same machine. These throw
// std::runtime_error with the reason why that cannot be.

namespace kvferry::transport {

/// Fills in the handles, the planes and the GPU.
void export_pools(const NodeResources& sender, signal::MapOfferT& offer);

/// Checks that every row of every plane lies inside what has really been mapped.
std::shared_ptr<const MappedPools> import_pools(const core::Shard& sender,
                                                const signal::MapOfferT& offer);

/// CUDA cannot import a handle into the process that made it. While the result lasts, receivers of
/// this process find the sender's caches by its identity instead.
std::shared_ptr<void> share_pools_in_process(const NodeResources& sender);

/// Null unless that sender is in this process.
std::shared_ptr<const MappedPools> find_pools_in_process(core::NodeId sender);

}  // namespace kvferry::transport
