#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "core/types.h"

namespace kvferry::core {

/// Where a chunk lies between two pools, from the slowest way to the fastest.
enum class Staging : uint8_t {
  kHost,
  kGpu,
  kNone,  ///< Nowhere: the receiver's copy reads the sender's pool.
};

inline constexpr std::array kEveryStaging{Staging::kNone, Staging::kGpu, Staging::kHost};

template <typename Value>
struct ByStaging : std::array<Value, kEveryStaging.size()> {
  Value& operator[](Staging staging) { return this->at(number(staging)); }
  const Value& operator[](Staging staging) const { return this->at(number(staging)); }
};

/// One way in which a channel carries chunks, as its transport declares it. A channel has at most
/// one for each kind of staging. All but host staging is only for groups that both hold on a GPU.
struct Path {
  /// For people alone, such as "ucx/tcp".
  std::string name;
  Staging staging = Staging::kHost;
  /// It stays in one machine's memory, where compression would only slow it.
  bool local = false;
  /// Nobody on the network can read it, though it is not local.
  bool encrypted = false;
  /// The receiver reads the sender's buffer where it lies, so no wire keeps a thread busy.
  bool in_place = false;
  /// The multiprocessors that keep it full, at 50 GB/s each. 0 is all.
  int max_sms = 4;
  /// If not 0, it carries a plain chunk straight from and to host pages whose runs average this.
  int64_t least_run_bytes = 0;
  /// It takes more than the usual share of buffers to keep it full.
  bool deep = false;
  /// Where it is known.
  Duration round_trip{};
};

/// One end of a channel.
struct ChannelKey {
  LinkId link{};
  Role role{};
  ChannelId id{};

  friend auto operator<=>(const ChannelKey&, const ChannelKey&) = default;
};

struct ChunkKey {
  ChannelKey channel;
  ChunkId id{};

  friend auto operator<=>(const ChunkKey&, const ChunkKey&) = default;
};

}  // namespace kvferry::core
