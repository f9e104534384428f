#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

// What a caller or a peer may ask for. docs/protocol.md lists these for users.

namespace kvferry {

/// Request ids, model tags, and the names of instances, groups, parts, dtypes and formats.
inline constexpr size_t kMaxNameBytes = 1024;
inline constexpr size_t kMaxPathBytes = 128;
inline constexpr size_t kMaxPayloadBytes = size_t{1} << 20;
inline constexpr size_t kMaxMessageBytes = size_t{4} << 20;
inline constexpr size_t kMaxStatusBytes = size_t{64} << 20;
inline constexpr size_t kMaxFailureBytes = size_t{16} << 10;

inline constexpr int32_t kMaxTokens = 1 << 24;
inline constexpr int64_t kMaxSlots = INT32_MAX;
inline constexpr int32_t kMaxLayers = 4096;
inline constexpr int32_t kMaxHeads = 4096;
inline constexpr int32_t kMaxTpSize = 1024;
inline constexpr size_t kMaxGroups = 64;
/// Parts of one rank, over all its groups.
inline constexpr size_t kMaxParts = 256;
inline constexpr size_t kMaxPlanes = size_t{1} << 16;
inline constexpr int64_t kMaxHeadBytes = int64_t{64} << 20;

/// One chunk is one kernel launch, whose tables are allocated up front.
inline constexpr int32_t kMaxChunkPieces = 1024;
inline constexpr int32_t kMaxChunkTokens = 16384;
inline constexpr int64_t kMinChunkBytes = 4096;
inline constexpr int64_t kMaxChunkBytes = int64_t{1} << 30;

/// What the coordinator is told of one transfer is cut to this.
inline constexpr int64_t kMaxReportedBytes = int64_t{1} << 42;

/// Pending transfers of one node.
inline constexpr size_t kMaxPendingTransfers = size_t{1} << 16;
/// A fetch gives up when so many have failed it.
inline constexpr size_t kMaxFailedHolders = 64;
/// In one token file.
inline constexpr size_t kMaxFileTokens = 8;
inline constexpr size_t kMaxConnections = size_t{1} << 14;

inline constexpr std::chrono::milliseconds kMinLease{10};
/// Timeouts, leases and extensions. Longer ones are cut to this, which keeps clock sums in range.
inline constexpr std::chrono::hours kMaxDuration{24 * 365};

}  // namespace kvferry
