#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/protocol/actions.h"
#include "kernels/codec/pack.h"
#include "kernels/copy/copy.h"
#include "transport/channel.h"

namespace kvferry::engine {

/// One chunk's gather, its scatter, or in the direct lane its whole way from pool to pool.
struct CopyJob {
  core::action::Copy copy;
  core::Role role{};
  /// This node's group, which outlives the job.
  const CacheLayout* own = nullptr;
  /// The sender's, in the direct lane.
  const CacheLayout* theirs = nullptr;
  /// Room to gather into, or what has arrived.
  transport::Chunk chunk;
  /// Keeps `theirs` or the chunk's bytes mapped.
  std::shared_ptr<const void> mapping;
  const core::GroupShape* shape = nullptr;

  bool checksum = false;
  bool compress = false;
  uint64_t nonce = 0;
  int max_sms = 0;
  /// Another process reads the chunk where it is gathered.
  bool shared = false;

  // What came of it.
  int64_t wire_bytes = 0;
  kernels::Verdict verdict = kernels::Verdict::kIntact;
  std::optional<std::string> error;
  /// How long the host worked on it. 0 on a GPU.
  Seconds host_time{};

  int64_t payload_bytes() const;
  /// What the chunk takes unpacked.
  int64_t staged_bytes() const;
  /// Whether the sender's slots, which are only its word, lie inside its pool.
  bool has_valid_peer_slots() const;

  /// On the calling thread.
  void run_on_host();
};

/// What one job needs while it runs on the current GPU. Used for one after another.
class GpuSeat {
 public:
  /// `max_packed_bytes` is the largest chunk that will be packed.
  explicit GpuSeat(int64_t max_packed_bytes);

  // These throw CudaError.
  void launch(const CopyJob& job, Stream stream);
  /// Notes the result in the job if it has finished.
  bool collect(CopyJob& job) const;

 private:
  kernels::CopyLauncher copier_;
  kernels::PackLauncher packer_;
  gpu::Event end_;
};

}  // namespace kvferry::engine
