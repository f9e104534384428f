#include "engine/copier.h"

#include <system_error>
#include <utility>

#include "base/log.h"
#include "base/thread.h"
#include "core/protocol/staging.h"

namespace kvferry::engine {
namespace {

using transport::Activity;

void run_on_host(CopyJob& job) {
  try {
    job.run_on_host();
  } catch (const std::exception& error) {
    job.fail(error);
  }
}

void move_out(std::deque<CopyJob>& jobs, core::ClaimId claim, std::vector<CopyJob>& out) {
  for (auto job = jobs.begin(); job != jobs.end();) {
    if (job->copy.claim != claim) {
      ++job;
      continue;
    }
    out.push_back(std::move(*job));
    job = jobs.erase(job);
  }
}

}  // namespace

HostCopier::~HostCopier() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wanted_.notify_one();
  thread_.join();
}

void HostCopier::start_beside(CopyJob job) {
  try {
    if (!thread_.joinable()) thread_ = start_thread("kvferry copy", [this] { work(); });
  } catch (const std::system_error&) {
    return start_here(std::move(job));
  }
  {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(job));
  }
  wanted_.notify_one();
}

void HostCopier::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    wanted_.wait(lock, [&] { return stopping_ || !waiting_.empty(); });
    if (stopping_) return;
    CopyJob job = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    run_on_host(job);
    lock.lock();
    finished_.push_back(std::move(job));
    loop_.wake();
  }
}

void HostCopier::withdraw(core::ClaimId claim, std::vector<CopyJob>& withdrawn) {
  move_out(here_, claim, withdrawn);
  const std::lock_guard lock(mutex_);
  move_out(waiting_, claim, withdrawn);
}

Activity HostCopier::poll(std::vector<CopyJob>& finished) {
  if (!here_.empty()) {
    run_on_host(finished.emplace_back(std::move(here_.front())));
    here_.pop_front();
  }
  const std::lock_guard lock(mutex_);
  for (CopyJob& job : std::exchange(finished_, {})) finished.push_back(std::move(job));
  return here_.empty() ? Activity::kIdle : Activity::kBusy;
}

GpuCopier::GpuCopier(int64_t max_staged_bytes) {
  for (int launcher = 0; launcher < core::StagingBuffers::kMaxPerChannel; ++launcher) {
    free_launchers_.push_back(&launchers_.emplace_back(max_staged_bytes));
  }
}

GpuCopier::~GpuCopier() {
  for (const Queue& queue : queues_) drain(queue);
}

void GpuCopier::drain(const Queue& queue) {
  try {
    gpu::synchronize(queue.stream.get());
  } catch (const gpu::CudaError& error) {
    log::debug("{}", error.what());  // the GPU has failed, and runs nothing any more
  }
}

void GpuCopier::start(CopyJob job) { waiting_.push_back(std::move(job)); }

void GpuCopier::withdraw(core::ClaimId claim, std::vector<CopyJob>& withdrawn) {
  move_out(waiting_, claim, withdrawn);
}

void GpuCopier::launch_waiting() {
  // Kernels on a budget run one after another, or together they would pass it. Others take turns
  // between two streams, so that one's slots go up while the other's kernel runs.
  Queue& queue = queues_[waiting_.front().max_sms > 0 ? 0 : launches_++ % queues_.size()];
  Running& running =
      queue.running.emplace_back(Running{std::move(waiting_.front()), free_launchers_.back()});
  waiting_.pop_front();
  free_launchers_.pop_back();
  try {
    running.launcher->launch(running.job, queue.stream.get(), queue.scratch);
  } catch (const std::exception& error) {
    running.job.fail(error);
    drain(queue);  // part of it may have been launched
  }
}

Activity GpuCopier::poll(std::vector<CopyJob>& finished) {
  const size_t before = finished.size();
  for (Queue& queue : queues_) {
    for (; !queue.running.empty(); queue.running.pop_front()) {
      auto& [job, launcher] = queue.running.front();
      try {
        if (!job.result.failure && !launcher->collect(job)) break;
      } catch (const gpu::CudaError& error) {
        job.fail(error);
      }
      free_launchers_.push_back(launcher);
      finished.push_back(std::move(job));
    }
  }
  // One a turn, so that the messages that keep the other side busy do not wait for eight launches.
  const bool launches = !waiting_.empty() && !free_launchers_.empty();
  if (launches) launch_waiting();
  if (launches || finished.size() > before) return Activity::kBusy;
  return free_launchers_.size() < launchers_.size() ? Activity::kWaiting : Activity::kIdle;
}

}  // namespace kvferry::engine
