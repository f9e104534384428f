#pragma once

#include <sys/uio.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

namespace kvferry::transport {

/// Copies runs of another process's memory to runs of this one's, which are as long in all. Throws
/// std::runtime_error, as where Yama or a seccomp filter forbids it.
void read_process(int process, std::vector<iovec> from, std::vector<iovec> to);

/// The threads on which a node reads its senders' pages. They start as they are needed. The calls
/// belong to the node's thread.
class PageReaders {
 public:
  PageReaders();
  /// Runs what is waiting first.
  ~PageReaders();
  PageReaders(const PageReaders&) = delete;
  PageReaders& operator=(const PageReaders&) = delete;

  /// `notify` is called on the same thread as `read`, once the result is ready.
  std::future<void> start(std::function<void()> read, std::function<void()> notify);

 private:
  struct Job {
    std::packaged_task<void()> read;
    std::function<void()> notify;
  };

  void work();

  size_t most_threads_;
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable wanted_;
  std::deque<Job> waiting_;
  size_t idle_threads_ = 0;
  bool stopping_ = false;
};

}  // namespace kvferry::transport
