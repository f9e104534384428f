// UCX has two routes to a peer, each a channel in its own right: messages and RDMA reads. The
// receiver tries those that the two nodes have, and tells the sender which carries which staging.

#include "transport/channel.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <deque>
#include <iterator>
#include <stdexcept>
#include <utility>

#include "base/log.h"
#include "transport/signals.h"
#include "transport/ucx/rdma_channel.h"
#include "transport/ucx/routes.h"

namespace kvferry::transport {
namespace {

using core::Staging;
using signal::UcxRoute;

template <typename Item>
void move_to_end(std::vector<Item>& from, std::vector<Item>& to) {
  std::ranges::move(from, std::back_inserter(to));
  from.clear();
}

class UcxChannel final : public Channel {
 public:
  UcxChannel(UcxRoutes& routes, const ChannelSetup& setup, Outbox& outbox)
      : routes_(routes),
        setup_(setup),
        outbox_(outbox),
        named_(routes.named() || setup.peer->hello.transports.size() == 1) {
    if (setup.sends()) {
      send(routes.offer(setup.interface));
    } else if (!named_ && !has_rdma_devices() && setup.peer->chunk_bytes[Staging::kGpu] == 0) {
      chosen_ = true;
      outbox_.paths.emplace();
    }
  }

  void on_signal(std::string_view bytes) override {
    const signal::BodyUnion body = signal::decode(bytes);
    const bool sends = setup_.sends();
    if (const auto* const offer = body.AsUcxOffer(); offer != nullptr && !sends) {
      if (!chosen_ && !offer_) plan(*offer);
    } else if (const auto* const attempt = body.AsUcxTry(); attempt != nullptr && sends) {
      if (chosen_) signal::refuse();
      begin(end_of(attempt->route), {setup_.interface, attempt->same_machine});
    } else if (const auto* const refusal = body.AsUcxRefusal(); refusal != nullptr && !sends) {
      End& end = end_of(refusal->route);
      end.lasting |= refusal->lasting;
      fail(end, fmt::format("at {}: {}", setup_.peer->name, refusal->reason));
    } else if (const auto* const choice = body.AsUcxChoice(); choice != nullptr && sends) {
      adopt(*choice);
    } else {
      const bool for_messages = body.AsUcxAddress() != nullptr || body.AsUcxWake() != nullptr;
      End& end = end_of(for_messages ? UcxRoute::Messages : UcxRoute::Rdma);
      if (!end.begun || end.early_signals.size() > 1) signal::refuse();
      if (end.preparing) {
        end.early_signals.emplace_back(bytes);
      } else if (!end.stopped) {
        guard(end, [&] { end.channel->on_signal(bytes); });
      }
    }
  }

  void carry(const Chunk& chunk) override {
    const End* const end = carriers_[chunk.staging];
    if (end == nullptr || end->stopped) return outbox_.carried.push_back(chunk.carried(false));
    end->channel->carry(chunk);
  }

  void withdraw(core::ChunkId id) override {
    for (const End& end : ends_) {
      if (end.channel && !end.stopped) end.channel->withdraw(id);
    }
  }

  Activity poll() override {
    Activity activity = Activity::kIdle;
    for (End& end : ends_) activity = std::max(activity, poll(end));
    const bool trying = std::ranges::any_of(
        ends_, [](const End& end) { return end.begun && !end.stopped && !end.outbox.paths; });
    if (!offer_ || chosen_ || closing_ || trying) return activity;
    go_on();
    return Activity::kBusy;
  }

  void close() override {
    closing_ = true;
    for (End& end : ends_) stop(end);
  }

  bool closed() const override {
    return std::ranges::none_of(ends_, [](const End& end) { return end.channel != nullptr; });
  }

 private:
  /// This end of one route.
  struct End {
    UcxRoute route;
    bool begun = false;
    bool stopped = false;
    /// As in PreparedRoute, at either end.
    bool lasting = false;
    std::shared_ptr<PreparedRoute> preparing = nullptr;
    std::vector<std::string> early_signals = {};
    gpu::Buffer ipc_proof = {};
    Outbox outbox = {};
    std::unique_ptr<Channel> channel = nullptr;
  };

  template <typename Signal>
  void send(Signal body) {
    outbox_.signals.push_back(signal::encode(std::move(body)));
  }

  void note(const std::string& text) {
    if (!text.empty()) notes_ += (notes_.empty() ? "" : "; ") + text;
  }

  End& end_of(UcxRoute route) {
    if (route > UcxRoute::MAX) signal::refuse();
    return ends_.at(static_cast<size_t>(route));
  }

  bool is_carrier(const End& end) const { return std::ranges::count(carriers_, &end) > 0; }

  // ---- One route ----

  void begin(End& end, UcxRoutes::MessageRequest request) {
    if (std::exchange(end.begun, true)) signal::refuse();
    guard(end, [&] {
      end.preparing = end.route == UcxRoute::Rdma ? routes_.prepare_rdma()
                                                  : routes_.prepare_messages(std::move(request));
    });
  }

  void open(End& end) {
    const std::shared_ptr<PreparedRoute> made = std::move(end.preparing);
    end.ipc_proof = std::exchange(made->ipc_proof, {});
    end.lasting = made->failure && made->lasting;
    if (made->failure) throw std::runtime_error(*made->failure);
    note(made->ipc_shortfall);
    const LatestRails latest = [this] { return routes_.latest_rails(); };
    end.channel = end.route == UcxRoute::Rdma
                      ? open_rdma_channel(routes_.node(), made->rails, latest, setup_, end.outbox)
                      : open_message_channel(std::move(made->messages), setup_, end.outbox);
    // Its address goes out even if the peer's is refused, so that the peer finds the same cause.
    move_to_end(end.outbox.signals, outbox_.signals);
    for (const std::string& signal : std::exchange(end.early_signals, {}))
      end.channel->on_signal(signal);
  }

  Activity poll(End& end) {
    if (end.preparing && !end.preparing->ready) return Activity::kWaiting;
    if (end.preparing) guard(end, [&] { open(end); });
    if (!end.channel) return Activity::kIdle;
    Activity activity = Activity::kWaiting;
    guard(end, [&] { activity = end.channel->poll(); });
    if (const auto fault = std::exchange(end.outbox.fault, {}); fault && !end.stopped) {
      fail(end, *fault);
      activity = Activity::kBusy;
    }
    if (!end.stopped) move_to_end(end.outbox.signals, outbox_.signals);
    move_to_end(end.outbox.carried, outbox_.carried);
    if (end.stopped && end.channel->closed()) {
      end.channel.reset();
      routes_.unmap(std::exchange(end.ipc_proof, {}));
    }
    return activity;
  }

  template <typename Call>
  void guard(End& end, Call call) {
    try {
      call();
    } catch (const std::runtime_error& error) {
      fail(end, error.what());
    }
  }

  /// A route that carries a path takes the whole channel with it. Another is only passed over.
  void fail(End& end, const std::string& reason) {
    if (end.stopped) return;
    if (is_carrier(end)) {
      if (!outbox_.fault) outbox_.fault = reason;
      return;
    }
    if (setup_.sends())
      send(signal::UcxRefusalT{.route = end.route, .reason = reason, .lasting = end.lasting});
    note(reason);
    stop(end);
  }

  void stop(End& end) {
    if (std::exchange(end.stopped, true)) return;
    if (end.preparing && end.preparing->ready)
      end.ipc_proof = std::exchange(end.preparing->ipc_proof, {});
    end.preparing.reset();
    if (end.channel) return end.channel->close();
    routes_.unmap(std::exchange(end.ipc_proof, {}));
  }

  // ---- Choosing ----

  void plan(const signal::UcxOfferT& offer) {
    const signal::UcxOfferT own = routes_.offer({});
    offer_ = offer;
    same_machine_ = offer.machine == own.machine;
    may_use_ipc_ = same_machine_ && offer.process != own.process && offer.gpu_staging &&
                   setup_.peer->chunk_bytes[Staging::kGpu] > 0;
    if (offer.rdma && has_rdma_devices()) untried_.push_back(UcxRoute::Rdma);
    if (named_ || may_use_ipc_)
      untried_.insert(same_machine_ ? untried_.begin() : untried_.end(), UcxRoute::Messages);
  }

  struct Candidate {
    End* end = nullptr;
    core::Path path = {};

    /// Within the machine, then RDMA, then UCX's TCP.
    int rank() const {
      return end == nullptr ? 0 : path.local ? 3 : end->route == UcxRoute::Rdma ? 2 : 1;
    }
  };

  Candidate best(Staging staging) {
    Candidate best;
    for (End& end : ends_) {
      if (end.stopped || !end.outbox.paths) continue;
      // "auto" has better ways than messages for host memory, and UCX offers cuda_ipc unproved.
      if (end.route == UcxRoute::Messages &&
          (staging == Staging::kHost ? !named_ : end.ipc_proof.size() == 0)) {
        continue;
      }
      for (const core::Path& path : *end.outbox.paths) {
        const Candidate candidate{&end, path};
        if (path.staging == staging && candidate.rank() > best.rank()) best = candidate;
      }
    }
    return best;
  }

  bool is_satisfied() {
    const bool has_host = best(Staging::kHost).rank() > 1;
    if (!may_use_ipc_) return has_host;
    return best(Staging::kGpu).rank() > 0 && (has_host || !named_);
  }

  void go_on() {
    if (untried_.empty() || is_satisfied()) return choose();
    const UcxRoute route = untried_.front();
    untried_.pop_front();
    send(signal::UcxTryT{.route = route, .same_machine = same_machine_});
    begin(end_of(route),
          {.interface = setup_.interface,
           .same_machine = same_machine_,
           .ipc_handle = may_use_ipc_ ? std::optional(offer_->ipc_handle) : std::nullopt,
           .needs_ipc = !named_});
  }

  void choose() {
    signal::UcxChoiceT choice;
    for (const Staging staging : {Staging::kHost, Staging::kGpu}) {
      const auto [end, path] = best(staging);
      if (end == nullptr) continue;
      choice.paths.push_back(
          std::make_unique<signal::UcxPathT>(signal::UcxPathT{.route = end->route,
                                                              .name = path.name,
                                                              .on_gpu = staging == Staging::kGpu,
                                                              .local = path.local,
                                                              .max_sms = path.max_sms}));
    }
    for (const End& end : ends_) note(end.outbox.shortfall);
    const bool both_named = routes_.named() && setup_.peer->hello.transports.size() == 1;
    const bool over_loopback = same_machine_ && setup_.interface.loopback;
    if (choice.paths.empty() && named_ && !both_named && !over_loopback)
      note(R"(UCX's TCP leaves a machine only with transport="ucx" on both sides)");
    // Unlike a refusal, a fault is reported and has the channel tried again later.
    const End& rdma = end_of(UcxRoute::Rdma);
    const bool rdma_failed = rdma.stopped && !rdma.lasting;
    if (rdma_failed && choice.paths.empty()) {
      chosen_ = true;
      outbox_.fault = notes_;
      return;
    }
    if (rdma_failed && best(Staging::kHost).rank() == 1)
      log::warn("UCX takes its TCP to {}: {}", setup_.peer->name, notes_);
    outbox_.shortfall = notes_;
    adopt(choice);
    send(std::move(choice));
  }

  void adopt(const signal::UcxChoiceT& choice) {
    if (std::exchange(chosen_, true)) signal::refuse();
    std::vector<core::Path> paths;
    for (const auto& path : choice.paths) {
      const Staging staging = path->on_gpu ? Staging::kGpu : Staging::kHost;
      End& end = end_of(path->route);
      // It has failed here meanwhile.
      if (end.stopped) throw std::runtime_error(notes_);
      if (!end.channel || path->max_sms < 0 || routes_.node().staging[staging].size() == 0)
        signal::refuse();
      carriers_[staging] = &end;
      paths.push_back(
          {.name = path->name, .staging = staging, .local = path->local, .max_sms = path->max_sms});
    }
    for (End& end : ends_) {
      if (!is_carrier(end)) stop(end);
    }
    outbox_.paths = std::move(paths);
  }

  UcxRoutes& routes_;
  ChannelSetup setup_;
  Outbox& outbox_;
  bool named_;  // by either side
  std::array<End, 2> ends_{End{UcxRoute::Messages}, End{UcxRoute::Rdma}};
  core::ByStaging<End*> carriers_{};
  std::string notes_;
  bool chosen_ = false;
  bool closing_ = false;
  // On a receiver.
  std::optional<signal::UcxOfferT> offer_;
  bool same_machine_ = false;
  bool may_use_ipc_ = false;
  std::deque<UcxRoute> untried_;
};

/// Over cuda_ipc the two processes may share a GPU, which takes some 150 us to change between them.
/// A larger GPU moves more in that time, and has more memory to spare.
core::ByStaging<ChunkSizes> chunk_sizes(Device device, bool confined) {
  if (!confined || !device.is_cuda()) return {{kHostChunks, kGpuChunks}};
  constexpr int64_t kStep = int64_t{16} << 20;
  const int64_t share = gpu::memory_bytes(device) / 1024 / kStep * kStep;
  return {{kHostChunks, {std::clamp(share, kGpuChunks.usual, 8 * kStep), kGpuChunks.most}}};
}

class UcxTransport final : public Transport {
 public:
  explicit UcxTransport(const NodeResources& node) : routes_(node) {}

  std::unique_ptr<Channel> open(const ChannelSetup& setup, Outbox& outbox) override {
    UcxLibrary::capture_log_of_this_thread();
    return std::make_unique<UcxChannel>(routes_, setup, outbox);
  }

 private:
  UcxRoutes routes_;
};

}  // namespace

TransportKind ucx_transport() {
  return {.name = "ucx",
          .chunk_sizes = chunk_sizes,
          .start = [](const NodeResources& node) -> std::unique_ptr<Transport> {
            return std::make_unique<UcxTransport>(node);
          }};
}

}  // namespace kvferry::transport
