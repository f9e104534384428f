#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "bench/channel.h"

namespace kvferry::bench {

/// This program, started again as `kvferry worker`: a forked copy could not use CUDA. It is killed
/// when this object goes, or when the thread that made it ends.
class WorkerProcess {
 public:
  /// UCX reads its environment once, so a worker is confined to TCP for life or not at all.
  explicit WorkerProcess(bool tcp_only);
  ~WorkerProcess();
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;

  pid_t pid() const { return pid_; }
  Channel& channel() { return *channel_; }

  /// Ends the process if it still runs, and says how it ended: "exited with status 1".
  std::string end();

 private:
  std::unique_ptr<Channel> channel_;
  pid_t pid_ = 0;
  bool ended_ = false;
};

}  // namespace kvferry::bench
