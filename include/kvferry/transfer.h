#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "kvferry/error.h"
#include "kvferry/export.h"
#include "kvferry/options.h"
#include "kvferry/slots.h"

namespace kvferry {

namespace engine {
struct Access;
class Engine;
class TransferState;
}  // namespace engine

/// A transfer leaves kPending exactly once. From then on the engine does not touch its slots.
enum class State : uint8_t { kPending, kDone, kFailed, kCancelled };

/// "pending", "done", "failed" or "cancelled".
KVFERRY_API std::string_view to_string(State state);

/// One slot list per cache group.
using SlotGroups = std::map<std::string, Slots>;

/// A number of tokens: one figure for every group, or one per group name.
using TokenCounts = std::variant<int64_t, std::map<std::string, int64_t>>;

/// What a transfer has moved on this rank. Bytes count once they are in the receiver's pages.
struct Report {
  /// What carried the bytes, such as "ucx/tcp"; several are joined by "+". Empty if none moved.
  std::string path = {};
  /// Bytes of the cache; where it is converted, in the narrower dtype.
  int64_t payload_bytes = 0;
  /// Bytes given to the transport, padding included.
  int64_t wire_bytes = 0;
  /// From the call that started the transfer to its end, or to now.
  double seconds = 0;
  /// The other side's instance, once it is known. Of a standing offer or a fetch, the latest.
  std::string peer = {};
  /// The part of `seconds` in which there was nothing to move: the other side had not come, or all
  /// that was pushed had landed. The rest is the path's, with the queue for it.
  double waiting_seconds = 0;
  /// The transfer has ended, so these figures are its last.
  bool ended = false;
};

/// One rank's part in the hand-over of one request. Copies refer to the same transfer, and keep
/// their Sender or Receiver running. Dropping them cancels nothing. Safe to use from any thread.
class KVFERRY_API Transfer {
 public:
  const std::string& request_id() const;
  State state() const;
  /// Set once the transfer has failed or been cancelled.
  std::optional<TransferError> error() const;
  /// Live while the transfer is pending.
  Report report() const;

  /// Returns when the transfer is done. Throws TransferError on the other ends, and TimeoutError if
  /// it is still pending after `timeout`.
  void wait(std::optional<Seconds> timeout = std::nullopt) const;

  /// Ends the transfer on all ranks, unless it has ended here. With `wait`, returns when the slots
  /// are free, which takes no answer from any peer.
  void cancel(bool wait = false) const;

  /// Calls `callback` once when the transfer has ended, in whatever state: before returning if it
  /// has already, and otherwise on the node's thread, where no other transfer moves meanwhile.
  /// There it may start, read, cancel and drop anything, but a call that would wait throws
  /// std::invalid_argument. What it throws there is logged.
  void on_end(std::function<void()> callback) const;

  friend bool operator==(const Transfer& a, const Transfer& b) { return a.shared_ == b.shared_; }

 protected:
  Transfer(std::shared_ptr<engine::Engine> engine, std::shared_ptr<engine::TransferState> transfer)
      : engine_(std::move(engine)), shared_(std::move(transfer)) {}

  /// Throws std::invalid_argument in a forked child.
  engine::Engine& engine() const;
  const std::shared_ptr<engine::TransferState>& shared() const { return shared_; }

 private:
  friend struct engine::Access;

  std::shared_ptr<engine::Engine> engine_;
  std::shared_ptr<engine::TransferState> shared_;
};

}  // namespace kvferry
