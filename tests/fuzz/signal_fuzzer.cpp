// Reads damaged signals, which a channel's two ends exchange inside the protocol's messages.

#include <stdexcept>

#include "fuzz/promise.h"
#include "transport/signals.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace signal = kvferry::transport::signal;
  signal::BodyUnion body;
  try {
    body = signal::decode({reinterpret_cast<const char*>(data), size});
  } catch (const std::runtime_error&) {
    return 0;
  }
  const std::string again = signal::encode(body);
  kvferry::fuzz::insist(signal::encode(signal::decode(again)) == again,
                        "what was read can be written, and reads the same");
  return 0;
}
