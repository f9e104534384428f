#pragma once

#include <cstdint>
#include <optional>

#include "core/types.h"
#include "kvferry/options.h"

namespace kvferry::core {

/// Decides for compression="auto" whether the link to one receiver is slower than the codec. Until
/// it has measured the link, it says no.
class LinkGauge {
 public:
  /// The codec is taken to be as fast as it can be until it has been timed.
  /// The link can carry `streams` chunks side by side, perhaps each as fast as one alone.
  explicit LinkGauge(double best_codec_bytes_per_s, int streams = 1)
      : streams_(streams),
        best_codec_bytes_per_s_(best_codec_bytes_per_s),
        codec_bytes_per_s_(best_codec_bytes_per_s) {}

  bool should_compress() const;

  // A link is timed only while it has a chunk, so a slow gather or a quiet hour does not count.
  void on_sending(Time now);
  void on_sent(Time now, int64_t wire_bytes);
  void on_compressed(int64_t payload_bytes, Seconds time);

 private:
  void advance(Time now);

  int streams_;
  double best_codec_bytes_per_s_;
  double codec_bytes_per_s_;
  std::optional<double> link_bytes_per_s_;

  int chunks_out_ = 0;
  Time since_;
  /// Since the last chunk arrived, at the share of its streams that were in use.
  Seconds busy_time_{};
  int64_t sample_bytes_ = 0;
  Seconds sample_time_{};
};

}  // namespace kvferry::core
