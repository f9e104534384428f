#pragma once

#include <fmt/core.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <string>
#include <type_traits>

#include "kvferry/error.h"

namespace kvferry::core {

/// Drawn at random at every start, so a restarted process is a stranger even on its old address.
enum class NodeId : uint64_t {};
/// Numbers one node's claims.
enum class ClaimId : uint64_t {};
/// Numbers the chunks that one receiver has granted.
enum class ChunkId : uint64_t {};
/// Numbers the channels that one receiver has opened.
enum class ChannelId : uint64_t {};
/// Numbers the links of one node or coordinator.
enum class LinkId : uint64_t {};

template <typename Enum>
constexpr auto number(Enum value) {
  return static_cast<std::underlying_type_t<Enum>>(value);
}

/// Sixteen hexadecimal digits.
inline std::string to_hex(NodeId id) { return fmt::format("{:016x}", number(id)); }

/// A claim has one of the first two. The numbers are part of the wire format.
enum class Role : uint8_t { kSender, kReceiver, kBoth };

constexpr const char* to_string(Role role) {
  return std::array{"sender", "receiver", "both"}[number(role)];
}

constexpr bool plays(Role node, Role half) { return node == half || node == Role::kBoth; }

constexpr Role opposite(Role role) {
  return role == Role::kSender ? Role::kReceiver : Role::kSender;
}

/// A claim, named so that no other can be mistaken for it.
struct ClaimRef {
  NodeId node{};
  ClaimId claim{};

  friend auto operator<=>(const ClaimRef&, const ClaimRef&) = default;
};

/// A reading of the node's own monotonic clock. Only durations travel between nodes.
using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::nanoseconds;

struct Failure {
  ErrorCode code = ErrorCode::kCancelled;
  std::string message;
};

/// Lambdas as one visitor of a std::variant.
template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace kvferry::core
