#include "transport/connection.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "core/protocol/mismatch.h"

namespace kvferry::transport {
namespace {

using core::Failure;
using core::Lane;

constexpr std::chrono::seconds kLeastGreetingTime{1};
/// All of a fleet may dial a sender that has just started, and NCCL takes seconds for each.
constexpr std::chrono::seconds kLeastOpeningTime{10};
constexpr std::chrono::seconds kLeastNcclTime{60};

core::Time in(core::Duration duration) { return core::Time::clock::now() + duration; }

core::Duration greeting_time(const core::Hello& own) {
  return std::max<core::Duration>(own.lease, kLeastGreetingTime);
}

bool asks_for_coding(const core::Hello& hello) {
  return hello.checksum || hello.compression == core::Compression::kOn;
}

}  // namespace

Connection::Connection(const Context& context, net::Link link)
    : context_(context), deadline_(in(greeting_time(context.node.hello))), link_(std::move(link)) {
  link_->start(callbacks());
}

Connection::Connection(const Context& context, core::NodeId peer, const net::Address& address,
                       const net::Key& key)
    : context_(context),
      deadline_(in(greeting_time(context.node.hello))),
      peer_(peer),
      link_(net::Link::dial(context.loop, address, key, callbacks())) {
  link_->send(context.node.hello);
}

net::Link::Callbacks Connection::callbacks() {
  return {[this](const core::Message& message) { on_message(message); },
          [this](const Failure& failure) {
            link_.reset();
            fail(failure);
          }};
}

// ---- The handshake ----

void Connection::on_message(const core::Message& message) {
  if (state_ == State::kClosing) return;
  if (const auto* const refusal = std::get_if<core::Refusal>(&message))
    return fail(refusal->failure);
  const auto* const hello = std::get_if<core::Hello>(&message);
  const auto* const signal = std::get_if<core::Signal>(&message);
  const auto* const established = std::get_if<core::Established>(&message);

  if (state_ == State::kUp) {
    context_.events.on_peer_message(*peer_, message);
    if (signal != nullptr) on_signal(*signal);
  } else if (state_ == State::kGreeting && hello != nullptr) {
    on_hello(*hello);
  } else if (state_ == State::kOpening && signal != nullptr) {
    on_signal(*signal);
  } else if (state_ == State::kOpening && established != nullptr && sends()) {
    on_established(established->paths);
  } else {
    fail({ErrorCode::kProtocol,
          "a message came out of turn; is each address what it is taken for?"});
  }
}

void Connection::on_hello(const core::Hello& hello) {
  const core::Hello& own = context_.node.hello;
  if (const std::optional<Failure> failure = core::find_version_mismatch(hello))
    return fail(*failure);
  if (hello.shard.role == own.shard.role || hello.node != peer_.value_or(hello.node)) {
    return fail({ErrorCode::kPeerLost, "another process has taken its address"});
  }
  peer_ = hello.node;
  hello_ = hello;
  try {
    untried_ = sends() ? agree_on_transports(own, hello) : agree_on_transports(hello, own);
  } catch (const TransferError& error) {
    return fail({error.code(), error.what()});
  }
  state_ = State::kOpening;
  deadline_ = in(std::max<core::Duration>(
      own.lease, own.transport == "nccl" ? kLeastNcclTime : kLeastOpeningTime));
  if (!sends()) return;
  context_.on_greeted(*this);
  link_->send(own);
}

void Connection::on_signal(const core::Signal& signal) {
  const size_t number = signal.channel;
  const bool opens =
      sends() && state_ == State::kOpening && std::ranges::count(untried_, number) > 0;
  if (opens) {
    std::erase(untried_, number);
    return openings_.push_back(signal);
  }
  if (number >= lines_.size() || !lines_[number].channel) return;
  Line& line = lines_[number];
  if (line.closing) return;
  if (signal.bytes.empty()) {
    line.outbox.fault = "the sender could not open its end";
    return;
  }
  guarded(number, [&](Channel& channel) { channel.on_signal(signal.bytes); });
}

void Connection::open(size_t number) {
  Line& line = lines_[number];
  Transport* const transport = context_.transports.usable[number].get();
  try {
    if (transport == nullptr) throw std::runtime_error(context_.transports.reasons[number]);
    line.channel = transport->open(
        {context_.loop, hello_,
         context_.node.interface ? *context_.node.interface : link_->local().interface().value(),
         wants_direct()},
        line.outbox);
  } catch (const std::runtime_error& error) {
    line.outbox.fault = error.what();
  }
}

bool Connection::answer_opening(bool& may_open) {
  if (openings_.empty()) return false;
  if (std::exchange(may_open, false)) {
    open(openings_.front().channel);
    on_signal(openings_.front());
    openings_.pop_front();
  }
  return true;
}

/// On a receiver: takes the lanes of the channel that has just opened, or goes on to the next.
bool Connection::go_on_opening(bool& may_open) {
  while (!untried_.empty()) {
    const size_t number = untried_.front();
    Line& line = lines_[number];
    if (!line.channel && !line.outbox.fault) {
      if (std::exchange(may_open, false)) open(number);
      return true;
    }
    const std::optional<core::Paths> paths = line.channel ? line.channel->paths() : std::nullopt;
    if (!paths || line.outbox.fault) return false;

    for (const Lane lane : core::kEveryLane) {
      const bool room = context_.node.hello.chunk_bytes[lane] > 0 && hello_.chunk_bytes[lane] > 0;
      if (!room || !paths_[lane].empty()) continue;
      paths_[lane] = (*paths)[lane];
      servers_[lane] = number;
    }
    if (const std::string shortfall = line.channel->shortfall(); !shortfall.empty()) {
      shortfalls_ += fmt::format("; {}: {}", kTransportNames[number], shortfall);
    }
    untried_.erase(untried_.begin());
    const bool on_gpu = core::choose_lane(paths_, true) != Lane::kHost;
    if (!paths_[Lane::kHost].empty() && (on_gpu || !joins_gpus())) break;
  }
  establish();
  return true;
}

void Connection::establish() {
  const bool must_map = context_.node.hello.transport == "mapped" || hello_.transport == "mapped";
  if (must_map && joins_gpus() && !wants_direct()) {
    shortfalls_ +=
        "; mapped: reading a GPU pool in place leaves no room for checksums or compression";
  }
  if (paths_[Lane::kHost].empty() || (must_map && joins_gpus() && paths_[Lane::kDirect].empty())) {
    return fail({ErrorCode::kTransport, "no transport works" + shortfalls_});
  }
  link_->send(core::Established{paths_});
  for (size_t number = 0; number < lines_.size(); ++number) {
    const auto serves = [&](Lane lane) {
      return !paths_[lane].empty() && servers_[lane] == number;
    };
    if (std::ranges::none_of(core::kEveryLane, serves)) close_line(lines_[number]);
  }
  state_ = State::kUp;
  deadline_ = core::Time::max();
  report_paths();
  context_.events.on_peer_up(hello_, paths_);
}

void Connection::on_established(const core::Paths& paths) {
  std::array<bool, kTransportNames.size()> serves{};
  for (const Lane lane : core::kEveryLane) {
    if (paths[lane].empty() && lane != Lane::kHost) continue;
    const std::string name = paths[lane].substr(0, paths[lane].find('/'));
    const size_t number = std::ranges::find(kTransportNames, name) - kTransportNames.begin();
    if (number == lines_.size() || !lines_[number].channel || lines_[number].closing ||
        context_.node.hello.chunk_bytes[lane] == 0 || (lane == Lane::kDirect && !wants_direct())) {
      return fail({ErrorCode::kProtocol, "the receiver chose a path that is not open"});
    }
    servers_[lane] = number;
    serves[number] = true;
  }
  for (size_t number = 0; number < lines_.size(); ++number) {
    if (!serves[number]) close_line(lines_[number]);
  }
  paths_ = paths;
  state_ = State::kUp;
  deadline_ = core::Time::max();
  report_paths();
  context_.events.on_peer_up(hello_, paths_);
}

bool Connection::joins_gpus() const {
  return std::ranges::any_of(context_.node.hello.shard.groups, [&](const core::GroupShape& group) {
    const core::GroupShape* const theirs = hello_.shard.find(group.name);
    return group.on_gpu && theirs != nullptr && theirs->on_gpu;
  });
}

bool Connection::wants_direct() const {
  return joins_gpus() && !asks_for_coding(context_.node.hello) && !asks_for_coding(hello_);
}

void Connection::report_paths() const {
  const Lane lane = core::choose_lane(paths_, joins_gpus());
  const bool detour = joins_gpus() && lane == Lane::kHost;
  const bool unmapped =
      wants_direct() && lane != Lane::kDirect && paths_[Lane::kHost] == "mapped/host";
  log::at(!sends() && (detour || unmapped) ? log::Level::kWarn : log::Level::kInfo,
          "{} reaches {} by {}{}{}", context_.node.hello.shard.name(), hello_.shard.name(),
          paths_[lane], detour ? ", which takes GPU pages through host memory" : "", shortfalls_);
}

// ---- Chunks ----

template <typename Call>
void Connection::guarded(size_t number, Call call) {
  Line& line = lines_[number];
  try {
    call(*line.channel);
  } catch (const std::runtime_error& error) {
    line.outbox.fault = error.what();
  }
}

std::shared_ptr<const MappedPools> Connection::pools() const {
  return lines_[servers_[Lane::kDirect]].channel->pools();
}

void Connection::carry(const Chunk& chunk) {
  guarded(servers_[chunk.lane],
          [&](Channel& channel) { sends() ? channel.send(chunk) : channel.receive(chunk); });
}

void Connection::withdraw(core::ChunkId id) {
  for (size_t number = 0; number < lines_.size(); ++number) {
    if (!lines_[number].channel || lines_[number].closing) continue;
    guarded(number, [&](Channel& channel) { channel.withdraw(id); });
  }
}

void Connection::consumed(const Chunk& chunk) {
  guarded(servers_[chunk.lane], [&](Channel& channel) { channel.consumed(chunk.id); });
}

Activity Connection::poll(core::Time now, bool& may_open) {
  if (now >= deadline_) fail({ErrorCode::kPeerLost, "the handshake timed out"});
  Activity activity = Activity::kIdle;
  for (size_t number = 0; number < lines_.size(); ++number) {
    if (lines_[number].channel) {
      guarded(number, [&](Channel& channel) { activity = std::max(activity, channel.poll()); });
    }
    if (empty_outbox(number)) activity = Activity::kBusy;
  }
  if (state_ == State::kOpening && (sends() ? answer_opening(may_open) : go_on_opening(may_open))) {
    activity = Activity::kBusy;
  }
  return activity;
}

bool Connection::empty_outbox(size_t number) {
  Line& line = lines_[number];
  if (line.outbox.signals.empty() && line.outbox.carried.empty() && !line.outbox.fault)
    return false;
  // A peer that closes in good order has sent its last messages first: give the link a turn.
  if (line.outbox.fault && !std::exchange(line.fault_deferred, true)) return true;
  Outbox outbox = std::exchange(line.outbox, {});
  const bool open = !line.closing;
  for (std::string& bytes : outbox.signals) {
    if (open) link_->send(core::Signal{static_cast<uint8_t>(number), std::move(bytes)});
  }
  // The cause goes first, so that it is what the transfers fail with.
  if (outbox.fault && open) on_fault(number, *outbox.fault);
  for (const Carried& carried : outbox.carried) context_.events.on_carried(*peer_, carried);
  return true;
}

void Connection::on_fault(size_t number, const std::string& reason) {
  if (state_ == State::kUp) return fail({ErrorCode::kPeerLost, reason});
  close_line(lines_[number]);
  shortfalls_ += fmt::format("; {}: {}", kTransportNames[number], reason);
  if (!sends()) {
    std::erase(untried_, number);
  } else if (untried_.empty() && openings_.empty() &&
             std::ranges::none_of(lines_,
                                  [](const Line& line) { return line.channel && !line.closing; })) {
    fail({ErrorCode::kTransport, "no transport works" + shortfalls_});
  } else {
    link_->send(core::Signal{static_cast<uint8_t>(number), ""});  // so that it goes on without
  }
}

// ---- Closing ----

void Connection::close_line(Line& line) {
  if (!std::exchange(line.closing, true) && line.channel) line.channel->close();
}

void Connection::drop(const Failure& failure) {
  if (std::exchange(state_, State::kClosing) == State::kClosing) return;
  deadline_ = core::Time::max();
  if (link_) link_->send(core::Refusal{failure});
  for (Line& line : lines_) close_line(line);
}

void Connection::fail(const Failure& failure) {
  const State was = state_;
  if (was == State::kClosing) return;
  drop(failure);
  if (was == State::kUp || !sends()) {
    context_.events.on_peer_down(*peer_, failure);
  } else {
    log::info("{} turned a connection away: {}", context_.node.hello.shard.name(), failure.message);
  }
}

bool Connection::is_closed() const {
  // A receiver closes the link only after it has unmapped, which is how its sender knows.
  return is_closing() && !lends_pools() && std::ranges::all_of(lines_, [](const Line& line) {
           return line.outbox.carried.empty() && (!line.channel || line.channel->closed());
         });
}

}  // namespace kvferry::transport
