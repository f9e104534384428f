#include "engine/copies.h"

#include <algorithm>
#include <utility>

#include "engine/resources.h"

namespace kvferry::engine {

using core::Staging;

Copies::Copies(net::EventLoop& loop, const transport::NodeResources& node,
               core::NodeMachine& machine, const ChannelTable& channels, Metrics& metrics)
    : node_(node), machine_(machine), channels_(channels), metrics_(metrics), host_(loop) {
  const core::ByStaging<int64_t>& chunk_bytes = node.hello.chunk_bytes;
  if (node.device.is_cuda())
    gpu_.emplace(std::max(chunk_bytes[Staging::kHost], chunk_bytes[Staging::kGpu]));
}

void Copies::perform(core::action::Copy& copy) {
  CopyJob job{.copy = std::move(copy)};
  const core::Path& path = job.copy.path;
  timers_.try_emplace(job.copy.key, metrics_, job.gathers() ? Stage::kGather : Stage::kScatter);
  job.shape = &node_.hello.shard.groups[job.copy.pieces.front().group];
  job.own = &node_.caches.at(job.shape->name).layout();
  job.staged = job.gathers() ? memory_of(node_, job.copy.buffer) : job.copy.arrived.bytes;
  job.result.failure = find_moved(node_.caches);
  if (path.staging == Staging::kNone) {
    const std::shared_ptr<const transport::MappedPools> pools =
        channels_.pools(job.copy.key.channel);
    job.theirs = {pools, &pools->at(job.shape->name)};
    if (!job.has_valid_peer_slots())
      job.result.failure = {ErrorCode::kProtocol, "the sender named a slot outside its pool"};
  }
  if (job.result.failure) return finish(job);

  if (job.shape->on_gpu) {
    // Packing and converting take more for the same rate.
    const int least_sms = job.converts() ? 16 : job.packed() ? 8 : 1;
    const int usual_sms = path.max_sms > 0 ? std::max(path.max_sms, least_sms) : 0;
    job.max_sms = node_.max_sms > 0 ? node_.max_sms : usual_sms;
    gpu_->start(std::move(job));
  } else if (path.in_place) {
    host_.start_here(std::move(job));
  } else {
    host_.start_beside(std::move(job));
  }
}

void Copies::perform(const core::action::Recall& recall) {
  std::vector<CopyJob> recalled;
  host_.withdraw(recall.claim, recalled);
  if (gpu_) gpu_->withdraw(recall.claim, recalled);
  for (const CopyJob& job : recalled) finish(job);
}

transport::Activity Copies::poll() {
  std::vector<CopyJob> finished;
  transport::Activity activity = host_.poll(finished);
  if (gpu_) activity = std::max(activity, gpu_->poll(finished));
  if (finished.empty()) return activity;
  machine_.set_time(core::Time::clock::now());
  for (const CopyJob& job : finished) finish(job);
  return transport::Activity::kBusy;
}

void Copies::finish(const CopyJob& job) {
  timers_.erase(job.copy.key);
  metrics_.chunks += 1;
  core::Copied result = job.result;
  if (result.failure)
    result.failure->message.insert(0, node_.hello.shard.name() + " could not copy: ");
  machine_.on_copied(job.copy.key, result);
}

}  // namespace kvferry::engine
