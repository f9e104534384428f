#pragma once

#include <unistd.h>

#include <functional>
#include <memory>
#include <mutex>
#include <utility>

// A forked child has its parent's objects and descriptors, but none of its threads.

namespace kvferry {

/// Guards the process's global tables. A fork waits for it, so a child finds them whole.
std::mutex& fork_mutex();

/// Returns what `open` does: a descriptor, or -1. A forked child closes its copy at once, which
/// would otherwise keep a port taken and hide this process's death from its peers.
int open_unshared(const std::function<int()>& open);
/// `close` closes a descriptor that came from `open_unshared`.
void close_unshared(int descriptor, const std::function<void()>& close);

/// `reset` runs in every forked child, before all else. The caller holds `fork_mutex`.
void on_fork(void (*reset)());

/// Like std::make_shared, for an object with threads. A forked child never destroys it.
template <typename Object, typename... Args>
std::shared_ptr<Object> make_fork_safe(Args&&... args) {
  return {new Object(std::forward<Args>(args)...), [process = getpid()](Object* object) {
            if (getpid() == process) delete object;
          }};
}

}  // namespace kvferry
