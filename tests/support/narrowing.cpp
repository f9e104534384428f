#include "support/narrowing.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace kvferry::test {
namespace {

Memory on_host(Memory memory) {
  memory.device = Device::host();
  return memory;
}

/// Whether `bits` is the e4m3 nearest to `value`, with ties to even and 448 for all that is larger.
bool is_rounded(float value, uint8_t bits) {
  if (std::isnan(value)) return (bits & 0x7fU) == 0x7f;
  const float size = std::min(std::abs(value), 448.0F);
  const int exponent = std::max(std::ilogb(size), -6);
  const auto eighths = static_cast<int>(std::nearbyint(std::ldexp(size, 3 - exponent)));
  return bits == (std::signbit(value) ? 0x80 : 0) + 8 * (exponent + 6) + eighths;
}

const uint8_t* address_of(const Part& part, int layer, int32_t slot, int head) {
  const Plane& plane = part.planes.at(layer);
  return static_cast<const uint8_t*>(plane.base) + slot / part.page_size * plane.page_stride +
         slot % part.page_size * plane.token_stride + head * plane.head_stride;
}

std::vector<uint8_t> read(Device device, const uint8_t* first, const uint8_t* end) {
  if (!device.is_cuda()) return {first, end};
  std::vector<uint8_t> bytes(end - first);
  const gpu::DeviceScope scope(device);
  const gpu::OwnedStream stream;
  gpu::memcpy_async(bytes.data(), first, bytes.size(), stream.get());
  gpu::synchronize(stream.get());
  return bytes;
}

}  // namespace

Narrowing::Narrowing(const Model& wide, const Rank& rank, Memory memory)
    : wide_(wide, rank, on_host(memory)) {}

Model Narrowing::narrowed(Model wide) {
  for (ModelPart& part : wide.groups.front().parts) {
    part.dtype = "float8_e4m3fn";
    part.head_bytes /= 2;
  }
  return wide;
}

CacheLayout Narrowing::scaled(CacheLayout narrow) {
  for (Part& part : narrow.parts) {
    for (int layer = 0; layer < narrow.total_layers; ++layer)
      part.scales.push_back(scale_of(layer));
  }
  return narrow;
}

std::string Narrowing::first_difference(const KvCache& cache, std::string_view request,
                                        const SlotLists& slots, const Portion& portion) {
  wide_.fill(request, slots, portion);
  for (size_t index = 0; const Part& part : cache.layout().parts) {
    const Part& source = wide_.cache().layout().parts[index++];
    for (const auto& [layer, plane] : part.planes) {
      for (int token = portion.first_token; token < portion.end_token; ++token) {
        const int32_t slot = slots.at("kv")[token];
        for (int head = 0; slot >= 0 && head < part.heads; ++head) {
          const uint8_t* const sent = address_of(source, layer, slot, head);
          const uint8_t* const held = address_of(part, layer, slot, head);
          for (size_t at = 0;
               const uint8_t bits : read(cache.layout().device, held, held + part.head_bytes)) {
            uint16_t half = 0;
            std::memcpy(&half, sent + 2 * at++, sizeof half);
            const auto value = std::bit_cast<float>(uint32_t{half} << 16U);
            if (is_rounded(value / scale_of(layer), bits)) continue;
            return fmt::format("token {} of {} in layer {} has {:#04x} for {}", token, part.name,
                               layer, bits, value);
          }
        }
      }
    }
  }
  return "";
}

}  // namespace kvferry::test
