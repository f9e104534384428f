#pragma once

#include <memory>

#include "transport/channel.h"
#include "transport/ucx/context.h"

// Chunks as UCX active messages, over shared memory, cuda_ipc or TCP. Each is a rendezvous, so the
// receiver decides whether it moves and where to.

namespace kvferry::transport {

/// What takes too long to make on the node's thread.
struct MessageWorker {
  const UcxContext* context = nullptr;
  UcxOwned<ucp_worker_h> worker;
  bool same_machine = false;
};

std::unique_ptr<Channel> open_message_channel(MessageWorker worker, const ChannelSetup& setup,
                                              Outbox& outbox);

}  // namespace kvferry::transport
