#include "transport/mapped/page_readers.h"

#include <algorithm>
#include <cerrno>
#include <climits>
#include <span>
#include <stdexcept>
#include <system_error>

#include "base/thread.h"
#include "net/event_loop.h"

namespace kvferry::transport {
namespace {

/// What is left of `runs` after their first `bytes`. It does not begin with an empty one.
std::span<iovec> after(std::span<iovec> runs, size_t bytes) {
  for (; !runs.empty() && runs.front().iov_len <= bytes; runs = runs.subspan(1)) {
    bytes -= runs.front().iov_len;
  }
  if (runs.empty()) return runs;
  runs.front() = {static_cast<std::byte*>(runs.front().iov_base) + bytes,
                  runs.front().iov_len - bytes};
  return runs;
}

}  // namespace

void read_process(int process, std::vector<iovec> from, std::vector<iovec> to) {
  std::span<iovec> source = after(from, 0);
  std::span<iovec> destination = after(to, 0);
  while (!source.empty() && !destination.empty()) {
    const ssize_t bytes =
        process_vm_readv(process, destination.data(), std::min<size_t>(destination.size(), IOV_MAX),
                         source.data(), std::min<size_t>(source.size(), IOV_MAX), 0);
    if (bytes <= 0)
      throw std::system_error(errno, std::generic_category(), "reading the sender's pages");
    source = after(source, bytes);
    destination = after(destination, bytes);
  }
  if (!source.empty() || !destination.empty()) {
    throw std::runtime_error("the sender named pages of the wrong length");
  }
}

// A thread moves 4 to 12 GB/s, and the sender has nothing to copy meanwhile.
PageReaders::PageReaders() : most_threads_(std::clamp<size_t>(net::count_cores(), 1, 4)) {
  threads_.reserve(most_threads_);
}

PageReaders::~PageReaders() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wanted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

std::future<void> PageReaders::start(std::function<void()> read, std::function<void()> notify) {
  Job job{std::packaged_task<void()>(std::move(read)), std::move(notify)};
  std::future<void> result = job.read.get_future();
  {
    const std::lock_guard lock(mutex_);
    if (waiting_.size() >= idle_threads_ && threads_.size() < most_threads_) {
      threads_.push_back(start_thread("kvferry read", [this] { work(); }));
    }
    waiting_.push_back(std::move(job));
  }
  wanted_.notify_one();
  return result;
}

void PageReaders::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    ++idle_threads_;
    wanted_.wait(lock, [&] { return stopping_ || !waiting_.empty(); });
    --idle_threads_;
    if (waiting_.empty()) return;
    Job job = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    job.read();
    job.notify();
    lock.lock();
  }
}

}  // namespace kvferry::transport
