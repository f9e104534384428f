#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "kvferry/device.h"

namespace kvferry::transport {

/// Runs jobs in order, on a thread that starts with the first of them and has `device` current.
class WorkQueue {
 public:
  explicit WorkQueue(Device device) : device_(device) {}
  /// Waits for the job that is running, and drops the others.
  ~WorkQueue();
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;

  /// `job` throws nothing. Throws std::system_error if the thread cannot start.
  void add(std::function<void()> job);

 private:
  /// Null when it is time to stop.
  std::function<void()> next();

  Device device_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace kvferry::transport
