#include "engine/settings.h"

#include <algorithm>
#include <random>

#include "base/limits.h"
#include "base/require.h"
#include "base/text.h"
#include "kernels/codec/pack.h"
#include "transport/transports.h"

namespace kvferry::engine {
namespace {

using core::Lane;

constexpr int64_t kMiB = 1 << 20;
static_assert(slot_bytes(kMiB) >= kernels::packed_bound(kMiB));

/// Twice what one peer may hold.
constexpr int32_t kSlots = 2 * core::StagingSlots::kMaxPerPeer;

struct ChunkSizes {
  int64_t usual;
  int64_t most;
};

/// On the host, chunks that stay in the cache between gather and wire, yet dwarf their messages.
constexpr ChunkSizes kHostChunks{2 * kMiB, 8 * kMiB};
/// A GPU moves a chunk in the time that it takes to launch one, so these are large.
constexpr ChunkSizes kDeviceChunks{32 * kMiB, 256 * kMiB};
/// These take no memory. They bound how long a cancel or another request waits, and each costs the
/// node's thread about as long as a GPU takes for 100 MB.
constexpr int64_t kDirectChunkBytes = 512 * kMiB;
constexpr int32_t kDirectSlots = 8;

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
                    "the caches are on GPUs {} and {}; a sender or receiver serves one GPU",
                    found.cuda_index, device.cuda_index);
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

/// A budget too small for the usual number of slots of one head each makes fewer.
void size_lane(core::NodeConfig& node, Lane lane, ChunkSizes sizes, int64_t budget) {
  constexpr int64_t kUnit = kMinChunkBytes;
  const int64_t least = (largest_head_bytes(node.hello.shard) + kUnit - 1) / kUnit * kUnit;
  if (budget == 0) budget = std::max(kSlots * slot_bytes(sizes.usual), 4 * slot_bytes(least));
  KVFERRY_REQUIRE(budget >= 2 * slot_bytes(least),
                  "staging_bytes is {}, but two chunks of this cache need at least {}", budget,
                  2 * slot_bytes(least));
  const int64_t share = (budget / kSlots - slot_bytes(0)) / kUnit * kUnit;
  const int64_t chunk_bytes = std::max(least, std::min(share, sizes.most));
  node.hello.chunk_bytes[lane] = chunk_bytes;
  node.staging_slots[lane] =
      static_cast<int32_t>(std::min<int64_t>(kSlots, budget / slot_bytes(chunk_bytes)));
}

/// Over cuda_ipc the two processes may share a GPU, which takes some 150 us to change between them.
/// A larger GPU moves more in that time, and has more memory to spare.
ChunkSizes ipc_chunks(Device device) {
  constexpr int64_t kShareOfGpu = 64;
  const int64_t share = gpu::memory_bytes(device) / kShareOfGpu / kSlots;
  constexpr int64_t kStep = 16 * kMiB;
  return {std::clamp(share / kStep * kStep, kDeviceChunks.usual, 128 * kMiB), kDeviceChunks.most};
}

void size_staging(core::NodeConfig& node, Device device, const Options& options, bool loopback) {
  KVFERRY_REQUIRE(options.staging_bytes >= 0, "staging_bytes is {}; it cannot be negative",
                  options.staging_bytes);
  size_lane(node, Lane::kHost, kHostChunks, options.staging_bytes);
  if (!device.is_cuda()) return;
  if (options.transport != "mapped") {
    const bool only_ipc = options.transport == "ucx" && loopback;
    size_lane(node, Lane::kDevice, only_ipc ? ipc_chunks(device) : kDeviceChunks,
              options.staging_bytes);
  }
  if (options.transport == "mapped" || options.transport == "auto") {
    node.hello.chunk_bytes[Lane::kDirect] = kDirectChunkBytes;
    node.staging_slots[Lane::kDirect] = kDirectSlots;
  }
}

core::Hello hello_of(core::Role role, const CacheGroups& caches, const Options& options) {
  KVFERRY_REQUIRE(options.transport == "auto" ||
                      std::ranges::count(transport::kTransportNames, options.transport) > 0,
                  R"(transport must be "auto", "ucx", "nccl" or "mapped", not {})",
                  quote(options.transport));
  const core::Duration lease = checked_duration("lease", options.lease);
  KVFERRY_REQUIRE(lease >= kMinLease, "lease is {:g} s; it must be at least {:g} s",
                  options.lease.count(), Seconds(kMinLease).count());
  const core::NodeId id = draw_identity();
  return {.node = id,
          .shard = core::describe(caches, role, id, options.model, options.instance),
          .lease = lease,
          .transport = options.transport,
          .checksum = options.checksum,
          .compression = compression_of(options.compression)};
}

}  // namespace

Settings::Settings(core::Role role, CacheGroups groups, const Options& options)
    : caches(std::move(groups)),
      device(device_of(caches)),
      node{.hello = hello_of(role, caches, options)},
      coordinators(net::Address::parse_list(options.coordinator, "coordinator")),
      listen(net::Address::parse(options.listen, "listen").resolved()),
      key(net::find_key(options.token, options.insecure)),
      max_sms(options.max_sms),
      metrics(options.metrics) {
  KVFERRY_REQUIRE(max_sms >= 0, "max_sms is {}; it cannot be negative", max_sms);
  net::check_exposure(listen, key);
  size_staging(node, device, options, listen.is_loopback());
  for (const auto& [name, cache] : caches) {
    node.page_sizes.push_back(cache.layout().parts.front().page_size);
  }
}

core::Duration checked_duration(std::string_view what, Seconds seconds) {
  KVFERRY_REQUIRE(seconds.count() >= 0, "{} is {:g} s; it must be a number, and not negative", what,
                  seconds.count());
  return std::chrono::duration_cast<core::Duration>(std::min<Seconds>(seconds, kMaxDuration));
}

}  // namespace kvferry::engine
