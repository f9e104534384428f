#pragma once

#include <cstdint>
#include <string>
#include <vector>

// What the two sides of `kvferry link` tell each other, and what both conclude.

namespace kvferry::link {

/// What to try. The listening side's holds for both.
struct Agenda {
  /// Empty for all, of which only "auto" has to work.
  std::vector<std::string> transports;
  /// The timed work behind one rate.
  double seconds = 0.5;
  /// The longest that one transfer may take.
  double timeout_s = 20;
  int64_t pool_bytes = int64_t{1} << 30;
};

/// The first thing that each side says.
struct Introduction {
  std::string host;
  std::string hardware;
  /// The largest pools that it has room for. 0 without a GPU.
  int64_t host_bytes = 0;
  int64_t gpu_bytes = 0;
  Agenda agenda = {};
};

/// How one step went on one side.
struct Outcome {
  /// Empty if it went well.
  std::string error = {};
  /// The engine called a transfer done whose bytes were wrong.
  bool wrong_bytes = false;
  std::string path = {};
  /// On the sender's clock.
  double seconds = 0;
};

/// One transport, between one kind of memory, in one direction.
struct Finding {
  std::string transport;
  bool encrypt = true;
  bool on_gpu = false;
  /// This side was the sender.
  bool sends = false;
  /// The first step that failed, or else the last.
  Outcome outcome = {};
  double bytes_per_s = 0;
  double latency_s = 0;

  bool works() const { return outcome.error.empty(); }
};

struct Summary {
  Introduction here = {};
  Introduction there = {};
  std::vector<Finding> findings = {};
  /// Why the exit status is not 0.
  std::string error = {};
};

}  // namespace kvferry::link
