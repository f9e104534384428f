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
  bool has_gpu_staging() const { return registrations_[core::Staging::kGpu] != nullptr; }
  /// The fields that tell UCX what memory a chunk with this staging is in.
  ucp_request_param_t describe(core::Staging staging) const;

  struct Routes {
    core::Path host;
    std::optional<core::Path> gpu;
  };

  /// What would carry chunks to an endpoint. UCX can move GPU memory over anything, but by a
  /// synchronous copy for every few KiB, so that has a path only where it is not copied.
  Routes routes_to(ucp_ep_h endpoint) const;

 private:
  void register_staging(core::Staging staging, const gpu::Buffer& memory);

  const UcxLibrary& ucx_;
  std::vector<UcxDevice> devices_;
  UcxOwned<ucp_context_h> context_;
  core::ByStaging<UcxOwned<ucp_mem_h>> registrations_;
};

}  // namespace kvferry::transport
