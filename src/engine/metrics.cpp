#include "engine/metrics.h"

#include <numeric>

#include "gpu/trace.h"

namespace kvferry::engine {
namespace {

constexpr std::array kStageNames{"waiting", "gather", "wire", "scatter"};
constexpr std::array kRangeNames{"kvferry waiting", "kvferry gather", "kvferry wire",
                                 "kvferry scatter"};

}  // namespace

void Readiness::set_draining() {
  const std::lock_guard lock(mutex_);
  draining_ = true;
}

void Readiness::set_trouble(const std::optional<core::Failure>& trouble) {
  const std::lock_guard lock(mutex_);
  trouble_ = trouble;
}

Readiness::Verdict Readiness::verdict() const {
  const std::lock_guard lock(mutex_);
  if (draining_) return {"draining", "draining: this node starts no more transfers"};
  if (!trouble_) return {"ready"};
  const std::string_view state = to_string(trouble_->code);
  return {state, fmt::format("{}: {}", state, trouble_->message)};
}

std::string Metrics::page(const Settings& settings, const TransferTable& table,
                          bool stalled) const {
  const core::NodeConfig& node = settings.node;
  metrics::Page page;
  page.family("node_info", "Always 1; the label names this rank.")
      .value("name", node.hello.shard.name(), 1);
  page.family("node_state", "1 for the state that /readyz gives.");
  const std::string_view current = stalled ? "stalled" : readiness.verdict().state;
  for (const std::string_view state : {"ready", "draining", "refused", "unreachable", "stalled"})
    page.value("state", state, state == current ? 1 : 0);
  page.family("tokens", "How many tokens it accepts.").value(settings.key.count_tokens());
  traffic.write(page, table);
  page.family("chunks_total", "Chunks gathered or scattered.").value(chunks);
  page.family("path_fallbacks_total",
              "Times that a path from a sender had a fault, and one that works was found.")
      .value(path_fallbacks);
  page.family("stage_seconds_total", "Time in each stage, summed over all that was in it at once.");
  for (size_t stage = 0; stage < kStageNames.size(); ++stage) {
    page.value("stage", kStageNames[stage], stage_seconds[stage]);
  }
  page.family("pending_transfers", "Transfers that have not ended.").value(pending_transfers);
  page.family("staging_slots", "Chunks that there is room for.")
      .value(std::accumulate(node.buffers.begin(), node.buffers.end(), 0));
  page.family("staging_slots_in_use", "Chunks under way.").value(staging_in_use);
  page.family("held_pages", "Slots that pending transfers claim, in pages.");
  for (size_t group = 0; group < node.page_sizes.size(); ++group) {
    page.value("group", node.hello.shard.groups[group].name,
               static_cast<double>(settings.cache(group).claimed_slots()) / node.page_sizes[group]);
  }
  return page.text();
}

StageTimer::StageTimer(Metrics& metrics, Stage stage)
    : seconds_(metrics.stage_seconds[core::number(stage)]),
      start_(core::Time::clock::now()),
      range_(gpu::begin_range(kRangeNames[core::number(stage)])) {}

StageTimer::~StageTimer() {
  gpu::end_range(range_);
  seconds_ += Seconds(core::Time::clock::now() - start_).count();
}

}  // namespace kvferry::engine
