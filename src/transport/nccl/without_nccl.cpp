// What takes the place of the NCCL sources in a build without its header.

#include <stdexcept>

#include "transport/transports.h"

namespace kvferry::transport {

std::unique_ptr<Transport> make_nccl_transport(const NodeResources& /*node*/) {
  throw std::runtime_error(
      "this build of kvferry has no NCCL support; build it again with nvcc and nccl.h installed");
}

}  // namespace kvferry::transport
