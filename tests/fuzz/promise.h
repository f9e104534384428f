#pragma once

#include <cstdio>
#include <cstdlib>

namespace kvferry::fuzz {

/// Aborts, so that libFuzzer keeps the input.
inline void insist(bool condition, const char* promise) {
  if (condition) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

}  // namespace kvferry::fuzz
