#include "engine/node_thread.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "core/protocol/receiver_machine.h"
#include "engine/resources.h"

namespace kvferry::engine {
namespace {

using namespace std::chrono_literals;
using transport::Activity;
namespace action = core::action;

/// The longest between two looks at something that cannot wake the loop, such as a GPU's event.
constexpr core::Duration kLongestNap = 1ms;
/// How long a closing node waits for channels to stop and for receivers to unmap its pools.
constexpr core::Duration kPartingTime = 3s;

core::Time now() { return core::Time::clock::now(); }

core::Duration choose_spin_time(Device device) {
  return !net::has_cores_to_spin() ? 0us : device.is_cuda() ? 300us : 50us;
}

std::optional<net::Listener> listen(net::EventLoop& loop, const Settings& settings,
                                    std::function<void(net::Link)> on_link) {
  if (!settings.sends()) return std::nullopt;
  return std::make_optional<net::Listener>(loop, settings.listen, settings.key, std::move(on_link));
}

std::unique_ptr<core::Node> make_machine(const Settings& settings, const core::Hello& hello) {
  core::NodeConfig config = settings.node;
  config.hello = hello;
  if (settings.sends()) return std::make_unique<core::SenderMachine>(std::move(config));
  return std::make_unique<core::ReceiverMachine>(std::move(config));
}

transport::Transports start_transports(const transport::NodeResources& node,
                                       const transport::Tap& tap) {
  transport::Transports transports = transport::Transports::start(node);
  if (tap) tap(transports);
  return transports;
}

}  // namespace

NodeThread::NodeThread(const Settings& settings, Mailbox& mailbox, TransferTable& table,
                       const transport::Tap& tap)
    : mailbox_(mailbox),
      table_(table),
      listener_(
          listen(loop_, settings, [this](net::Link link) { peers_.accept(std::move(link)); })),
      node_(take_resources(settings, listener_ ? listener_->address().port : 0)),
      machine_(make_machine(settings, node_.hello)),
      peers_(loop_, node_, start_transports(node_, tap), settings.key, *this),
      conveyor_(loop_, node_, *machine_, peers_, metrics_),
      coordinator_(loop_, settings.coordinators, settings.key, *machine_),
      fences_([this](core::ClaimId claim, const std::string& error) {
        machine().fail(claim, {ErrorCode::kTransport, node_.hello.shard.name() + ": " + error});
      }),
      spin_time_(choose_spin_time(settings.device)) {
  if (!settings.metrics.empty()) {
    metrics_server_.emplace(settings.metrics,
                            [this, &settings] { return metrics_.page(settings); });
  }
  mailbox_.attach(&loop_);
}

NodeThread::~NodeThread() { mailbox_.attach(nullptr); }

core::Node& NodeThread::machine() {
  machine_->set_time(now());
  return *machine_;
}

// ---- The loop ----

void NodeThread::run() {
  while (true) {
    const Activity activity = turn();
    const Phase phase = phase_;
    if (!advance_closing()) break;
    if (phase_ == phase) rest(activity);
  }
  loop_.linger();
}

Activity NodeThread::turn() {
  bool busy = loop_.poll();
  for (Command& command : mailbox_.take()) {
    obey(std::move(command));
    busy = true;
  }
  if (now() >= machine_->next_timer()) {
    loop_.catch_up();
    machine().on_timer();
  }
  coordinator_.on_timer(now());

  Activity activity = fences_.poll();
  busy |= perform_actions();
  activity = std::max(activity, conveyor_.poll());
  busy |= perform_actions();
  activity = std::max(activity, peers_.poll(now()));
  busy |= perform_actions();
  loop_.flush();

  if (metrics_server_) {
    metrics_server_->beat(now());
    metrics_.pending_transfers = std::ssize(transfers_);
    metrics_.staging_in_use = machine_->staging_in_use();
  }
  return busy ? Activity::kBusy : activity;
}

void NodeThread::rest(Activity activity) {
  const core::Time time = now();
  if (activity == Activity::kBusy) last_busy_ = time;
  const core::Duration quiet = time - last_busy_;
  if (quiet <= spin_time_) return;

  core::Time until = std::min(
      {machine_->next_timer(), coordinator_.next_timer(), peers_.next_timer(), phase_deadline_});
  if (metrics_server_) until = std::min(until, time + metrics::Server::kBeatTime);
  // The longer something has taken, the less a late look at it matters.
  if (activity == Activity::kWaiting)
    until = std::min(until, time + std::min(quiet / 4, kLongestNap));
  if (loop_.wait_until(until)) last_busy_ = now();
}

/// Returns false when nothing is left to do.
bool NodeThread::advance_closing() {
  const bool overdue = now() >= phase_deadline_;
  if (phase_ == Phase::kDraining && (transfers_.empty() || overdue)) {
    machine().fail_all({ErrorCode::kCancelled, node_.hello.shard.name() + " was closed"});
    phase_ = Phase::kCancelling;
    phase_deadline_ = core::Time::max();
  } else if (phase_ == Phase::kCancelling && transfers_.empty()) {
    coordinator_.leave();
    listener_.reset();
    peers_.close({ErrorCode::kPeerLost, "it was closed"});
    phase_ = Phase::kParting;
    phase_deadline_ = now() + kPartingTime;
  } else if (phase_ == Phase::kParting) {
    return !peers_.empty() && !overdue;
  }
  return true;
}

// ---- From callers ----

void NodeThread::admit(const std::shared_ptr<TransferState>& transfer) {
  transfers_.emplace(transfer->claim(), transfer);
  waiting_.try_emplace(transfer->claim(), metrics_, Stage::kWaiting);
}

void NodeThread::obey(Command command) {
  const auto sender = [this]() -> auto& { return static_cast<core::SenderMachine&>(machine()); };
  const auto receiver = [this]() -> auto& {
    return static_cast<core::ReceiverMachine&>(machine());
  };
  const auto run_after = [this](core::ClaimId claim, Fence fence, Fences::Step step) {
    if (transfers_.contains(claim)) fences_.run_after(claim, std::move(fence), std::move(step));
  };
  std::visit(
      core::Overloaded{
          [&](command::Open& open) {
            admit(open.transfer);
            sender().open(open.transfer->claim(), std::move(open.opening));
          },
          [&](command::Push& push) {
            run_after(push.claim, push.fence,
                      [sender, claim = push.claim, range = std::move(push.push)] {
                        sender().push(claim, range);
                      });
          },
          [&](command::Finish& finish) {
            run_after(finish.claim, nullptr,
                      [sender, finish] { sender().finish(finish.claim, finish.payload); });
          },
          [&](command::Reserve& reserve) {
            const core::ClaimId claim = reserve.transfer->claim();
            admit(reserve.transfer);
            receiver().reserve(claim, reserve.transfer->request(), reserve.timeout,
                               std::move(reserve.slots));
            run_after(claim, reserve.fence, [receiver, claim] { receiver().on_writable(claim); });
          },
          [&](command::CancelClaim& cancel) {
            machine().fail(cancel.claim, machine_->cancellation());
          },
          [&](command::CancelRequest& cancel) { machine().cancel(cancel.request); },
          [&](command::Extend& extend) { machine().extend(extend.request, extend.duration); },
          [&](command::Close& close) {
            if (phase_ > Phase::kDraining) return;
            phase_ = Phase::kDraining;
            phase_deadline_ = std::min(phase_deadline_, now() + close.drain);
          },
      },
      command);
}

// ---- From the machine ----

bool NodeThread::perform_actions() {
  std::vector<action::End> ends;
  bool any = false;
  // An action that fails at once makes more.
  for (auto actions = machine_->take_actions(); !actions.empty();
       actions = machine_->take_actions()) {
    for (core::Action& action : actions) perform(std::move(action), ends);
    any = true;
  }
  conveyor_.after_actions();
  if (any) loop_.flush();  // a caller may exit as soon as it sees an end, so the peers hear first
  for (action::End& ending : ends) end(std::move(ending));
  return any;
}

void NodeThread::perform(core::Action action, std::vector<action::End>& ends) {
  std::visit(core::Overloaded{
                 [&](action::ToCoordinator& send) { coordinator_.send(send.message); },
                 [&](action::Reconnect&) { coordinator_.reconnect(); },
                 [&](action::ToPeer& send) {
                   if (auto* const connection = peers_.find(send.peer))
                     connection->send(send.message);
                 },
                 [&](action::Dial& dial) { peers_.dial(dial.peer, dial.address); },
                 [&](action::HangUp& hang_up) {
                   peers_.hang_up(hang_up.peer, hang_up.reason);
                   conveyor_.on_peer_down(hang_up.peer);
                 },
                 [&](action::Copy& copy) {
                   waiting_.erase(copy.claim);
                   conveyor_.perform(std::move(copy));
                 },
                 [&](action::Carry& carry) { conveyor_.perform(carry); },
                 [&](action::Withdraw& withdraw) { conveyor_.perform(withdraw); },
                 [&](action::Reserved& reserved) {
                   transfers_.at(reserved.claim)->on_reserved(std::move(reserved.skip_tokens));
                 },
                 [&](action::LayersArrived& arrived) {
                   transfers_.at(arrived.claim)->on_layers(arrived.layers);
                 },
                 [&](action::End& ending) { ends.push_back(std::move(ending)); },
             },
             action);
}

void NodeThread::end(action::End ending) {
  const std::shared_ptr<TransferState> transfer =
      std::move(transfers_.extract(ending.claim).mapped());
  fences_.forget(ending.claim);
  waiting_.erase(ending.claim);
  metrics_.outcomes.count(ending.failure);
  metrics_.payload_bytes += static_cast<double>(ending.report.payload_bytes);
  metrics_.wire_bytes += static_cast<double>(ending.report.wire_bytes);
  if (ending.failure) {
    log::info("request {}: {}", quote(transfer->request()), ending.failure->message);
  } else if (log::enabled(log::Level::kDebug)) {
    log::debug("request {}: {} bytes by {}", quote(transfer->request()),
               ending.report.payload_bytes, ending.report.path);
  }
  transfer->end(std::move(ending), table_);
}

// ---- From peers ----

void NodeThread::on_peer_up(const core::Hello& hello, const core::Paths& paths) {
  conveyor_.on_peer_up(hello, paths);
  machine().on_peer_up(hello, paths);
}

void NodeThread::on_peer_down(core::NodeId peer, const core::Failure& failure) {
  conveyor_.on_peer_down(peer);
  machine().on_peer_down(peer, failure);
}

void NodeThread::on_peer_message(core::NodeId peer, const core::Message& message) {
  // Or a sender would confirm what its peer has read of freed memory.
  if (const auto moved = find_moved(node_.caches)) machine().fail_all(*moved);
  machine().on_peer_message(peer, message);
}

void NodeThread::on_carried(core::NodeId peer, const transport::Carried& carried) {
  machine_->set_time(now());
  conveyor_.on_carried(peer, carried);
}

}  // namespace kvferry::engine
