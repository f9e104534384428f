#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/cache.h"
#include "kvferry/transfer.h"

namespace kvferry {

struct ReceiveOptions {
  /// Leading tokens that this side already holds. A group that is not named skips none.
  TokenCounts skip_tokens = int64_t{0};
  Seconds timeout = kDefaultTimeout;
  /// The slots are written after the work now queued on this stream. Host memory must be ready.
  Stream stream = nullptr;
  /// The `instance` that will send it. Once the two have met, it then waits for no coordinator.
  std::string sender = {};
  /// The stream may end at this token, or any later. A group that is not named must be whole.
  std::optional<TokenCounts> min_tokens = {};
};

struct FetchOptions {
  TokenCounts skip_tokens = int64_t{0};
  Seconds timeout = kDefaultTimeout;
  Stream stream = nullptr;
};

/// A transfer on the receiving side. Done means that every wanted byte is right, and visible to
/// any stream. After another end the wanted slots hold nothing of use.
class KVFERRY_API Incoming : public Transfer {
 public:
  /// Returns when a layer, by its global number, has arrived for all wanted tokens in every group.
  /// Throws as `wait` does, and std::invalid_argument if this rank lacks the layer.
  void wait_layer(int layer, std::optional<Seconds> timeout = std::nullopt) const;

  /// The senders' payload, once the transfer is done. Of several, that of the last pipeline stage
  /// and then of the lowest rank.
  std::optional<std::string> payload() const;

  /// By group, how many tokens the senders had, once the transfer is done.
  std::optional<std::map<std::string, int64_t>> num_tokens() const;

 private:
  friend class Receiver;
  using Transfer::Transfer;
};

/// The receiving side of one decode rank. Calls return at once, from any thread, and copy their
/// arguments. Closes when it and all its transfers have been destroyed.
class KVFERRY_API Receiver {
 public:
  Receiver(const KvCache& cache, const Options& options);
  Receiver(const CacheGroups& caches, const Options& options);

  /// Reserves slots for a request: one per token of the whole prompt, negative where the token is
  /// not wanted.
  Incoming receive(std::string_view request_id, Slots slots, const ReceiveOptions& options = {});
  Incoming receive(std::string_view request_id, const SlotGroups& slots,
                   const ReceiveOptions& options = {});

  /// Receives a standing offer, or its first tokens, from any instance that publishes it, and from
  /// another if that one goes. Each rank fetches for itself.
  Incoming fetch(std::string_view id, Slots slots, const FetchOptions& options = {});
  Incoming fetch(std::string_view id, const SlotGroups& slots, const FetchOptions& options = {});

  /// Transfers that have ended and that no `wait` or `poll` has reported. From the first call on
  /// all are kept. That one throws std::runtime_error if it comes too late for an end never seen.
  std::vector<Incoming> poll();

  /// A descriptor for epoll and the like, which is readable while `poll` has something to return.
  /// Neither read nor close it. From the first call on, all ends are kept for `poll`.
  int descriptor();

  /// Cancels a request on all ranks, even before this one has reserved slots for it.
  void cancel(std::string_view request_id);

  /// Moves the request's deadline on all ranks to at least `duration` from now, which keeps an
  /// offer alive while this side waits for free slots.
  void extend(std::string_view request_id, Seconds duration);

  /// Shows as draining and starts no more transfers, from now on. Waits up to `timeout` for the
  /// pending ones, cancels none, and says whether all have ended.
  bool drain(Seconds timeout);

  /// Lets pending transfers run for up to `drain`, cancels the rest and stops. When it returns, no
  /// slot is claimed. Later calls that start a transfer throw std::invalid_argument.
  void close(Seconds drain = Seconds::zero());

 private:
  friend class Node;
  friend struct engine::Access;
  explicit Receiver(std::shared_ptr<engine::Engine> engine) : engine_(std::move(engine)) {}

  Incoming reserve(std::string_view id, const SlotGroups& slots, const ReceiveOptions& options,
                   bool standing);

  std::shared_ptr<engine::Engine> engine_;
};

}  // namespace kvferry
