#pragma once

struct CUstream_st;

namespace kvferry {

/// A cudaStream_t. Null is the default stream.
using Stream = CUstream_st*;

/// Where memory lives: on the host (pinned or not), or on one GPU.
struct Device {
  int cuda_index = -1;

  static constexpr Device host() { return {}; }
  static constexpr Device cuda(int index = 0) { return {index}; }

  constexpr bool is_cuda() const { return cuda_index >= 0; }
  friend constexpr bool operator==(Device, Device) = default;
};

}  // namespace kvferry
