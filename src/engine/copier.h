#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/copy_job.h"
#include "net/event_loop.h"

// Where copy jobs run. Both classes belong to the node's thread, give back every job that they are
// given, and never throw for one: its result says what went wrong.

namespace kvferry::engine {

class HostCopier {
 public:
  explicit HostCopier(net::EventLoop& loop) : loop_(loop) {}
  /// Waits for the job that is running.
  ~HostCopier();
  HostCopier(const HostCopier&) = delete;
  HostCopier& operator=(const HostCopier&) = delete;

  /// On a second thread, so that it overlaps with a wire that keeps the node's thread busy.
  void start_beside(CopyJob job);
  /// On the node's thread, one for each poll. This saves two wake-ups a chunk.
  void start_here(CopyJob job) { here_.push_back(std::move(job)); }

  /// Gives back the claim's jobs that have not begun.
  void withdraw(core::ClaimId claim, std::vector<CopyJob>& withdrawn);
  transport::Activity poll(std::vector<CopyJob>& finished);

 private:
  void work();

  net::EventLoop& loop_;
  std::deque<CopyJob> here_;

  std::mutex mutex_;  // for all below
  std::condition_variable wanted_;
  std::deque<CopyJob> waiting_;
  std::vector<CopyJob> finished_;
  bool stopping_ = false;
  std::thread thread_;  // started with the first job
};

class GpuCopier {
 public:
  /// The GPU is current. Throws CudaError.
  explicit GpuCopier(int64_t max_staged_bytes);
  /// Waits for the kernels that have been launched.
  ~GpuCopier();
  GpuCopier(const GpuCopier&) = delete;
  GpuCopier& operator=(const GpuCopier&) = delete;

  void start(CopyJob job);
  /// Gives back the claim's jobs that have not been launched.
  void withdraw(core::ClaimId claim, std::vector<CopyJob>& withdrawn);
  transport::Activity poll(std::vector<CopyJob>& finished);

 private:
  struct Running {
    CopyJob job;
    GpuLauncher* launcher;
  };

  struct Queue {
    gpu::OwnedStream stream{gpu::OwnedStream::Priority::kUrgent};
    std::deque<Running> running;
    gpu::Buffer scratch;
  };

  void launch_waiting();
  static void drain(const Queue& queue);

  std::list<GpuLauncher> launchers_;
  std::vector<GpuLauncher*> free_launchers_;
  std::array<Queue, 2> queues_;
  size_t launches_ = 0;
  std::deque<CopyJob> waiting_;
};

}  // namespace kvferry::engine
