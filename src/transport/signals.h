#pragma once

#include <string>
#include <string_view>

#include "signals_generated.h"

namespace kvferry::transport::signal {

std::string encode(BodyUnion body);

/// `body` is one of the schema's `...T` structs.
template <typename Native>
std::string encode(Native body) {
  BodyUnion any;
  any.Set(std::move(body));
  return encode(std::move(any));
}

/// Throws std::runtime_error unless the bytes are a signal.
BodyUnion decode(std::string_view bytes);

/// Throws std::runtime_error, for a signal that is not the one that was due.
[[noreturn]] void refuse();

}  // namespace kvferry::transport::signal
