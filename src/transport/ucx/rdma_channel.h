#pragma once

#include <memory>
#include <vector>

#include "transport/channel.h"
#include "transport/ucx/rail.h"

// Chunks as RDMA reads of the sender's staging. Only the receiver's own requests write to its
// memory, and it can end them or repeat them on another rail without a word from the sender.

namespace kvferry::transport {

/// `rails` is not empty.
std::unique_ptr<Channel> open_rdma_channel(const NodeResources& node, std::vector<Rail*> rails,
                                           const ChannelSetup& setup, Outbox& outbox);

}  // namespace kvferry::transport
