#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "transport/channel.h"
#include "transport/ucx/rail.h"

// Chunks as RDMA reads of the sender's staging. Only the receiver's own requests write to its
// memory, and it can end them or repeat them on another rail without a word from the sender.

namespace kvferry::transport {

/// The rails that the node would choose now, if any.
using LatestRails = std::function<std::vector<Rail*>()>;

/// It begins with `rails`, which is not empty, and follows `latest` while chunks flow.
std::unique_ptr<Channel> open_rdma_channel(const NodeResources& node, std::vector<Rail*> rails,
                                           LatestRails latest, const ChannelSetup& setup,
                                           Outbox& outbox);

}  // namespace kvferry::transport
