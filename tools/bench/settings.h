#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/scenario.h"

namespace kvferry::bench {

/// What the user asked of `kvferry demo` or `kvferry bench`. What is left out is chosen to fit.
struct Settings {
  std::optional<Device> device;
  std::vector<std::string> shapes;
  /// In place of `shapes`, that of the user's own model.
  std::optional<Shape> model;
  std::optional<int64_t> tokens;
  Tuning tuning;
  std::string data;

  std::vector<std::string> sections;
  /// A Hugging Face configuration to take `model` from, and the ranks that share its heads.
  std::optional<std::string> config;
  int tp = 1;
  /// The timed work behind one figure ends with the first batch that brings it to this.
  double seconds = 0.5;
  /// The rate to which the user has shaped loopback.
  std::optional<double> link_gbps;
  std::optional<std::string> trace;
  std::optional<int64_t> requests;
  bool json = false;
  std::optional<std::string> output;
};

}  // namespace kvferry::bench
