#include "kernels/index/flag.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "gpu/device.h"

namespace kvferry::kernels {

uint32_t* out_of_range_flag(Device device) {
  if (out_of_range_flags == nullptr) {
    static const auto* const kMemory = [] {
      const gpu::Buffer memory = gpu::Buffer::pinned(kMaxGpus * sizeof(uint32_t));
      std::fill_n(memory.data(), memory.size(), std::byte{0});
      return new gpu::Buffer(memory);
    }();
    uint32_t* none = nullptr;
    out_of_range_flags.compare_exchange_strong(none, reinterpret_cast<uint32_t*>(kMemory->data()));
  }
  return out_of_range_flags + device.cuda_index;
}

void throw_if_flagged(Device device) {
  uint32_t* const flags = out_of_range_flags;
  if (!device.is_cuda() || flags == nullptr || device.cuda_index >= kMaxGpus) return;
  const std::atomic_ref<uint32_t> flag(flags[device.cuda_index]);
  if (flag.load() == 0 || flag.exchange(0) == 0) return;
  throw std::out_of_range("an earlier call on cuda:" + std::to_string(device.cuda_index) +
                          " had an index outside its buffer, and its kernel left that token out; "
                          "check_indices after each call finds which");
}

}  // namespace kvferry::kernels
