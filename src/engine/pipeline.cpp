#include "engine/pipeline.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "engine/resources.h"
#include "engine/settings.h"

namespace kvferry::engine {
namespace {

using core::Compression;
using core::Failure;
using core::Lane;

/// The most that the codec is trusted with: on a core that it may share with the network stack, and
/// within the default share of a GPU.
constexpr double kHostCodecBytesPerS = 4e9;
constexpr double kGpuCodecBytesPerS = 40e9;

/// The least that keeps the path full; 0 is the whole GPU. One multiprocessor copies 50 GB/s.
int default_sms(const CopyJob& job, std::string_view path) {
  if (job.chunk.lane != Lane::kHost && transport::stays_in_machine(path)) return 0;
  if (job.chunk.packed || path == "nccl") return 8;
  return 4;
}

bool has_host_group(const core::Shard& shard) {
  return !std::ranges::all_of(shard.groups, &core::GroupShape::on_gpu);
}

core::Time now() { return core::Time::clock::now(); }

}  // namespace

Conveyor::Conveyor(net::EventLoop& loop, const transport::NodeResources& node, core::Node& machine,
                   transport::Peers& peers, Metrics& metrics)
    : node_(node), machine_(machine), peers_(peers), metrics_(metrics), host_(loop) {
  const core::ByLane<int64_t>& chunk_bytes = node.hello.chunk_bytes;
  if (node.device.is_cuda())
    gpu_.emplace(std::max(chunk_bytes[Lane::kHost], chunk_bytes[Lane::kDevice]));
}

std::span<std::byte> Conveyor::slot(core::StagingSlot staging) const {
  const auto bytes = static_cast<size_t>(slot_bytes(node_.hello.chunk_bytes[staging.lane]));
  return {node_.staging[staging.lane].data() + staging.index * bytes, bytes};
}

// ---- Gather and scatter ----

void Conveyor::perform(core::action::Copy copy) {
  CopyJob job{.copy = std::move(copy), .role = node_.hello.shard.role};
  const core::ChunkKey key = job.copy.key;
  stages_.try_emplace(key, metrics_, sends() ? Stage::kGather : Stage::kScatter);
  job.shape = &node_.hello.shard.groups[job.copy.pieces.front().group];
  job.own = &node_.caches.at(job.shape->name).layout();
  job.chunk = {key.chunk, job.copy.staging.lane};
  if (auto arrived = between_steps_.extract(key)) {
    job.chunk = arrived.mapped().chunk;
    job.mapping = std::move(arrived.mapped().mapping);
  }

  const transport::Connection* const connection = peers_.find(key.peer);
  if (connection == nullptr) return finish(job, Failure{ErrorCode::kPeerLost, "the peer has gone"});
  if (std::optional<Failure> failure = prepare(job, *connection)) return finish(job, failure);

  const std::string& path = connection->paths()[job.chunk.lane];
  if (job.shape->on_gpu) {
    job.max_sms = node_.max_sms > 0 ? node_.max_sms : default_sms(job, path);
    gpu_->start(std::move(job));
  } else if (path.starts_with("mapped")) {
    job.shared = true;
    host_.start_here(std::move(job));
  } else {
    host_.start_beside(std::move(job));
  }
}

std::optional<Failure> Conveyor::prepare(CopyJob& job, const transport::Connection& connection) {
  if (std::optional<Failure> moved = find_moved(node_.caches)) return moved;
  const core::Hello& peer = connection.hello();
  job.checksum = node_.hello.checksum || peer.checksum;
  // A receiver never gives two chunks one number.
  job.nonce = core::number(sends() ? peer.node : node_.hello.node) + core::number(job.chunk.id);

  if (sends()) {
    job.compress = should_compress(peer);
    job.chunk.bytes = slot(job.copy.staging);
    job.chunk.packed = job.checksum || job.compress;
  } else if (job.chunk.lane == Lane::kDirect) {
    const std::shared_ptr<const transport::MappedPools> pools = connection.pools();
    job.theirs = &pools->at(job.shape->name);
    job.mapping = pools;
    if (!job.has_valid_peer_slots()) {
      return Failure{ErrorCode::kProtocol, peer.shard.name() + " named a slot outside its pool"};
    }
  } else if (!job.chunk.packed &&
             (job.checksum || std::ssize(job.chunk.bytes) != job.staged_bytes())) {
    return corruption(job, job.checksum ? "came without its checksum" : "has the wrong length");
  }
  return std::nullopt;
}

bool Conveyor::should_compress(const core::Hello& peer) const {
  if (node_.hello.compression == Compression::kOn || peer.compression == Compression::kOn)
    return true;
  const auto gauge = gauges_.find(peer.node);
  return gauge != gauges_.end() && gauge->second.should_compress();
}

transport::Activity Conveyor::poll() {
  std::vector<CopyJob> finished;
  const JobFilter has_stopped = [this](const CopyJob& job) {
    return machine_.has_stopped(job.copy.claim);
  };
  host_.withdraw(has_stopped, finished);
  if (gpu_) gpu_->withdraw(has_stopped, finished);

  transport::Activity activity = host_.poll(finished);
  if (gpu_) activity = std::max(activity, gpu_->poll(finished));
  if (finished.empty()) return activity;

  machine_.set_time(now());
  for (const CopyJob& job : finished) {
    if (job.error) {
      finish(job,
             Failure{ErrorCode::kTransport,
                     fmt::format("{} could not copy: {}", node_.hello.shard.name(), *job.error)});
    } else if (job.verdict == kernels::Verdict::kWrongChecksum) {
      finish(job, corruption(job, "failed its checksum"));
    } else if (job.verdict == kernels::Verdict::kMalformed) {
      finish(job, corruption(job, "is damaged or cut short"));
    } else {
      finish(job, std::nullopt);
    }
  }
  return transport::Activity::kBusy;
}

void Conveyor::finish(const CopyJob& job, std::optional<Failure> failure) {
  const core::ChunkKey key = job.copy.key;
  stages_.erase(key);
  metrics_.chunks += 1;
  if (sends()) {
    between_steps_.insert_or_assign(key, transport::Carried{job.chunk});
    const auto gauge = gauges_.find(key.peer);
    if (job.compress && job.wire_bytes > 0 && gauge != gauges_.end()) {
      gauge->second.on_compressed(job.payload_bytes(), job.host_time);
    }
  } else if (job.chunk.lane != Lane::kDirect) {
    let_go(key.peer, job.chunk);
  }
  machine_.on_copied(key, {job.wire_bytes, std::move(failure)});
}

Failure Conveyor::corruption(const CopyJob& job, std::string_view what) const {
  core::RangeSet layers;
  for (const core::Piece& piece : job.copy.pieces) layers.add({piece.layer, piece.layer + 1});
  const transport::Connection* const connection = peers_.find(job.copy.key.peer);
  return {
      ErrorCode::kCorrupt,
      fmt::format("the chunk from {} to {} with tokens {} of layers {} {}",
                  connection != nullptr ? connection->hello().shard.name() : "a lost peer",
                  node_.hello.shard.name(), job.copy.tokens.to_string(), layers.to_string(), what)};
}

// ---- The wire ----

void Conveyor::perform(const core::action::Carry& carry) {
  transport::Chunk chunk{carry.key.chunk, carry.staging.lane, slot(carry.staging)};
  if (sends()) {
    chunk.bytes = chunk.bytes.first(carry.bytes);
    chunk.packed = between_steps_.extract(carry.key).mapped().chunk.packed;
  }
  transport::Connection* const connection = peers_.find(carry.key.peer);
  if (connection == nullptr) return machine_.on_carried(carry.key, false);
  if (const auto gauge = gauges_.find(carry.key.peer); gauge != gauges_.end()) {
    gauge->second.on_sending(now());
  }
  stages_.try_emplace(carry.key, metrics_, Stage::kWire);
  connection->carry(chunk);
}

void Conveyor::perform(const core::action::Withdraw& withdraw) {
  if (transport::Connection* const connection = peers_.find(withdraw.key.peer)) {
    connection->withdraw(withdraw.key.chunk);
  }
}

void Conveyor::on_carried(core::NodeId peer, const transport::Carried& carried) {
  const core::ChunkKey key{peer, carried.chunk.id};
  stages_.erase(key);
  if (const auto gauge = gauges_.find(peer); gauge != gauges_.end()) {
    gauge->second.on_sent(now(), std::ssize(carried.chunk.bytes));
  }
  if (!sends() && carried.whole) between_steps_.emplace(key, carried);
  machine_.on_carried(key, carried.whole);
}

void Conveyor::after_actions() {
  for (const auto& [key, carried] : std::exchange(between_steps_, {})) {
    if (!sends()) let_go(key.peer, carried.chunk);
  }
}

void Conveyor::let_go(core::NodeId peer, const transport::Chunk& chunk) {
  if (transport::Connection* const connection = peers_.find(peer)) connection->consumed(chunk);
}

void Conveyor::on_peer_up(const core::Hello& peer, const core::Paths& paths) {
  const bool on_host = has_host_group(node_.hello.shard) || has_host_group(peer.shard);
  const Lane lane = core::choose_lane(paths, !on_host);
  if (sends() && node_.hello.compression == Compression::kAuto &&
      peer.compression == Compression::kAuto && !transport::stays_in_machine(paths[lane])) {
    gauges_.insert_or_assign(peer.node,
                             LinkGauge(on_host ? kHostCodecBytesPerS : kGpuCodecBytesPerS));
  }
}

}  // namespace kvferry::engine
