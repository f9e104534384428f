#include "engine/node_thread.h"

#include <algorithm>
#include <thread>

#include "base/log.h"
#include "base/text.h"
#include "engine/resources.h"

namespace kvferry::engine {
namespace {

using namespace std::chrono_literals;
using transport::Activity;
namespace action = core::action;

/// The longest between two looks at something that cannot wake the loop, such as a GPU's event.
constexpr core::Duration kLongestNap = 1ms;

/// How long a node of a GPU stays awake after a sign that a transfer is about to move. Waking takes
/// longer than a short transfer does.
constexpr core::Duration kExpectingTime = 2ms;

core::Time now() { return core::Time::clock::now(); }

bool is_for_coordinator(const core::Action& action) {
  return std::holds_alternative<action::ToCoordinator>(action) ||
         std::holds_alternative<action::Reconnect>(action) ||
         std::holds_alternative<action::StopListening>(action);
}

core::Duration choose_spin_time(Device device) {
  return !net::has_cores_to_spin() ? 0us : device.is_cuda() ? 300us : 50us;
}

std::optional<net::Listener> listen(net::EventLoop& loop, const Settings& settings,
                                    std::function<void(net::Link)> on_link) {
  if (!settings.sends()) return std::nullopt;
  return std::make_optional<net::Listener>(loop, settings.listen, settings.key, std::move(on_link));
}

core::NodeConfig config_with(core::NodeConfig config, const core::Hello& hello) {
  config.hello = hello;
  return config;
}

transport::Transports start_transports(const Settings& settings,
                                       const transport::NodeResources& node,
                                       const transport::Tap& tap) {
  transport::Transports transports = transport::Transports::start(settings.transports, node);
  if (tap) tap(transports);
  return transports;
}

}  // namespace

NodeThread::NodeThread(const Settings& settings, Mailbox& mailbox, TransferTable& table,
                       const transport::Tap& tap)
    : mailbox_(mailbox),
      table_(table),
      listener_(listen(loop_, settings, [this](net::Link link) { accept(std::move(link)); })),
      node_(take_resources(settings, listener_ ? listener_->address().port : 0)),
      key_(settings.key),
      machine_(config_with(settings.node, node_.hello)),
      channels_(loop_, node_, start_transports(settings, node_, tap), machine_.channels(),
                metrics_),
      copies_(loop_, node_, machine_, channels_, metrics_),
      coordinator_(loop_, settings.coordinators, settings.key, machine_,
                   [this](const std::optional<core::Failure>& trouble) {
                     metrics_.readiness.set_trouble(trouble);
                   }),
      fences_([this](core::ClaimId claim, const std::string& error) {
        machine().claims().fail(claim,
                                {ErrorCode::kTransport, node_.hello.shard.name() + ": " + error});
      }),
      spin_time_(choose_spin_time(settings.device)) {
  if (!settings.metrics.empty()) {
    metrics_server_.emplace(
        settings.metrics,
        [this, &settings](bool stalled) { return metrics_.page(settings, table_, stalled); },
        [this] { return metrics_.readiness.verdict().reason; });
  }
  mailbox_.attach(&loop_);
}

NodeThread::~NodeThread() { mailbox_.attach(nullptr); }

core::NodeMachine& NodeThread::machine() {
  machine_.set_time(now());
  return machine_;
}

// ---- The loop ----

void NodeThread::run() {
  for (Activity activity = turn(); !machine_.closed(); activity = turn()) rest(activity);
  loop_.linger();
}

Activity NodeThread::turn() {
  bool busy = loop_.poll();
  for (Command& command : mailbox_.take()) {
    expect_work();
    obey(std::move(command));
    busy = true;
  }
  if (now() >= machine_.next_timer()) {
    loop_.catch_up();
    machine().on_timer();
  }
  coordinator_.on_timer(now());

  Activity activity = fences_.poll();
  busy |= perform_actions();
  activity = std::max(activity, copies_.poll());
  busy |= perform_actions();
  activity = std::max(activity, channels_.poll());
  busy |= perform_actions();
  loop_.flush();

  if (metrics_server_) {
    metrics_server_->beat(now());
    metrics_.pending_transfers = std::ssize(transfers_);
    metrics_.staging_in_use = machine_.buffers_in_use();
  }
  return busy ? Activity::kBusy : activity;
}

void NodeThread::rest(Activity activity) {
  const core::Time time = now();
  if (activity == Activity::kBusy) last_busy_ = time;
  const core::Duration quiet = time - last_busy_;
  if (quiet <= spin_time_ || time < expecting_until_) {
    // So many chunks are under way only on many streams, whose threads have use for this core.
    if (activity != Activity::kBusy &&
        machine_.buffers_in_use() > core::StagingBuffers::kMaxPerChannel)
      std::this_thread::yield();
    return;
  }

  core::Time until = std::min(machine_.next_timer(), coordinator_.next_timer());
  if (metrics_server_) until = std::min(until, time + metrics::Server::kBeatTime);
  // The longer something has taken, the less a late look at it matters.
  if (activity == Activity::kWaiting)
    until = std::min(until, time + std::min(quiet / 4, kLongestNap));
  if (loop_.wait_until(until)) last_busy_ = now();
}

void NodeThread::expect_work() {
  if (spin_time_ > 0us && node_.device.is_cuda()) expecting_until_ = now() + kExpectingTime;
}

// ---- From callers ----

void NodeThread::admit(const std::shared_ptr<TransferState>& transfer) {
  transfers_.emplace(transfer->claim(), transfer);
  waiting_.try_emplace(transfer->claim(), metrics_, Stage::kWaiting);
}

void NodeThread::obey(Command command) {
  const auto run_after = [this](core::ClaimId claim, Fence fence, Fences::Step step) {
    if (transfers_.contains(claim)) fences_.run_after(claim, std::move(fence), std::move(step));
  };
  std::visit(core::Overloaded{
                 [&](command::Open& open) {
                   admit(open.transfer);
                   machine().sending().open(open.transfer->claim(), std::move(open.opening));
                 },
                 [&](command::Push& push) {
                   run_after(push.claim, push.fence,
                             [this, claim = push.claim, range = std::move(push.push)] {
                               machine().sending().push(claim, range);
                             });
                 },
                 [&](command::Finish& finish) {
                   run_after(finish.claim, nullptr, [this, finish] {
                     machine().sending().finish(finish.claim, finish.payload, finish.num_tokens);
                   });
                 },
                 [&](command::Reserve& reserve) {
                   const core::ClaimId claim = reserve.transfer->claim();
                   admit(reserve.transfer);
                   machine().receiving().reserve(claim, std::move(reserve.reservation));
                   run_after(claim, reserve.fence,
                             [this, claim] { machine().receiving().on_writable(claim); });
                 },
                 [&](command::CancelClaim& cancel) {
                   machine().claims().fail(cancel.claim, machine_.claims().cancellation());
                 },
                 [&](command::CancelRequest& cancel) { machine().claims().cancel(cancel.request); },
                 [&](command::Extend& extend) {
                   machine().claims().extend(extend.request, extend.duration);
                 },
                 [&](command::Drain&) { begin_draining(); },
                 [&](command::Close& close) {
                   begin_draining();
                   machine().close(close.drain);
                 },
             },
             command);
}

void NodeThread::begin_draining() {
  metrics_.readiness.set_draining();
  machine().claims().announce_draining();
}

// ---- From the machine ----

bool NodeThread::perform_actions() {
  std::vector<action::End> ends;
  std::vector<core::Action> later;
  bool any = false;
  // An action that fails at once makes more.
  for (auto actions = machine().take_actions(); !actions.empty();
       actions = machine().take_actions()) {
    for (core::Action& action : actions)
      is_for_coordinator(action) ? later.push_back(std::move(action)) : perform(action, ends);
    any = true;
  }
  if (!any) return false;
  // Peers wait for their messages, and a caller may exit as soon as it sees an end.
  loop_.flush();
  for (core::Action& action : later) perform(action, ends);
  loop_.flush();
  for (action::End& ending : ends) end(std::move(ending));
  return true;
}

void NodeThread::perform(core::Action& action, std::vector<action::End>& ends) {
  std::visit(
      core::Overloaded{
          [&](action::ToCoordinator& send) { coordinator_.send(send.message); },
          [&](action::Reconnect&) { coordinator_.reconnect(); },
          [&](action::StopListening&) {
            coordinator_.stop();
            listener_.reset();
          },
          [&](action::Dial& request) { dial(request); },
          [&](action::ToPeer& send) {
            if (const auto link = links_.find(send.link); link != links_.end())
              link->second.send(send.message);
          },
          [&](action::CloseLink& close) { links_.erase(close.link); },
          [&](action::OpenChannel& open) { channels_.open(open, links_.at(open.key.link).way()); },
          [&](action::Copy& copy) {
            waiting_.erase(copy.claim);
            copies_.perform(copy);
          },
          [&](action::Carry& carry) {
            if (carry.pages) waiting_.erase(carry.pages->claim);
            channels_.perform(carry);
          },
          [&](action::Recall& recall) { copies_.perform(recall); },
          [&](action::Note& note) {
            if (note.kind == action::Note::Kind::kFallback) metrics_.path_fallbacks += 1;
            log::at(note.kind == action::Note::Kind::kInfo ? log::Level::kInfo : log::Level::kWarn,
                    "{}", note.text);
          },
          [&](action::Reserved& reserved) {
            transfers_.at(reserved.claim)->on_reserved(std::move(reserved.skip_tokens));
          },
          [&](action::LayersArrived& arrived) {
            transfers_.at(arrived.claim)->on_layers(arrived.layers);
          },
          [&](action::Progress& progress) { on_progress(progress); },
          [&](action::End& ending) { ends.push_back(std::move(ending)); },
          [&](auto& for_channel) { channels_.perform(for_channel); },
      },
      action);
}

void NodeThread::on_progress(action::Progress& progress) {
  TransferState& transfer = *transfers_.at(progress.claim);
  if (metrics_server_) metrics_.traffic.on_progress(transfer.role(), progress, now());
  transfer.on_progress(std::move(progress.report), progress.moving);
}

void NodeThread::end(action::End ending) {
  const std::shared_ptr<TransferState> transfer =
      std::move(transfers_.extract(ending.claim).mapped());
  if (transfers_.empty()) expecting_until_ = {};
  fences_.forget(ending.claim);
  waiting_.erase(ending.claim);
  if (metrics_server_ && !transfer->is_published())
    metrics_.traffic.on_end(transfer->role(), ending, now());
  if (ending.failure) {
    log::info("request {}: {}", quote(transfer->request()), ending.failure->message);
  } else if (log::enabled(log::Level::kDebug)) {
    log::debug("request {}: {} bytes by {}", quote(transfer->request()),
               ending.report.payload_bytes, ending.report.path);
  }
  transfer->end(std::move(ending), table_);
}

// ---- Links ----

net::Link::Callbacks NodeThread::callbacks_for(core::LinkId link) {
  return {[this, link](const core::Message& message) {
            // Or a sender would confirm what its peer has read of freed memory.
            if (const auto moved = find_moved(node_.caches)) machine().claims().fail_all(*moved);
            if (std::holds_alternative<core::Bind>(message) ||
                std::holds_alternative<core::Ready>(message))
              expect_work();
            machine().links().on_message(link, message);
          },
          [this, link](const core::Failure& failure) { machine().links().on_down(link, failure); }};
}

void NodeThread::accept(net::Link link) {
  const core::LinkId id = machine().links().accept();
  net::Link::Callbacks callbacks = callbacks_for(id);
  callbacks.on_transports_socket = [this, id](net::Socket& socket) {
    machine().links().forget(id);
    channels_.accept(socket);
  };
  links_.emplace(id, std::move(link)).first->second.start(std::move(callbacks));
}

void NodeThread::dial(const action::Dial& request) {
  try {
    const net::Address address = net::Address::parse(request.address, "the sender's address");
    links_.emplace(request.link,
                   net::Link::dial(loop_, address, key_, callbacks_for(request.link)));
  } catch (const std::invalid_argument& error) {
    machine().links().on_down(request.link, {ErrorCode::kProtocol, error.what()});
  }
}

}  // namespace kvferry::engine
