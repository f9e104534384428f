#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "transport/channel.h"
#include "transport/ucx/library.h"

namespace kvferry::transport {

template <typename Handle>
using UcxOwned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

/// UCX as one node uses it: tuned, confined to one interface, with its staging registered.
/// Whatever the user has set in a UCX_* variable wins.
class UcxContext {
 public:
  /// Throws std::runtime_error.
  UcxContext(const NodeResources& node, const net::Interface& interface);

  const UcxLibrary& library() const { return ucx_; }
  ucp_context_h get() const { return context_.get(); }

  /// Whether this end can have chunks in GPU memory.
  bool has_gpu_staging() const { return registrations_[core::Lane::kDevice] != nullptr; }
  /// The fields that tell UCX what memory a chunk of this lane is in.
  ucp_request_param_t describe(core::Lane lane) const;

  /// What would carry each lane to an endpoint. UCX can move GPU memory over anything, but by a
  /// synchronous copy for every few KiB, so that lane is only served where it is not copied.
  core::Paths paths_to(ucp_ep_h endpoint) const;

 private:
  void register_staging(core::Lane lane, const gpu::Buffer& staging);

  const UcxLibrary& ucx_;
  std::vector<UcxDevice> devices_;
  UcxOwned<ucp_context_h> context_;
  core::ByLane<UcxOwned<ucp_mem_h>> registrations_;
};

}  // namespace kvferry::transport
