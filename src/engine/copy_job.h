#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>

#include "core/protocol/actions.h"
#include "kernels/codec/pack.h"
#include "kernels/copy/copy.h"
#include "transport/channel.h"

namespace kvferry::engine {

/// One chunk's gather, its scatter, or without staging its whole way from pool to pool.
struct CopyJob {
  core::action::Copy copy;
  /// This node's group, which outlives the job.
  const core::GroupShape* shape = nullptr;
  const CacheLayout* own = nullptr;
  /// The sender's, if there is no staging.
  std::shared_ptr<const CacheLayout> theirs = {};
  /// Room to gather into, or what has arrived.
  std::span<std::byte> staged = {};
  int max_sms = 0;
  core::Copied result = {};

  bool gathers() const { return copy.key.channel.role == core::Role::kSender; }
  bool packed() const { return gathers() ? copy.checksum || copy.compress : copy.arrived.packed; }
  void fail(const std::exception& error) { result.failure = {ErrorCode::kTransport, error.what()}; }
  bool converts(const core::Piece& piece) const {
    return theirs ? piece.conversion.has_value() : piece.is_converted_by(copy.key.channel.role);
  }
  bool converts() const {
    return std::ranges::any_of(copy.pieces,
                               [this](const core::Piece& piece) { return converts(piece); });
  }
  /// Whether the sender's slots, which are only its word, lie inside its pool.
  bool has_valid_peer_slots() const;

  /// On the calling thread.
  void run_on_host();
};

/// Where the bytes of a chunk lie in a pool with dense rows, in the order of the wire. Its padding
/// lies in `buffer`.
std::vector<std::span<std::byte>> runs_of(const core::action::Copy& copy,
                                          const core::GroupShape& shape, const CacheLayout& pool,
                                          std::span<std::byte> buffer);

/// What one job needs while it runs on the current GPU. Used for one after another.
class GpuLauncher {
 public:
  /// `max_packed_bytes` is the largest chunk that will be packed.
  explicit GpuLauncher(int64_t max_packed_bytes);

  // These throw CudaError.
  /// A job that both converts and packs passes through `scratch`, which is enlarged for it.
  void launch(const CopyJob& job, Stream stream, gpu::Buffer& scratch);
  /// Notes the result in the job if it has finished.
  bool collect(CopyJob& job) const;

 private:
  kernels::CopyLauncher copier_;
  kernels::PackLauncher packer_;
  gpu::Event end_;
};

}  // namespace kvferry::engine
