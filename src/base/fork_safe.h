#pragma once

#include <unistd.h>

#include <memory>
#include <utility>

namespace kvferry {

/// Like std::make_shared, for an object with threads. A forked child has the object without them,
/// and shares its sockets with the parent, so there it is never destroyed.
template <typename Object, typename... Args>
std::shared_ptr<Object> make_fork_safe(Args&&... args) {
  return {new Object(std::forward<Args>(args)...), [process = getpid()](Object* object) {
            if (getpid() == process) delete object;
          }};
}

}  // namespace kvferry
