#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "core/types.h"
#include "gpu/device.h"
#include "transport/channel.h"

namespace kvferry::engine {

/// The work that a caller had queued on its stream when it called. Null if there was none.
using Fence = std::shared_ptr<const gpu::Event>;

/// On the caller's thread. Throws std::invalid_argument if the stream is being captured.
Fence fence_after(Device device, Stream stream);

/// Holds the steps of each transfer back, in their order, until their fences have been reached.
///
/// It watches them from the host: a kernel that waited in a stream would keep a staging slot, and
/// with it other transfers and a cancel, waiting too. It belongs to the node's thread.
class Fences {
 public:
  using Step = std::function<void()>;
  using OnError = std::function<void(core::ClaimId, const std::string&)>;

  explicit Fences(OnError on_error) : on_error_(std::move(on_error)) {}

  void run_after(core::ClaimId claim, Fence fence, Step step);
  void forget(core::ClaimId claim) { waiting_.erase(claim); }
  transport::Activity poll();

 private:
  OnError on_error_;
  std::map<core::ClaimId, std::deque<std::pair<Fence, Step>>> waiting_;
};

}  // namespace kvferry::engine
