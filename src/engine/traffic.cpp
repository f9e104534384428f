#include "engine/traffic.h"

namespace kvferry::engine {
namespace {

constexpr std::array kDirections{"send", "receive"};
/// For what has found no place of its own, and for transfers that never met a peer.
constexpr const char* kOthers = "(others)";
constexpr const char* kNobody = "(none)";

}  // namespace

Traffic::Flow& Traffic::flow_of(std::string_view instance, core::Role role, core::Time now) {
  auto& peers = counts_.peers;
  if (instance.empty()) instance = kNobody;
  auto peer = peers.find(instance);
  if (peer == peers.end()) {
    if (peers.size() >= kMaxPeers && now >= next_sweep_) {
      std::erase_if(peers, [&](const auto& old) { return old.second.last_used + kIdleTime < now; });
      next_sweep_ = now + std::chrono::seconds(1);
    }
    peer = peers.try_emplace(std::string(peers.size() < kMaxPeers ? instance : kOthers)).first;
  }
  peer->second.last_used = now;
  Flow& flow = peer->second.flows[core::number(role)];
  flow.used = true;
  return flow;
}

void Traffic::on_progress(core::Role role, const core::action::Progress& progress, core::Time now) {
  const std::lock_guard lock(mutex_);
  auto& paths = flow_of(progress.report.peer, role, now).paths;
  if (progress.path.empty()) return;
  auto path = paths.find(progress.path);
  if (path == paths.end())
    path = paths.try_emplace(paths.size() < kMaxPaths ? progress.path : kOthers).first;
  for (Bytes* const bytes : {&counts_.bytes, &path->second}) {
    bytes->payload += static_cast<double>(progress.payload_bytes);
    bytes->wire += static_cast<double>(progress.wire_bytes);
  }
}

void Traffic::on_end(core::Role role, const core::action::End& end, core::Time now) {
  const double waiting_s = end.report.waiting_seconds;
  const double moving_s = end.report.seconds - waiting_s;
  const std::lock_guard lock(mutex_);
  ++counts_.outcomes.at(end.failure ? core::number(end.failure->code) : 0);
  if (end.failure && end.failure->code == ErrorCode::kCancelled) return;
  Flow& flow = flow_of(end.report.peer, role, now);
  (end.failure ? flow.failed : flow.done) += 1;
  flow.waiting_s += waiting_s;
  flow.moving_s += moving_s;
  if (end.failure) return;
  counts_.waiting[core::number(role)].add(waiting_s);
  counts_.moving[core::number(role)].add(moving_s);
}

void Traffic::write(metrics::Page& page, const TransferTable& table) const {
  Counts counts = [this] {
    const std::lock_guard lock(mutex_);
    return counts_;
  }();
  for (const std::shared_ptr<TransferState>& transfer : table.pending()) {
    const std::optional<std::string> peer = transfer->moving_with();
    if (!peer) continue;
    Flow& flow = counts.peers[counts.peers.contains(*peer) ? *peer : kOthers]
                     .flows[core::number(transfer->role())];
    flow.used = true;
    flow.moving += 1;
  }

  page.family("payload_bytes_total", "Bytes of the cache that have landed in a receiver's pages.")
      .value(counts.bytes.payload);
  page.family("wire_bytes_total", "What those bytes took on the wire.").value(counts.bytes.wire);
  page.outcomes("", counts.outcomes);
  const auto by_direction = [&](const std::array<metrics::Histogram, 2>& histograms) {
    for (size_t role = 0; role < kDirections.size(); ++role)
      page.value({{"direction", kDirections[role]}}, histograms[role]);
  };
  page.family("transfer_waiting_seconds", "How long transfers that are done had nothing to move.");
  by_direction(counts.waiting);
  page.family("transfer_moving_seconds", "The rest of their time.");
  by_direction(counts.moving);
  write_peers(page, counts);
}

void Traffic::write_peers(metrics::Page& page, const Counts& counts) {
  const auto each_flow = [&](const auto& write) {
    for (const auto& [name, peer] : counts.peers) {
      for (size_t role = 0; role < kDirections.size(); ++role) {
        if (peer.flows[role].used)
          write(metrics::Labels{{"peer", name}, {"direction", kDirections[role]}},
                peer.flows[role]);
      }
    }
  };
  const auto by_peer = [&](const char* name, const char* help, double Flow::*figure) {
    page.family(name, help);
    each_flow(
        [&](const metrics::Labels& labels, const Flow& flow) { page.value(labels, flow.*figure); });
  };
  const auto by_path = [&](const char* name, const char* help, double Bytes::*figure) {
    page.family(name, help);
    each_flow([&](metrics::Labels labels, const Flow& flow) {
      labels.emplace_back("path", "");
      for (const auto& [path, bytes] : flow.paths) {
        labels.back().second = path;
        page.value(labels, bytes.*figure);
      }
    });
  };
  by_path("peer_payload_bytes_total", "Bytes of the cache that have landed.", &Bytes::payload);
  by_path("peer_wire_bytes_total", "What those bytes took on the wire.", &Bytes::wire);
  by_peer("peer_transfers_done_total", "Transfers that ended as done.", &Flow::done);
  by_peer("peer_transfers_failed_total", "Transfers that failed, cancels apart.", &Flow::failed);
  by_peer("peer_waiting_seconds_total", "How long those two had nothing to move.",
          &Flow::waiting_s);
  by_peer("peer_moving_seconds_total", "The rest of their time.", &Flow::moving_s);
  by_peer("peer_moving_transfers", "Pending transfers that have something to move.", &Flow::moving);
}

}  // namespace kvferry::engine
