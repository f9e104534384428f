#pragma once

#include <array>

#include "gpu/ipc.h"

namespace kvferry::transport {

/// Path::max_sms for a copy that reads through the link. More multiprocessors would only wait on
/// it, and keep decode steps waiting too.
constexpr int multiprocessors_for(const gpu::Link& link) {
  if (link.kind == gpu::Link::Kind::kSameGpu) return 0;
  // GB/s one way, for Ampere, Hopper and Blackwell.
  const int step = link.generation <= 8 ? 0 : link.generation == 9 ? 1 : 2;
  constexpr std::array kNvLink{300, 450, 900};
  constexpr std::array kPcie{32, 64, 128};
  const int rate = (link.kind == gpu::Link::Kind::kNvLink ? kNvLink : kPcie).at(step);

  // One copies 50 GB/s of its own memory. Twice as many make up for the link's latency.
  constexpr int kRateOfOne = 50;
  return 2 * ((rate + kRateOfOne - 1) / kRateOfOne);
}

}  // namespace kvferry::transport
