#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "transport/channel.h"
#include "transport/ucx/library.h"
#include "transport/ucx/settings.h"

namespace kvferry::transport {

template <typename Handle>
using UcxOwned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

/// UCX with one set of devices, and a node's staging registered with them. Safe to use from any
/// thread. Its calls throw std::runtime_error.
class UcxContext {
 public:
  /// `feature` is UCP_FEATURE_AM or UCP_FEATURE_RMA.
  UcxContext(const NodeResources& node, uint64_t feature, const UcxSettings& settings);

  const UcxLibrary& library() const { return ucx_; }

  /// Whether this end can have chunks in GPU memory.
  bool has_gpu_staging() const { return registrations_[core::Staging::kGpu] != nullptr; }
  /// Why not, on a node that has such staging.
  const std::string& gpu_shortfall() const { return gpu_shortfall_; }
  /// The fields that tell UCX what memory a chunk with this staging is in.
  ucp_request_param_t describe(core::Staging staging) const;
  /// What a peer needs to read that staging. Empty if it is not registered.
  std::vector<uint8_t> key_of(core::Staging staging) const;

  /// For one thread at a time, which need not be the one that made it.
  UcxOwned<ucp_worker_h> make_worker() const;
  std::vector<uint8_t> address_of(ucp_worker_h worker) const;
  /// The endpoint is the worker's to destroy, unless it is aborted.
  ucp_ep_h connect(ucp_worker_h worker, const std::vector<uint8_t>& address,
                   ucp_err_handler_t on_error) const;
  /// Closes an endpoint without the peer's help, and returns that request.
  ucs_status_ptr_t abort(ucp_ep_h endpoint) const;
  /// The transports of an endpoint's lanes, such as "tcp". UCX does not say what each is used for.
  std::vector<std::string> transports_of(ucp_ep_h endpoint) const;

 private:
  void register_staging(core::Staging staging, const gpu::Buffer& memory);

  const UcxLibrary& ucx_;
  UcxOwned<ucp_context_h> context_;
  core::ByStaging<UcxOwned<ucp_mem_h>> registrations_;
  std::string gpu_shortfall_;
};

}  // namespace kvferry::transport
