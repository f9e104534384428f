#include "engine/settings.h"

#include <algorithm>
#include <random>

#include "base/limits.h"
#include "base/require.h"
#include "base/text.h"
#include "kernels/codec/pack.h"
#include "net/event_loop.h"

namespace kvferry::engine {
namespace {

using core::Staging;
using transport::ChunkSizes;

static_assert(buffer_bytes(1 << 20) >= kernels::packed_bound(1 << 20));

/// Twice what one channel may hold.
constexpr int32_t kBuffers = 2 * core::StagingBuffers::kMaxPerChannel;

core::NodeId draw_identity() {
  std::random_device source;
  return core::NodeId{std::uniform_int_distribution<uint64_t>(1)(source)};
}

Device device_of(const CacheGroups& caches) {
  Device found = Device::host();
  for (const auto& [name, cache] : caches) {
    const Device device = cache.layout().device;
    if (!device.is_cuda()) continue;
    KVFERRY_REQUIRE(!found.is_cuda() || found == device,
                    "the caches are on GPUs {} and {}; a node serves one GPU", found.cuda_index,
                    device.cuda_index);
    KVFERRY_REQUIRE(device.cuda_index < gpu::count(),
                    "group {} is on GPU {}, but kvferry finds {} GPUs (was it built with CUDA?)",
                    quote(name), device.cuda_index, gpu::count());
    found = device;
  }
  return found;
}

core::Compression compression_of(const std::string& setting) {
  KVFERRY_REQUIRE(setting == "auto" || setting == "off" || setting == "on",
                  R"(compression must be "auto", "off" or "on", not {})", quote(setting));
  return setting == "auto"  ? core::Compression::kAuto
         : setting == "off" ? core::Compression::kOff
                            : core::Compression::kOn;
}

int64_t largest_head_bytes(const core::Shard& shard) {
  int64_t bytes = 0;
  for (const core::GroupShape& group : shard.groups) {
    for (const core::PartShape& part : group.parts) bytes = std::max(bytes, part.head_bytes);
  }
  return bytes;
}

int64_t dense_row_bytes(const Part& part) {
  const int64_t bytes = part.heads * part.head_bytes;
  const bool dense = std::ranges::all_of(part.planes, [&](const auto& layer) {
    return (part.heads == 1 || layer.second.head_stride == part.head_bytes) &&
           (part.page_size == 1 || layer.second.token_stride == bytes);
  });
  return dense ? bytes : 0;
}

/// A budget too small for the usual number of buffers of one head each makes fewer.
void size_buffers(core::NodeConfig& node, Staging staging, ChunkSizes sizes, int64_t budget) {
  constexpr int64_t kUnit = kMinChunkBytes;
  const int64_t least = (largest_head_bytes(node.hello.shard) + kUnit - 1) / kUnit * kUnit;
  if (budget == 0) budget = std::max(kBuffers * buffer_bytes(sizes.usual), 4 * buffer_bytes(least));
  KVFERRY_REQUIRE(budget >= 2 * buffer_bytes(least),
                  "staging_bytes is {}, but two chunks of this cache need at least {}", budget,
                  2 * buffer_bytes(least));
  const int64_t share = (budget / kBuffers - buffer_bytes(0)) / kUnit * kUnit;
  const int64_t chunk_bytes = std::max(least, std::min(share, sizes.most));
  node.hello.chunk_bytes[staging] = chunk_bytes;
  node.buffers[staging] =
      static_cast<int32_t>(std::min<int64_t>(kBuffers, budget / buffer_bytes(chunk_bytes)));
}

void size_staging(Settings& settings, int64_t budget) {
  KVFERRY_REQUIRE(budget >= 0, "staging_bytes is {}; it cannot be negative", budget);
  const bool confined = settings.transports.size() == 1 && settings.listen.is_loopback();
  for (const Staging staging : core::kEveryStaging) {
    ChunkSizes sizes;
    for (const transport::TransportKind& kind : settings.transports) {
      const ChunkSizes wanted = kind.chunk_sizes(settings.device, confined)[staging];
      if (wanted.usual > sizes.usual) sizes = wanted;
    }
    if (sizes.usual == 0 || (staging != Staging::kHost && !settings.device.is_cuda())) continue;
    if (staging != Staging::kNone) {
      size_buffers(settings.node, staging, sizes, budget);
      // Each of TCP's streams needs a chunk on the wire, and the next one granted.
      if (staging == Staging::kHost && budget == 0) settings.node.buffers[staging] *= 2;
    } else {
      settings.node.hello.chunk_bytes[staging] = sizes.usual;
      settings.node.buffers[staging] = core::StagingBuffers::kMaxPerChannel;
    }
  }
}

core::Hello hello_of(core::Role role, const CacheGroups& caches, const Options& options) {
  const core::Duration lease = checked_duration("lease", options.lease);
  KVFERRY_REQUIRE(lease >= kMinLease, "lease is {:g} s; it must be at least {:g} s",
                  options.lease.count(), Seconds(kMinLease).count());
  const core::NodeId id = draw_identity();
  return {.node = id,
          .shard = core::describe(caches, role, id, options.model, options.instance),
          .lease = lease,
          .checksum = options.checksum,
          .compression = compression_of(options.compression)};
}

}  // namespace

Settings::Settings(core::Role role, CacheGroups groups, const Options& options)
    : caches(std::move(groups)),
      device(device_of(caches)),
      node{.hello = hello_of(role, caches, options)},
      transports(transport::find_transports(options.transport)),
      coordinators(net::Address::parse_list(options.coordinator, "coordinator")),
      key(net::find_key(options.token, options.insecure, options.token_file)),
      max_sms(options.max_sms),
      metrics(options.metrics) {
  KVFERRY_REQUIRE(max_sms >= 0, "max_sms is {}; it cannot be negative", max_sms);
  const net::Address given = net::Address::parse(options.listen, "listen");
  listen = net::choose_listen_address(given, key);
  if (given.stands_for(listen)) advertise = given;
  for (const transport::TransportKind& kind : transports) {
    node.hello.transports.emplace_back(kind.name);
    node.patience.opening = std::max(node.patience.opening, kind.opening_time);
  }
  size_staging(*this, options.staging_bytes);
  if (!options.advertise.empty()) advertise = net::Address::parse(options.advertise, "advertise");
  node.hello.shard.converts = options.convert;
  node.hello.encrypt = key.tls && options.encrypt;
  for (const core::GroupShape& group : node.hello.shard.groups) {
    const CacheLayout& layout = caches.at(group.name).layout();
    node.page_sizes.push_back(layout.parts.front().page_size);
    std::vector<int64_t>& row_bytes = node.dense_row_bytes.emplace_back();
    for (const core::PartShape& part : group.parts) {
      row_bytes.push_back(
          group.on_gpu ? 0
                       : dense_row_bytes(*std::ranges::find(layout.parts, part.name, &Part::name)));
    }
  }
}

core::Duration checked_duration(std::string_view what, Seconds seconds) {
  KVFERRY_REQUIRE(seconds.count() >= 0, "{} is {:g} s; it must be a number, and not negative", what,
                  seconds.count());
  return std::chrono::duration_cast<core::Duration>(std::min<Seconds>(seconds, kMaxDuration));
}

}  // namespace kvferry::engine
