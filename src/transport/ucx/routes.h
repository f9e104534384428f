#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "transport/ucx/message_channel.h"
#include "transport/ucx/rail_set.h"
#include "transport/ucx/work_queue.h"

namespace kvferry::transport {

/// What one end of a route is made from. The work queue fills it in, and then sets `ready`.
struct PreparedRoute {
  std::atomic<bool> ready = false;
  std::optional<std::string> failure;
  /// The route has never worked on this node, so its failure is no news and unlikely to pass.
  bool lasting = false;
  std::vector<Rail*> rails;
  MessageWorker messages;
  /// Memory of the sender's GPU. That it is mapped proves that cuda_ipc can work.
  gpu::Buffer ipc_proof;
  std::string ipc_shortfall;
};

/// All that a node has of UCX, which is loaded only when something needs it. Its calls belong to
/// the node's thread, and leave what is slow to a work queue.
class UcxRoutes {
 public:
  /// Throws std::runtime_error if the user has named UCX and it cannot work.
  explicit UcxRoutes(const NodeResources& node);

  const NodeResources& node() const { return node_; }
  /// Whether the user has named UCX, rather than left the choice to "auto".
  bool named() const { return node_.hello.transports.size() == 1; }
  /// This node's, to a peer that it meets through `interface`. A receiver compares it with the
  /// sender's.
  signal::UcxOfferT offer(const net::Interface& interface) const;

  /// A job is skipped if its result has been dropped by then.
  std::shared_ptr<PreparedRoute> prepare_rdma();
  /// Those that the ports called for when they were last looked at, if any. Asking has them looked
  /// at again, every few seconds.
  std::vector<Rail*> latest_rails();
  struct MessageRequest {
    net::Interface interface;
    bool same_machine = false;
    /// If set, the sender's, which is tried first.
    std::optional<std::vector<uint8_t>> ipc_handle;
    /// The worker is of no use without cuda_ipc.
    bool needs_ipc = false;
  };
  std::shared_ptr<PreparedRoute> prepare_messages(MessageRequest request);
  /// CUDA may wait for all of the GPU's work before it unmaps, which the node's thread must not.
  void unmap(gpu::Buffer ipc_proof);

 private:
  std::shared_ptr<PreparedRoute> prepare(std::function<void(PreparedRoute&)> fill);
  RailChoice choose_rails();
  const UcxContext& message_context(const net::Interface& interface);
  void export_ipc_sample();

  const NodeResources& node_;
  std::string machine_;
  std::string process_;
  gpu::Buffer ipc_sample_;
  std::vector<uint8_t> ipc_handle_;
  std::shared_ptr<PreparedRoute> look_;
  core::Time next_look_;
  std::mutex latest_mutex_;
  std::vector<Rail*> latest_rails_;
  // After the constructor, these three belong to the work queue.
  RailSet rails_;
  std::string complaint_;
  std::map<std::string, UcxContext> message_contexts_;
  WorkQueue queue_;
};

}  // namespace kvferry::transport
