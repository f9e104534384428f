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

struct SendOptions {
  Seconds timeout = kDefaultTimeout;
  /// The slots are read after the work now queued on this stream. Host memory must be ready.
  Stream stream = nullptr;
  /// Up to 1 MiB of opaque bytes for the receivers that read from this rank.
  std::optional<std::string> payload = {};
};

struct PublishOptions {
  /// How long the offer stands.
  Seconds timeout{600};
  Stream stream = nullptr;
  std::optional<std::string> payload = {};
};

struct OpenOptions {
  /// Left out, the receivers' count is adopted.
  std::optional<TokenCounts> num_tokens = {};
  Seconds timeout = kDefaultTimeout;
  std::optional<std::string> payload = {};
  /// The payload will be given to `finish`, and the transfer does not end before that.
  bool payload_later = false;
};

struct PushOptions {
  /// The position in the request of the first slot's token.
  int64_t first_token = 0;
  /// Global layer numbers. Left out, all that the group has on this rank.
  std::optional<std::vector<int>> layers = {};
  /// Required when there are several groups.
  std::optional<std::string> group = {};
  Stream stream = nullptr;
};

struct FinishOptions {
  std::optional<std::string> payload = {};
  /// The stream ends here. If that is before the reserved slots do, the receivers need
  /// `min_tokens`.
  std::optional<TokenCounts> num_tokens = {};
};

/// A transfer on the sending side. Done means that this rank's part is no longer needed.
class KVFERRY_API Outgoing : public Transfer {
 public:
  /// Offers some tokens of some layers, in any order. Throws std::invalid_argument if any of it was
  /// pushed before, or if a token comes with another slot than before. Does nothing once the
  /// transfer has ended, which it does by itself when all that is wanted has arrived.
  void push(Slots slots, const PushOptions& options = {}) const;

  /// Says that nothing more will be pushed: the transfer fails if anything wanted is missing.
  void finish(const std::optional<std::string>& payload = std::nullopt) const;
  void finish(const FinishOptions& options) const;

  /// By group, how many leading tokens none of this rank's receivers wants. Empty until they have
  /// all reserved.
  std::optional<std::map<std::string, int64_t>> skip_tokens() const;

 private:
  friend class Sender;
  using Transfer::Transfer;
};

/// The sending side of one prefill rank. Calls return at once, from any thread, and copy their
/// arguments. Closes when it and all its transfers have been destroyed.
class KVFERRY_API Sender {
 public:
  Sender(const KvCache& cache, const Options& options);
  Sender(const CacheGroups& caches, const Options& options);

  /// Offers a whole request: one slot per token, negative where this side lacks the token.
  Outgoing send(std::string_view request_id, Slots slots, const SendOptions& options = {});
  Outgoing send(std::string_view request_id, const SlotGroups& slots,
                const SendOptions& options = {});

  /// Makes a standing offer, which any number of instances fetch, whole or a prefix of it. It ends
  /// only by its cancel, its deadline or this node's close. Each rank publishes for itself.
  Outgoing publish(std::string_view id, Slots slots, const PublishOptions& options = {});
  Outgoing publish(std::string_view id, const SlotGroups& slots,
                   const PublishOptions& options = {});

  /// Offers a request whose contents follow through Outgoing::push.
  Outgoing open(std::string_view request_id, const OpenOptions& options = {});

  /// Transfers that have ended and that no `wait` or `poll` has reported. From the first call on
  /// all are kept. That one throws std::runtime_error if it comes too late for an end never seen.
  std::vector<Outgoing> poll();

  /// A descriptor for epoll and the like, which is readable while `poll` has something to return.
  /// Neither read nor close it. From the first call on, all ends are kept for `poll`.
  int descriptor();

  /// Cancels a request on all ranks, even before this one has offered it.
  void cancel(std::string_view request_id);

  /// Moves the request's deadline on all ranks to at least `duration` from now.
  void extend(std::string_view request_id, Seconds duration);

  /// Shows as draining and starts no more transfers, from now on. Waits up to `timeout` for the
  /// pending ones, cancels none, and says whether all have ended.
  bool drain(Seconds timeout);

  /// Lets pending transfers run for up to `drain`, cancels the rest and stops. When it returns, no
  /// slot is claimed. Later calls that start a transfer throw std::invalid_argument.
  void close(Seconds drain = Seconds::zero());

  /// After `close`: a receiver was not seen to unmap the GPU pools, so they must never be freed.
  /// Their `owner`s are kept for good.
  bool still_lends_pools() const;

 private:
  friend class Node;
  friend struct engine::Access;
  explicit Sender(std::shared_ptr<engine::Engine> engine) : engine_(std::move(engine)) {}

  Outgoing offer(std::string_view id, const SlotGroups& slots, const SendOptions& options,
                 bool standing);

  std::shared_ptr<engine::Engine> engine_;
};

}  // namespace kvferry
