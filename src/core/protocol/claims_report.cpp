// What a claim has moved, with whom, and how much of its time that took.

#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "core/protocol/claims.h"

namespace kvferry::core {
namespace {

/// Says whether that has started or stopped it.
bool set_clock(ClaimState& claim, Time now) {
  const bool runs = claim.moving_bindings > 0 || !claim.unreached.empty();
  if (claim.moving.runs() == runs) return false;
  claim.moving.set(runs, now);
  return true;
}

}  // namespace

void Claims::name_peer(ClaimState& claim, const std::string& instance) {
  if (claim.report.peer == instance) return;
  claim.report.peer = instance;
  node_.emit(action::Progress{claim.id, claim.report, claim.moving});
}

bool Claims::mark_moving(ClaimState& claim, Binding& binding, bool moving) {
  if (std::exchange(binding.moving, moving) != moving) claim.moving_bindings += moving ? 1 : -1;
  return set_clock(claim, node_.now);
}

void Claims::set_moving(ClaimState& claim, Binding& binding, bool moving) {
  if (mark_moving(claim, binding, moving))
    node_.emit(action::Progress{claim.id, claim.report, claim.moving});
}

void Claims::update_clock(ClaimState& claim) {
  if (set_clock(claim, node_.now))
    node_.emit(action::Progress{claim.id, claim.report, claim.moving});
}

void Claims::count(ClaimState& claim, Binding& binding, const Landed& chunk, bool still_moving) {
  mark_moving(claim, binding, still_moving);
  Report& report = claim.report;
  report.peer = binding.peer->hello.shard.instance;
  report.payload_bytes += chunk.payload_bytes;
  report.wire_bytes += chunk.wire_bytes;
  if (report.path.find(chunk.path) == std::string::npos && report.path.size() <= kMaxNameBytes)
    report.path += (report.path.empty() ? "" : "+") + chunk.path;
  node_.emit(action::Progress{claim.id, report, claim.moving, chunk.path, chunk.payload_bytes,
                              chunk.wire_bytes});
}

Outcome Claims::outcome_of(const ClaimState& claim) const {
  if (claim.role == Role::kSender) return {claim.id, claim.failure};
  const Duration moving = claim.moving.read(node_.now);
  return {claim.id,
          claim.failure,
          claim.report.peer,
          std::min(claim.report.payload_bytes, kMaxReportedBytes),
          std::min<Duration>(node_.now - claim.started - moving, kMaxDuration),
          std::min<Duration>(moving, kMaxDuration)};
}

}  // namespace kvferry::core
