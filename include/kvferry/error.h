#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "kvferry/export.h"

// Misuse that one side can see alone throws std::invalid_argument at the call and changes nothing.
// Whatever goes wrong later ends the transfer with a TransferError.

namespace kvferry {

/// Why a transfer did not end as done. The numbers are part of the wire format.
enum class ErrorCode : uint8_t {
  kCancelled = 1,    ///< This rank or another cancelled the request, or closed.
  kTimeout = 2,      ///< The deadline of this rank or of another passed.
  kMismatch = 3,     ///< The sides disagree about the model, the cache or the token count.
  kMissing = 4,      ///< The receiver wants something that no sender has.
  kDuplicate = 5,    ///< The request id was used before, or another instance holds it.
  kPeerLost = 6,     ///< A peer died, froze or could not be reached.
  kUnreachable = 7,  ///< The coordinator could not be reached before the deadline.
  kRefused = 8,      ///< A peer or the coordinator turned this node or this request away.
  kTransport = 9,    ///< The data path or the GPU reported an error.
  kProtocol = 10,    ///< A peer sent something that the protocol does not allow.
  kCorrupt = 11,     ///< A chunk failed its checksum or could not be decoded.
};

/// The code's name in logs and status output, such as "peer_lost".
KVFERRY_API std::string_view to_string(ErrorCode code);

/// The end of a transfer that failed or was cancelled.
class KVFERRY_API TransferError : public std::runtime_error {
 public:
  TransferError(ErrorCode code, const std::string& message)
      : std::runtime_error(message), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

/// A wait ran out of time. The transfer is still pending, and its slots are still claimed.
class KVFERRY_API TimeoutError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace kvferry
