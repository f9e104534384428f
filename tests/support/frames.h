#pragma once

#include <cstdint>
#include <vector>

#include "core/protocol/wire.h"

namespace kvferry::test {

inline std::vector<uint8_t> frame_of(const core::Message& message) {
  std::vector<uint8_t> frame;
  core::append_frame(message, frame);
  return frame;
}

/// The message as the other end of a link reads it.
inline core::Message through_wire(const core::Message& message) {
  return core::decode_frame(frame_of(message));
}

}  // namespace kvferry::test
