#include "base/thread.h"

#include <pthread.h>

#include <csignal>
#include <exception>
#include <memory>
#include <system_error>

namespace kvferry {

std::thread start_thread(const char* name, std::function<void()> run) {
  sigset_t blocked{};
  sigfillset(&blocked);
  // These are about the thread that they reach.
  for (const int own : {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS, SIGTRAP}) {
    sigdelset(&blocked, own);
  }
  sigset_t before{};
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  const auto restore = [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restoring(&before, restore);

  try {
    return std::thread([name, run = std::move(run)] {
      pthread_setname_np(pthread_self(), name);
      // A thread's first exception allocates, and glibc aborts if that one is for want of memory.
      [[maybe_unused]] const volatile int touched = std::uncaught_exceptions();
      run();
    });
  } catch (const std::system_error& error) {
    throw std::system_error(
        error.code(),
        "cannot start a thread; raise `ulimit -u` or the container's limit of processes");
  }
}

}  // namespace kvferry
