#pragma once

#include <map>
#include <optional>

#include "engine/channel_table.h"
#include "engine/copier.h"

namespace kvferry::engine {

/// Runs the gathers and scatters that the machine asks for, and tells it what came of each. It
/// belongs to the node's thread.
class Copies {
 public:
  Copies(net::EventLoop& loop, const transport::NodeResources& node, core::NodeMachine& machine,
         const ChannelTable& channels, Metrics& metrics);

  void perform(core::action::Copy& copy);
  void perform(const core::action::Recall& recall);
  transport::Activity poll();

 private:
  void finish(const CopyJob& job);

  const transport::NodeResources& node_;
  core::NodeMachine& machine_;
  const ChannelTable& channels_;
  Metrics& metrics_;
  std::map<core::ChunkKey, StageTimer> timers_;
  HostCopier host_;
  std::optional<GpuCopier> gpu_;
};

}  // namespace kvferry::engine
