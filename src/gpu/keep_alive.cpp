#include "gpu/keep_alive.h"

#include <list>
#include <mutex>
#include <vector>

namespace kvferry::gpu {

void keep_until_passed(const Executor& executor, std::span<const OwnedMemory> memories) {
  struct Kept {
    std::vector<std::shared_ptr<void>> owners;
    Event passed;
  };
  static std::mutex mutex;
  // Never destroyed: at exit, the owners' framework has gone first.
  static auto* const kKept = new std::list<Kept>;

  std::list<Kept> released;  // outlasts the lock, since an owner's destructor can run any code
  const std::scoped_lock lock(mutex);
  if (kKept->empty() && memories.empty()) return;
  const DeviceScope scope(executor.device);
  if (is_capturing(executor.stream)) return;
  while (!kKept->empty() && kKept->front().passed.reached()) {
    released.splice(released.end(), *kKept, kKept->begin());
  }

  std::vector<std::shared_ptr<void>> owners;
  for (const OwnedMemory& memory : memories) {
    if (memory.address == nullptr || !is_gpu_addressable(memory.address)) continue;
    owners.push_back(memory.owner);
  }
  if (owners.empty()) return;
  kKept->emplace_back(Kept{std::move(owners), Event()}).passed.record(executor.stream);
}

}  // namespace kvferry::gpu
