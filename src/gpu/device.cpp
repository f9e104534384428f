#include "gpu/device.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

namespace kvferry::gpu {

Buffer Buffer::on(Device device, size_t bytes) {
  if (bytes == 0) return {};
  if (device.is_cuda()) return on_gpu(device, bytes);

  constexpr size_t kHugePageBytes = size_t{2} << 20;
  const size_t slack = bytes >= kHugePageBytes ? kHugePageBytes : 0;
  if (bytes > SIZE_MAX - slack) throw std::bad_alloc();
  const size_t mapped_bytes = bytes + slack;
  void* const mapping =
      mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();

  auto* start = static_cast<std::byte*>(mapping);
  if (slack > 0) {
    start += -reinterpret_cast<uintptr_t>(mapping) % kHugePageBytes;
    // Where the system refuses, small pages will do.
    static_cast<void>(madvise(start, bytes, MADV_HUGEPAGE));
  }
  return {{start, [=](std::byte*) { munmap(mapping, mapped_bytes); }}, bytes};
}

}  // namespace kvferry::gpu
