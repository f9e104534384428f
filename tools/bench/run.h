#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "bench/fleet.h"
#include "bench/results.h"
#include "bench/settings.h"

namespace kvferry::bench {

inline constexpr int kRequestsInFlight = 4;

/// A transport, whether UCX is confined to TCP, and whether the bytes are encrypted.
struct Path {
  std::string_view transport;
  bool tcp_only = false;
  bool tls = false;

  bool over_tcp() const { return tcp_only || transport == "tcp"; }
  bool over_sockets() const { return over_tcp() || transport == "nccl"; }

  friend bool operator==(const Path&, const Path&) = default;
};

inline constexpr Path kAuto{"auto"};
inline constexpr Path kMapped{"mapped"};
inline constexpr Path kUcx{"ucx"};
inline constexpr Path kNccl{"nccl"};
inline constexpr Path kUcxTcp{"ucx", true};
inline constexpr Path kTcp{"tcp"};
inline constexpr Path kTls{.transport = "tcp", .tls = true};

/// What the sections of one run share.
struct Run {
  bool on_gpu() const { return machine.device.is_cuda(); }

  /// The shapes that the user chose, or else the standard ones.
  std::vector<Shape> shapes() const;
  /// For a section with one shape.
  Shape main_shape() const { return settings.model.value_or(kLlama8b); }

  /// The path that the user chose, or else `usual`.
  Path chosen_path(Path usual = kAuto) const;
  /// The same of several. Of the usual ones, NCCL is left out where it cannot work.
  std::vector<Path> chosen_paths(std::vector<Path> usual) const;

  /// The user's token count, or else the standard one, halved until `requests` of them fit the
  /// budget for a pool.
  int64_t usual_tokens(const Shape& shape, int requests) const;
  /// The same, but throws if they do not fit the machine.
  int64_t tokens(const Shape& shape, int requests = kRequestsPerPool) const;
  /// The same, but fewer where a GPU's standard requests would take longer than a comparison needs.
  int64_t tokens_to_compare(const Shape& shape, bool slow) const;

  /// Two single ranks with random data on shuffled NHD pages of the shape's usual size, in pools
  /// that hold `requests` of `tokens` each, and otherwise set as the user asked.
  Scenario scenario(const Shape& shape, int64_t tokens, int requests = 1,
                    std::optional<Path> path = {}) const;

  /// Runs the batch in the deployed scenario again and again: at least once, until the user's
  /// seconds have been timed, or `most` times.
  std::vector<Outcome> repeat(const Batch& batch, size_t most);

  /// Deploys the scenario and warms it up. Returns the batch that `sustain` should time: as many
  /// requests as take the user's seconds, from four to what the pools hold.
  Batch warm_up(const Scenario& scenario, int64_t tokens);

  /// Of several batches with four requests in flight, the one with the median rate.
  Outcome sustain(const Scenario& scenario, int64_t tokens);
  /// The same as a row, in GB/s.
  Measurement rate(std::string name, const Scenario& scenario, int64_t tokens);

  /// On what is deployed: after one untimed run of the batch, the run with the median rate.
  Outcome typical(const Batch& batch);
  /// Of several requests that each move alone, the one with the median rate.
  Outcome alone(const Scenario& scenario, int64_t tokens);
  /// The same for a yardstick, in GB/s.
  double bare_rate(const Scenario& scenario, int64_t tokens);

  /// The ceiling of a rate on this device: a plain copy of one request's bytes, in GB/s. On a GPU
  /// it is the best so far, because copies are a tenth slower for a while after large pools are
  /// freed.
  Measurement::Baseline ceiling(const Shape& shape, int64_t tokens);
  /// Call it before any pool has been made.
  void measure_idle_ceilings();

  Settings settings;
  Machine machine;
  Fleet fleet = {};
  std::map<int64_t, double> best_ceilings = {};  // by a request's bytes
};

Scenario with_page_size(Scenario scenario, int page_size);
/// With a receiver that keeps FP8.
Scenario converting(Scenario scenario);

/// A row that says how fast the outcome was, in GB/s.
Measurement rate_row(std::string name, const Scenario& scenario, int64_t tokens,
                     const Outcome& outcome);

/// One list of every outcome, end to end.
std::vector<double> joined(const std::vector<Outcome>& outcomes,
                           std::vector<double> Outcome::*list);

}  // namespace kvferry::bench
