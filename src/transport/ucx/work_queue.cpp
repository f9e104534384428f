#include "transport/ucx/work_queue.h"

#include <optional>

#include "base/log.h"
#include "base/thread.h"
#include "gpu/device.h"

namespace kvferry::transport {

WorkQueue::~WorkQueue() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void WorkQueue::add(std::function<void()> job) {
  if (!thread_.joinable()) {
    thread_ = start_thread("kvferry ucx", [this] {
      std::optional<gpu::DeviceScope> scope;
      try {
        scope.emplace(device_);
      } catch (const gpu::CudaError& error) {
        log::warn("{}", error.what());  // the jobs that need the GPU fail by themselves
      }
      while (const std::function<void()> due = next()) due();
    });
  }
  const std::lock_guard lock(mutex_);
  jobs_.push_back(std::move(job));
  changed_.notify_one();
}

std::function<void()> WorkQueue::next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
  if (stopping_) return nullptr;
  std::function<void()> job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
}

}  // namespace kvferry::transport
