#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "transport/channel.h"

namespace kvferry::transport {

/// Each is a name of Options::transport and the start of its paths. On the wire, a channel's number
/// is its position here.
inline constexpr std::array<std::string_view, 3> kTransportNames{"ucx", "mapped", "nccl"};

// These throw std::runtime_error with the reason why the transport cannot work on this node. The
// node's GPU is current, and `node` outlives the result.
std::unique_ptr<Transport> make_ucx_transport(const NodeResources& node);
std::unique_ptr<Transport> make_mapped_transport(const NodeResources& node);
std::unique_ptr<Transport> make_nccl_transport(const NodeResources& node);

/// Whether a path leads through the memory of one machine, and not over a link.
inline bool stays_in_machine(std::string_view path) {
  return path.starts_with("mapped") || path == "ucx/cuda_ipc" || path == "ucx/posix" ||
         path == "ucx/sysv";
}

/// A node's transports by number. Each is either there or has a reason not to be.
struct Transports {
  std::array<std::unique_ptr<Transport>, kTransportNames.size()> usable;
  std::array<std::string, kTransportNames.size()> reasons;

  /// Starts those that the node may be asked for. Throws if the one that it was told to use fails.
  static Transports start(const NodeResources& node);
};

/// Changes a node's transports before it uses them, which is how tests inject faults.
using Tap = std::function<void(Transports&)>;

/// The transports that two nodes try, in order. Throws TransferError if they asked for two.
std::vector<uint8_t> agree_on_transports(const core::Hello& sender, const core::Hello& receiver);

}  // namespace kvferry::transport
