#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/bench/scenario.h"

namespace kvferry::bench {

/// What the user asked of `kvferry demo` or `kvferry bench`. What is left out is chosen to fit.
struct Settings {
  std::optional<Device> device;
  std::vector<std::string> shapes;
  std::optional<int64_t> tokens;
  Tuning tuning;

  std::vector<std::string> sections;
  std::optional<std::string> trace;
  std::optional<int64_t> requests;
  bool json = false;
};

}  // namespace kvferry::bench
