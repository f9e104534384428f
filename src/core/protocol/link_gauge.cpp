#include "core/protocol/link_gauge.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvferry::core {
namespace {

/// More than socket buffers take at once.
constexpr int64_t kSampleBytes = int64_t{16} << 20;
/// A smaller chunk's time is mostly latency, which compression does not shorten.
constexpr int64_t kLeastChunkBytes = int64_t{128} << 10;
/// Near a tie, the processor is better left to others.
constexpr double kMargin = 0.8;

}  // namespace

bool LinkGauge::should_compress() const {
  return link_bytes_per_s_ && *link_bytes_per_s_ < kMargin * codec_bytes_per_s_;
}

/// A codec that feeds one stream of many would otherwise make the link look slow, and stay on.
void LinkGauge::advance(Time now) {
  busy_time_ +=
      Seconds(now - std::exchange(since_, now)) * std::min(chunks_out_, streams_) / streams_;
}

void LinkGauge::on_sending(Time now) {
  advance(now);
  ++chunks_out_;
}

void LinkGauge::on_sent(Time now, int64_t wire_bytes) {
  if (chunks_out_ == 0) return;  // it went out on an earlier link to the same peer
  advance(now);
  --chunks_out_;
  const Seconds time = std::exchange(busy_time_, {});
  if (wire_bytes < kLeastChunkBytes) return;
  sample_bytes_ += wire_bytes;
  sample_time_ += time;
  if (sample_bytes_ < kSampleBytes) return;

  const double rate = static_cast<double>(sample_bytes_) / sample_time_.count();
  link_bytes_per_s_ = std::lerp(link_bytes_per_s_.value_or(rate), rate, 0.25);
  sample_bytes_ = 0;
  sample_time_ = {};
  // One bad spell of the codec's must not keep it off for good: its figure creeps back up.
  if (!should_compress())
    codec_bytes_per_s_ = std::lerp(codec_bytes_per_s_, best_codec_bytes_per_s_, 0.002);
}

void LinkGauge::on_compressed(int64_t payload_bytes, Seconds time) {
  if (payload_bytes < kLeastChunkBytes || time <= Seconds::zero()) return;
  const double seconds_per_byte = time.count() / static_cast<double>(payload_bytes);
  codec_bytes_per_s_ = std::min(1 / std::lerp(1 / codec_bytes_per_s_, seconds_per_byte, 0.1),
                                best_codec_bytes_per_s_);
}

}  // namespace kvferry::core
