#pragma once

#include <fmt/core.h>

#include <stdexcept>

/// Refuses a caller's input with std::invalid_argument. A macro, so that the message is only
/// formatted when it is needed.
#define KVFERRY_REQUIRE(condition, ...) \
  ((condition) ? void() : throw std::invalid_argument(fmt::format(__VA_ARGS__)))
