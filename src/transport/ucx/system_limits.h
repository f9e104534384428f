#pragma once

#include <cstdint>
#include <optional>

// Limits of the system's that UCX meets badly, by a crash, an endless loop or a vague error.

namespace kvferry::transport {

/// Throws std::runtime_error unless the process may open enough files for a worker and its sockets.
void require_descriptors();

/// Throws std::runtime_error if UCX_TCP_PORT_RANGE has no port left. UCX would draw ports for ever.
void require_tcp_port();

/// Empty if there is none.
std::optional<uint64_t> locked_memory_limit_bytes();

}  // namespace kvferry::transport
