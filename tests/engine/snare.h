#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <stdexcept>

namespace kvferry::test {

/// Stops the first thread that touches a page of memory, in the middle of its copy, until
/// `release`.
class Snare {
 public:
  explicit Snare(void* address)
      : page_(static_cast<char*>(address) - reinterpret_cast<uintptr_t>(address) % getpagesize()) {
    sprung_ = false;
    released_ = false;
    struct sigaction action {};
    action.sa_handler = [](int) {
      sprung_ = true;
      while (!released_) usleep(1000);
    };
    if (sigaction(SIGSEGV, &action, &previous_) != 0 || mprotect(page_, 1, PROT_NONE) != 0) {
      throw std::runtime_error("cannot set a snare");
    }
  }
  ~Snare() {
    release();
    sigaction(SIGSEGV, &previous_, nullptr);
  }
  Snare(const Snare&) = delete;
  Snare& operator=(const Snare&) = delete;

  static bool sprung() { return sprung_; }

  void release() {
    mprotect(page_, 1, PROT_READ | PROT_WRITE);
    released_ = true;
  }

 private:
  // NOLINTBEGIN(readability-identifier-naming): they are members all the same.
  static inline std::atomic<bool> sprung_;
  static inline std::atomic<bool> released_;
  // NOLINTEND(readability-identifier-naming)
  char* page_;
  struct sigaction previous_ {};
};

}  // namespace kvferry::test
