#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace kvferry::core {

/// What a chunk passes through between two pools.
enum class Lane : uint8_t {
  kHost,    ///< Staging in host memory.
  kDevice,  ///< Staging in GPU memory.
  kDirect,  ///< Nothing: the receiver's copy reads the sender's pool.
};

inline constexpr std::array kEveryLane{Lane::kHost, Lane::kDevice, Lane::kDirect};

template <typename Value>
struct ByLane : std::array<Value, kEveryLane.size()> {
  Value& operator[](Lane lane) { return this->at(static_cast<size_t>(lane)); }
  const Value& operator[](Lane lane) const { return this->at(static_cast<size_t>(lane)); }
};

/// What serves each lane between two nodes, such as "ucx/tcp"; empty where nothing does.
using Paths = ByLane<std::string>;

/// The fastest lane that is open to a group.
inline Lane choose_lane(const Paths& paths, bool between_gpus) {
  if (between_gpus && !paths[Lane::kDirect].empty()) return Lane::kDirect;
  if (between_gpus && !paths[Lane::kDevice].empty()) return Lane::kDevice;
  return Lane::kHost;
}

}  // namespace kvferry::core
