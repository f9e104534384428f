#pragma once

#include <cstdlib>
#include <memory>
#include <new>
#include <string>
#include <string_view>

namespace kvferry::core {

/// A caller's opaque bytes, held once however many messages and transfers have them. May be null.
using Payload = std::shared_ptr<const std::string>;

/// Payloads are all that a node holds much of. This throws std::bad_alloc while there is still
/// memory left for the node to go on with.
inline Payload make_payload(std::string_view bytes) {
  constexpr size_t kLargeBytes = size_t{16} << 10;
  constexpr size_t kSpareBytes = size_t{64} << 20;
  if (bytes.size() >= kLargeBytes) {
    void* const volatile spare = std::malloc(kSpareBytes);
    if (spare == nullptr) throw std::bad_alloc();
    std::free(spare);
  }
  return std::make_shared<const std::string>(bytes);
}

}  // namespace kvferry::core
