#pragma once

#include <array>
#include <string_view>

#include "cli/bench/fleet.h"
#include "cli/bench/results.h"
#include "cli/bench/settings.h"

namespace kvferry::bench {

/// What the sections of one run share.
struct Run {
  Settings settings;
  Machine machine;
  Fleet fleet = {};

  /// The shapes that the user chose, or else the standard ones.
  std::vector<Shape> shapes() const;

  /// Two single ranks with shuffled NHD pages of the shape's usual size, set as the user asked.
  Scenario scenario(const Shape& shape, int64_t pool_slots) const;

  /// The user's token count, or else the standard one, halved until `requests` of them fit the
  /// budget for a pool. Throws if they do not fit the machine.
  int64_t tokens(const Shape& shape, int requests) const;
};

struct Section {
  std::string_view name;
  std::string_view title;
  void (*measure)(Run&, Results&);
};

void measure_copies(Run& run, Results& results);
void measure_transfers(Run& run, Results& results);
void measure_layouts(Run& run, Results& results);
void measure_streaming(Run& run, Results& results);
void measure_calls(Run& run, Results& results);
void replay_trace(Run& run, Results& results);

inline constexpr std::array kSections{
    Section{"copy", "gather and scatter between shuffled pages and a dense buffer", measure_copies},
    Section{"transfer", "between two processes, from send to DONE with four requests in flight",
            measure_transfers},
    Section{"layout", "the same, across fragmented pages and differing parallelism",
            measure_layouts},
    Section{"stream", "layers pushed during a prefill 1.5 times as long as the transfer, over TCP",
            measure_streaming},
    Section{"call", "the time for a call to return", measure_calls}};

inline constexpr Section kTraceSection{
    "trace", "a trace's request lengths between two processes, four in flight", replay_trace};

inline constexpr int kRequestsInFlight = 4;

/// The ceiling of a rate on this device: a plain copy of one request's bytes, in GB/s.
Measurement::Baseline measure_ceiling(const Shape& shape, int64_t tokens, Device device);

}  // namespace kvferry::bench
