#include "transport/ucx/rdma_channel.h"

#include <asio/steady_timer.hpp>
#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <stdexcept>
#include <utility>

#include "base/log.h"
#include "transport/outstanding.h"
#include "transport/ucx/connection.h"

namespace kvferry::transport {
namespace {

using core::ChunkId;
using core::Staging;

/// That a sender may offer at once, and over time.
constexpr size_t kMaxRemoteRails = 8;
constexpr size_t kMaxKnownRemotes = 256;
constexpr core::Duration kLeastProofTime = std::chrono::seconds(2);
/// Between two attempts at a pair of rails, doubling.
constexpr core::Duration kShortestRest = std::chrono::seconds(1);
constexpr core::Duration kLongestRest = std::chrono::seconds(16);

std::string gpu_shortfall_of(const std::vector<Rail*>& rails) {
  const auto reaches = [](const Rail* rail) { return rail->reaches(Staging::kGpu); };
  return std::ranges::any_of(rails, reaches) ? "" : rails.front()->gpu_shortfall();
}

/// Says whether that has changed them. Where no port is active, they stay.
bool follow(const LatestRails& latest, std::vector<Rail*>& rails) {
  std::vector<Rail*> chosen = latest();
  if (chosen.empty() || chosen == rails) return false;
  rails = std::move(chosen);
  return true;
}

class RdmaSender final : public Channel {
 public:
  RdmaSender(const NodeResources& node, std::vector<Rail*> rails, LatestRails latest,
             Outbox& outbox)
      : node_(node),
        rails_(std::move(rails)),
        latest_(std::move(latest)),
        outbox_(outbox),
        lent_(outbox) {
    offer_rails();
  }

  void on_signal(std::string_view bytes) override {
    const signal::BodyUnion body = signal::decode(bytes);
    if (body.AsChunkFreed() == nullptr) signal::refuse();
    lent_.answer(ChunkId{body.AsChunkFreed()->chunk}, true);
  }

  void carry(const Chunk& chunk) override {
    lent_.add(chunk);
    if (follow(latest_, rails_)) offer_rails();
    outbox_.signals.push_back(signal::encode(
        signal::ChunkReadyT{.chunk = core::number(chunk.id),
                            .offset = chunk.bytes.data() - node_.staging[chunk.staging].data(),
                            .bytes = std::ssize(chunk.bytes),
                            .packed = chunk.packed}));
  }

  Activity poll() override { return Activity::kIdle; }
  void close() override { lent_.fail_all(); }
  bool closed() const override { return true; }

 private:
  void offer_rails() {
    signal::UcxRailsT offer;
    for (const Rail* const rail : rails_)
      offer.rails.push_back(std::make_unique<signal::UcxRailT>(rail->describe()));
    offer.gpu_shortfall = gpu_shortfall_of(rails_);
    outbox_.signals.push_back(signal::encode(std::move(offer)));
  }

  const NodeResources& node_;
  std::vector<Rail*> rails_;
  LatestRails latest_;
  Outbox& outbox_;
  Outstanding lent_;
};

/// Keeps every rail of either side connected to some rail of the other that it reaches. It mends
/// connections only while it is polled for chunks, so an idle peer costs nothing.
class RdmaReceiver final : public Channel {
 public:
  RdmaReceiver(const NodeResources& node, std::vector<Rail*> rails, LatestRails latest,
               const ChannelSetup& setup, Outbox& outbox)
      : rails_(std::move(rails)),
        latest_(std::move(latest)),
        setup_(setup),
        proof_time_(std::max(kLeastProofTime, node.hello.lease / 2)),
        outbox_(outbox),
        expected_(outbox) {}

  ~RdmaReceiver() override {
    for (Rail* const rail : known_rails_) rail->reader().remove_waiter(setup_.wake);
  }
  RdmaReceiver(const RdmaReceiver&) = delete;
  RdmaReceiver& operator=(const RdmaReceiver&) = delete;

  void on_signal(std::string_view bytes) override {
    signal::BodyUnion body = signal::decode(bytes);
    if (body.AsUcxRails() != nullptr) return meet(std::move(*body.AsUcxRails()));
    if (!opened_ || body.AsChunkReady() == nullptr) signal::refuse();
    on_ready(*body.AsChunkReady());
  }

  void carry(const Chunk& room) override {
    expected_.add(room);
    if (follow(latest_, rails_)) pair_up();
  }

  void withdraw(ChunkId id) override { expected_.answer(id, false); }

  Activity poll() override {
    if (pairs_.empty()) return Activity::kIdle;
    const core::Time now = core::Time::clock::now();
    Activity activity = Activity::kIdle;
    if (!closing_ && (!opened_ || !queued_.empty()) && connect_next(now))
      activity = Activity::kBusy;
    start_reads(now);
    for (Rail* const rail : known_rails_) activity = std::max(activity, poll_rail(*rail));
    for (Pair& pair : pairs_) activity = std::max(activity, reap(pair, now));
    if (closing_) return activity;
    if (!opened_ && activity != Activity::kBusy) conclude_opening(now);
    if (!opened_) return std::max(activity, Activity::kWaiting);
    for (const Staging staging : {Staging::kHost, Staging::kGpu}) {
      if (offered_[staging] && least_busy(staging) == nullptr && !outbox_.fault)
        outbox_.fault = "RDMA has lost its last rail: " + failures();
    }
    return activity;
  }

  void close() override {
    closing_ = true;
    expected_.fail_all();
    for (const RdmaRead& read : std::exchange(queued_, {})) on_end(read, false);
    for (Pair& pair : pairs_) {
      if (pair.connection) pair.connection->fail("closed");
    }
  }

  bool closed() const override {
    return std::ranges::none_of(pairs_,
                                [](const Pair& pair) { return pair.connection != nullptr; });
  }

 private:
  struct Pair {
    Rail* local;
    const signal::UcxRailT* remote;
    std::unique_ptr<RdmaConnection> connection = nullptr;
    /// When the connection was begun or, without one, when the next may be.
    core::Time time = {};
    /// When a read last ended, or its only one began.
    core::Time moved = {};
    core::Duration rest = kShortestRest;
    std::string failure = {};
    bool has_carried = false;
    /// One of its rails is no longer chosen. It serves only while no other can, and is not mended.
    bool spare = false;

    bool proved() const { return connection && connection->proved(); }
    bool proving() const { return connection && connection->proving(); }
    std::string name() const { return local->port() + " to " + remote->port; }
  };

  void meet(signal::UcxRailsT offer) {
    const auto is_whole = [](const auto& rail) {
      return rail && !rail->address.empty() && rail->host && rail->gpu && !rail->host->key.empty();
    };
    if (offer.rails.empty() || offer.rails.size() > kMaxRemoteRails ||
        known_remotes_.size() > kMaxKnownRemotes || !std::ranges::all_of(offer.rails, is_whole)) {
      throw std::runtime_error("the sender's list of rails is malformed");
    }
    if (remotes_.empty()) met_ = core::Time::clock::now();
    remotes_.clear();
    for (const auto& rail : offer.rails) {
      const std::string address(rail->address.begin(), rail->address.end());
      remotes_.push_back(&known_remotes_.try_emplace(address, std::move(*rail)).first->second);
    }
    remote_shortfall_ = std::move(offer.gpu_shortfall);
    pair_up();
  }

  /// Machines of a kind number their rails alike, so the n-th tries the n-th first.
  void pair_up() {
    known_rails_.insert(rails_.begin(), rails_.end());
    std::vector<Pair> earlier = std::exchange(pairs_, {});
    for (size_t shift = 0; shift < remotes_.size(); ++shift) {
      for (size_t local = 0; local < rails_.size(); ++local) {
        Pair& pair =
            pairs_.emplace_back(Pair{rails_[local], remotes_[(local + shift) % remotes_.size()]});
        const auto same = std::ranges::find_if(earlier, [&](const Pair& other) {
          return other.local == pair.local && other.remote == pair.remote;
        });
        if (same == earlier.end()) continue;
        pair = std::move(*same);
        pair.spare = false;
        earlier.erase(same);
      }
    }
    for (Pair& pair : earlier) {
      if (pair.connection) pairs_.emplace_back(std::move(pair)).spare = true;
    }
  }

  /// Makes one connection at most, because each takes the NIC's firmware a moment.
  bool connect_next(core::Time now) {
    // A connection that is slow to prove itself no longer keeps its rails from trying others.
    const auto serves = [&](const Pair& pair) {
      return !pair.spare &&
             (pair.proved() || (pair.proving() && now < pair.time + proof_time_ / 3));
    };
    for (Pair& pair : pairs_) {
      if (pair.connection || pair.spare) continue;
      if (now < pair.time || (!opened_ && !pair.failure.empty())) continue;
      const auto has = [&](auto end) {
        return std::ranges::any_of(
            pairs_, [&](const Pair& other) { return other.*end == pair.*end && serves(other); });
      };
      if (has(&Pair::local) && has(&Pair::remote)) continue;
      pair.connection = std::make_unique<RdmaConnection>(*pair.local, *pair.remote, setup_.wake);
      pair.time = now;
      return true;
    }
    return false;
  }

  void conclude_opening(core::Time now) {
    const Pair* const host = least_busy(Staging::kHost);
    const Pair* const gpu = least_busy(Staging::kGpu);
    const bool worth_waiting = std::ranges::any_of(pairs_, [&](const Pair& pair) {
      const bool reaches_gpus =
          pair.local->reaches(Staging::kGpu) && !pair.remote->gpu->key.empty();
      return pair.proving() && (host == nullptr || (gpu == nullptr && reaches_gpus));
    });
    if (worth_waiting && now < met_ + proof_time_) return;
    if (host == nullptr) throw std::runtime_error("no RDMA rail reaches the peer: " + failures());
    opened_ = offered_[Staging::kHost] = true;
    outbox_.paths = {{.name = "ucx/" + host->connection->transport()}};
    if (gpu != nullptr) {
      offered_[Staging::kGpu] = true;
      outbox_.paths->push_back(
          {.name = "ucx/" + gpu->connection->transport(), .staging = Staging::kGpu});
    } else {
      outbox_.shortfall = remote_shortfall_.empty() ? gpu_shortfall_of(rails_)
                                                    : "at the sender, " + remote_shortfall_;
    }
  }

  void on_ready(const signal::ChunkReadyT& ready) {
    std::optional<Chunk> room = expected_.take(ChunkId{ready.chunk});
    if (!room) return release(ChunkId{ready.chunk});
    const signal::UcxRailT& rail = *remotes_.front();
    const int64_t size = (room->staging == Staging::kGpu ? rail.gpu : rail.host)->bytes;
    if (ready.offset < 0 || ready.bytes < 0 || ready.bytes > std::ssize(room->bytes) ||
        size < ready.bytes || ready.offset > size - ready.bytes) {
      outbox_.carried.push_back(room->carried(false));
      throw std::runtime_error("the sender named a chunk that is too large or outside its staging");
    }
    room->bytes = room->bytes.first(ready.bytes);
    room->packed = ready.packed;
    queued_.push_back({*room, ready.offset});
  }

  /// Equally busy ones take turns.
  Pair* least_busy(Staging staging) {
    const auto load = [](const Pair& pair) {
      return std::pair(pair.spare, pair.connection->reads());
    };
    Pair* best = nullptr;
    for (size_t step = 0; step < pairs_.size(); ++step) {
      Pair& pair = pairs_[(turn_ + step) % pairs_.size()];
      if (!pair.proved() || !pair.connection->carries(staging)) continue;
      if (best == nullptr || load(pair) < load(*best)) best = &pair;
    }
    return best;
  }

  void start_reads(core::Time now) {
    std::erase_if(queued_, [&](const RdmaRead& read) {
      Pair* const pair = least_busy(read.chunk.staging);
      if (pair == nullptr) return false;
      turn_ = pair - pairs_.data() + 1;
      pair->has_carried = true;
      if (pair->connection->reads() == 0) pair->moved = now;
      pair->connection->read(read);
      return true;
    });
  }

  /// A rail wakes only the channels that have something under way on it.
  Activity poll_rail(Rail& rail) {
    const bool waits = std::ranges::any_of(pairs_, [&](const Pair& pair) {
      return pair.local == &rail && pair.connection &&
             (pair.connection->busy() || pair.connection->failure());
    });
    if (!waits) {
      rail.reader().remove_waiter(setup_.wake);
      return Activity::kIdle;
    }
    rail.reader().add_waiter(setup_.wake);
    return rail.reader().poll(setup_.loop);
  }

  Activity reap(Pair& pair, core::Time now) {
    if (!pair.connection) return Activity::kIdle;
    RdmaConnection& connection = *pair.connection;
    const bool was_busy = connection.busy();
    const size_t reads = connection.reads();
    connection.reap([this](const RdmaRead& read, bool whole) { on_end(read, whole); });
    if (connection.proving() && now >= pair.time + proof_time_) connection.fail("no answer");
    if (connection.reads() != reads) pair.moved = now;
    // A NIC may retry for ever, as Soft-RoCE does where only the short packets of a read arrive.
    if (connection.reads() > 0)
      now < pair.moved + 2 * proof_time_ ? set_alarm() : connection.fail("its reads have stalled");
    if (connection.proved()) pair.rest = kShortestRest;
    if (connection.failure() && !connection.busy()) {
      give_up(pair, now);
      return Activity::kBusy;
    }
    if (connection.busy() != was_busy || connection.reads() != reads) return Activity::kBusy;
    return connection.proved() ? Activity::kIdle : Activity::kWaiting;
  }

  /// Asks for a poll within a second.
  void set_alarm() {
    if (alarm_) return;
    alarm_ = std::make_shared<asio::steady_timer>(setup_.loop.context(), std::chrono::seconds(1));
    alarm_->async_wait([this, alive = std::weak_ptr(alarm_)](std::error_code /*cancelled*/) {
      if (alive.expired()) return;
      alarm_.reset();
      setup_.wake();
    });
  }

  void give_up(Pair& pair, core::Time now) {
    const log::Level level = std::exchange(pair.has_carried, false) ? log::Level::kWarn
                             : pair.failure.empty()                 ? log::Level::kInfo
                                                                    : log::Level::kDebug;
    pair.failure = *pair.connection->failure();
    pair.connection.reset();
    pair.time = now + std::exchange(pair.rest, std::min(2 * pair.rest, kLongestRest));
    if (!closing_)
      log::at(level, "RDMA from {} of {}: {}", pair.name(), setup_.peer->name, pair.failure);
  }

  void on_end(const RdmaRead& read, bool whole) {
    if (!whole && !closing_) return queued_.push_back(read);
    outbox_.carried.push_back(read.chunk.carried(whole && !closing_));
    if (!closing_) release(read.chunk.id);
  }

  void release(ChunkId id) {
    outbox_.signals.push_back(signal::encode(signal::ChunkFreedT{.chunk = core::number(id)}));
  }

  /// Of the pairs that were tried first.
  std::string failures() const {
    std::string text;
    for (const Pair& pair : std::span(pairs_).first(rails_.size())) {
      const std::string& earlier = pair.failure.empty() ? "no answer" : pair.failure;
      text += fmt::format("{}{}: {}", text.empty() ? "" : ", ", pair.name(),
                          pair.connection ? pair.connection->failure().value_or(earlier) : earlier);
    }
    return text;
  }

  std::vector<Rail*> rails_;
  LatestRails latest_;
  ChannelSetup setup_;
  core::Duration proof_time_;
  Outbox& outbox_;
  Outstanding expected_;
  std::vector<const signal::UcxRailT*> remotes_;
  std::string remote_shortfall_;
  // All that either side has ever chosen, the sender's by their addresses.
  std::set<Rail*> known_rails_;
  std::map<std::string, signal::UcxRailT> known_remotes_;
  core::Time met_;
  std::vector<Pair> pairs_;
  size_t turn_ = 0;
  std::shared_ptr<asio::steady_timer> alarm_;
  std::deque<RdmaRead> queued_;
  core::ByStaging<bool> offered_{};
  bool opened_ = false;
  bool closing_ = false;
};

}  // namespace

std::unique_ptr<Channel> open_rdma_channel(const NodeResources& node, std::vector<Rail*> rails,
                                           LatestRails latest, const ChannelSetup& setup,
                                           Outbox& outbox) {
  if (setup.sends())
    return std::make_unique<RdmaSender>(node, std::move(rails), std::move(latest), outbox);
  return std::make_unique<RdmaReceiver>(node, std::move(rails), std::move(latest), setup, outbox);
}

}  // namespace kvferry::transport
