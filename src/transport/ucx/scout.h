#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "transport/ucx/context.h"
#include "transport/ucx/work_queue.h"

namespace kvferry::transport {

/// On RoCE, making an endpoint waits for the peer's Ethernet address, for a second or more if the
/// peer is cut off. So a thread of this object's makes one first and throws it away. UCX keeps the
/// address for the whole context, and the endpoint that follows does not wait.
class RailScout {
 public:
  struct Finding {
    std::atomic<bool> ready = false;
    std::optional<std::string> failure;
  };

  RailScout(const UcxContext& context, Device device) : context_(context), queue_(device) {}

  /// It is skipped if the result has been dropped by its turn.
  std::shared_ptr<const Finding> look_for(std::vector<uint8_t> address);
  /// UCX holds a spin lock while it waits. Whoever has this makes an endpoint without meeting that.
  std::unique_lock<std::mutex> try_to_pause() { return {looking_, std::try_to_lock}; }

 private:
  void connect_and_leave(const std::vector<uint8_t>& address);

  const UcxContext& context_;
  UcxOwned<ucp_worker_h> worker_;  // the queue's
  std::mutex looking_;
  WorkQueue queue_;
};

}  // namespace kvferry::transport
