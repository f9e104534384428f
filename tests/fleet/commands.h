#pragma once

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "kvferry/transfer.h"
#include "support/model.h"

// What a test and its fleet_member processes tell each other. Both come from one build, so each
// struct travels as it lies in memory, as one packet.

namespace kvferry::test {

class Text {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor)
  Text(const std::string& text = {}) { text.copy(letters_.data(), letters_.size() - 1); }
  std::string str() const { return letters_.data(); }

 private:
  std::array<char, 400> letters_{};
};

enum class Duty : uint8_t { kPrefill, kDecode, kCoordinator };

inline constexpr int kLayers = 4;
inline constexpr int kHeads = 2;
/// A member obeys this many commands at a time.
inline constexpr int kMemberThreads = 20;

struct Setup {
  Duty duty{};
  Text instance = {};
  Text listen = {};
  Text coordinators = {};
  Text token = {};
  Text transport = {};
  Seconds lease{5};
  int64_t staging_bytes = 0;
  int64_t head_bytes = 64;
  Rank rank = {};
  Memory memory = {};
  /// It holds the model in FP8, and converts what it receives.
  bool converts = false;
  /// It asks for checksums and compression.
  bool coded = false;
};

/// When a member cancels its own part of a transfer.
enum class Cancel : uint8_t {
  kNever,
  kInstead,     ///< by the request's id, in place of a claim
  kAfterDelay,  ///< `cancel_delay` after its claim
  kAtLayer,     ///< once `cancel_layer` has been pushed, or has arrived
};

struct Command {
  enum class Kind : uint8_t {
    kTransfer,  ///< answered with kEnded
    kCancel,
    kDismiss,  ///< after `delay`, cancels a standing offer or a fetch, even one yet to start
    kResume,   ///< pushes the layers that were held back
    kAudit,    ///< answered with kAudited; no transfer may be pending
    kClose,    ///< drains for `timeout`, and exits
  };

  Kind kind = Kind::kTransfer;
  uint64_t request = 0;
  int tokens = 40;
  int skip_tokens = 0;
  Seconds timeout{60};
  /// Before the claim.
  Seconds delay{};
  /// If set, a sender pushes layer by layer, with this pause after each.
  std::optional<Seconds> layer_time = {};
  /// A sender pushes the first layer alone. A receiver reports kMidway when that has arrived.
  bool hold = false;
  Cancel cancel = Cancel::kNever;
  Seconds cancel_delay{};
  int cancel_layer = 0;
  /// A prefill node publishes, and then reports kMidway. A decode node fetches.
  bool standing = false;
  /// Slots are given as Pages.
  bool paged = false;
  /// The sender that a receiver names.
  Text sender = {};
  /// The stream ends this far before the reserved slots do; or the fetch, before the offer does.
  int spare_tokens = 0;
  /// The cp_ranks take turns, with so many tokens each. With `paged`, those are whole pages.
  int split_tokens = 1;
};

struct Event {
  enum class Kind : uint8_t {
    kReady,
    kMidway,
    kEnded,
    kAudited,
    kBroken,  ///< a check failed, or a call threw
  };

  Kind kind{};
  uint64_t request = 0;
  State state = State::kPending;
  std::optional<ErrorCode> code = {};
  /// The path of a transfer that is done; else what went wrong.
  Text text = {};
  /// Of an audit: what all processes together hold of the member's GPU.
  int64_t gpu_bytes = 0;
};

inline std::string request_name(uint64_t request) { return "request-" + std::to_string(request); }

/// False if the other end has gone.
template <typename Packet>
bool send_packet(int socket, const Packet& packet) {
  static_assert(std::is_trivially_copyable_v<Packet>);
  return send(socket, &packet, sizeof packet, MSG_NOSIGNAL) > 0;
}

/// Nothing if the other end has gone.
template <typename Packet>
std::optional<Packet> receive_packet(int socket) {
  Packet packet;
  ssize_t bytes = 0;
  do {
    bytes = recv(socket, &packet, sizeof packet, 0);
  } while (bytes < 0 && errno == EINTR);
  return bytes == sizeof packet ? std::optional(packet) : std::nullopt;
}

}  // namespace kvferry::test
