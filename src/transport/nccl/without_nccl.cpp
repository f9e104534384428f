// What takes the place of the NCCL sources in a build without its header.

#include <stdexcept>

#include "transport/channel.h"

namespace kvferry::transport {

TransportKind nccl_transport() {
  return {.name = "nccl",
          .automatic = false,
          .chunk_sizes = [](Device, bool) { return core::ByStaging<ChunkSizes>{{kHostChunks}}; },
          .start = [](const NodeResources&) -> std::unique_ptr<Transport> {
            throw std::runtime_error(
                "this build of kvferry has no NCCL support; build it again with nvcc and nccl.h "
                "installed");
          }};
}

}  // namespace kvferry::transport
