#include "base/fork.h"

#include <pthread.h>

#include <new>
#include <vector>

namespace kvferry {
namespace {

struct Shared {
  std::mutex mutex;
  std::vector<bool> unshared;  // by descriptor
  std::vector<void (*)()> resets;
};

Shared& shared();

void close_in_child() {
  std::vector<bool>& unshared = shared().unshared;
  for (int descriptor = 0; descriptor < std::ssize(unshared); ++descriptor) {
    if (unshared[descriptor]) close(descriptor);
  }
  unshared.clear();
  for (const auto reset : shared().resets) reset();
  shared().mutex.unlock();
}

Shared& shared() {
  // Never destroyed: nodes may outlast static destructors.
  static Shared* const kShared = [] {
    if (pthread_atfork([] { shared().mutex.lock(); }, [] { shared().mutex.unlock(); },
                       close_in_child) != 0) {
      throw std::bad_alloc();
    }
    return new Shared;
  }();
  return *kShared;
}

}  // namespace

std::mutex& fork_mutex() { return shared().mutex; }

void on_fork(void (*reset)()) { shared().resets.push_back(reset); }

int open_unshared(const std::function<int()>& open) {
  const std::lock_guard lock(fork_mutex());
  const int descriptor = open();
  if (descriptor < 0) return descriptor;
  std::vector<bool>& unshared = shared().unshared;
  if (descriptor >= std::ssize(unshared)) unshared.resize(descriptor + 1);
  unshared[descriptor] = true;
  return descriptor;
}

void close_unshared(int descriptor, const std::function<void()>& close) {
  const std::lock_guard lock(fork_mutex());
  shared().unshared.at(descriptor) = false;
  close();
}

}  // namespace kvferry
