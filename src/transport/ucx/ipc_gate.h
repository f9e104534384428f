#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace kvferry::transport {

/// When a cuda_ipc endpoint goes, UCX 1.22 unmaps all of that peer process's GPU memory from this
/// process, even what another worker is copying from. So the channels to one process share a gate:
/// any number may be fetching, or one closing. Nothing here waits. Safe to use from any thread.
class IpcGate {
 public:
  /// Null if it was refused. The gate is left when it goes.
  using Pass = std::shared_ptr<void>;

  static std::shared_ptr<IpcGate> to_process(int32_t process) {
    static std::mutex mutex;
    static auto* const gates = new std::map<int32_t, std::weak_ptr<IpcGate>>;
    const std::lock_guard lock(mutex);
    std::erase_if(*gates, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<IpcGate> gate = (*gates)[process].lock();
    if (!gate) (*gates)[process] = gate = std::make_shared<IpcGate>();
    return gate;
  }

  Pass try_to_fetch() {
    const std::lock_guard lock(mutex_);
    return closing_.expired() ? share(fetching_) : nullptr;
  }

  Pass try_to_close() {
    const std::lock_guard lock(mutex_);
    return fetching_.expired() && closing_.expired() ? share(closing_) : nullptr;
  }

 private:
  static Pass share(std::weak_ptr<void>& holders) {
    Pass pass = holders.lock();
    if (!pass) holders = pass = std::make_shared<char>();
    return pass;
  }

  std::mutex mutex_;
  std::weak_ptr<void> fetching_;
  std::weak_ptr<void> closing_;
};

}  // namespace kvferry::transport
