#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/protocol/messages.h"

namespace kvferry::core {

/// A frame is its length as a little-endian uint32, then that many bytes of FlatBuffers.
inline constexpr size_t kFrameHeaderBytes = 4;

void append_frame(const Message& message, std::vector<uint8_t>& out);

/// The length of the whole frame that starts with `header`.
size_t frame_bytes(std::span<const uint8_t, kFrameHeaderBytes> header);

/// Reads one whole frame, which must be aligned to 8 bytes. Throws std::invalid_argument unless
/// every value in it is within the limits; what a value refers to is for its reader to check.
Message decode_frame(std::span<const uint8_t> frame);

}  // namespace kvferry::core
