#include "coordinator/client.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace kvferry::coordinator {
namespace {

using namespace std::chrono_literals;

constexpr core::Duration kShortestPause = 5ms;
constexpr core::Duration kLongestPause = 250ms;
constexpr core::Duration kLeastWelcomeTime = 1s;
/// A few seconds' worth, so that starting a node just before its coordinator is no news.
constexpr size_t kDialsBeforeWarning = 20;

core::Time now() { return core::Time::clock::now(); }

/// With the host of `machine` in place of a wildcard.
std::string completed(const std::string& address, const net::Address& machine) {
  if (!address.starts_with("0.0.0.0:") && !address.starts_with("[::]:")) return address;
  const std::string whole = machine.to_string();
  return whole.substr(0, whole.rfind(':')) + address.substr(address.rfind(':'));
}

}  // namespace

Client::Client(net::EventLoop& loop, std::vector<net::Address> addresses, net::Key key,
               core::NodeMachine& node, Observer observer)
    : loop_(loop),
      addresses_(std::move(addresses)),
      key_(std::move(key)),
      node_(node),
      observer_(std::move(observer)) {
  dial();
}

void Client::dial() {
  link_.emplace(net::Link::dial(loop_, addresses_[current_], key_,
                                {[this](const core::Message& message) { on_message(message); },
                                 [this](const core::Failure& failure) { on_down(failure); },
                                 kMaxMessageBytes, [this] { greet(); }}));
  timer_ = now() + std::max(node_.hello().lease, kLeastWelcomeTime);
}

/// A node that listens everywhere is reached where the coordinator reaches it. If that is loopback,
/// the wildcard stays, and stands for the coordinator's machine.
void Client::greet() {
  core::Hello hello = node_.hello();
  if (!link_->way().local.is_loopback())
    hello.address = completed(hello.address, link_->way().local);
  link_->send(hello);
}

void Client::send(const core::Message& message) {
  if (welcomed_) link_->send(message);
}

void Client::on_message(const core::Message& message) {
  if (const auto* const refusal = std::get_if<core::Refusal>(&message)) {
    return on_down(refusal->failure);
  }
  node_.set_time(now());
  if (!std::exchange(welcomed_, true)) {
    log::info("{} joined the coordinator at {}", node_.hello().shard.name(),
              addresses_[current_].to_string());
    timer_ = core::Time::max();
    pause_ = {};
    failed_dials_ = 0;
    muted_dials_ = 0;
    warned_ = false;
    observer_(std::nullopt);
    node_.claims().on_coordinator_up();
  }
  if (const auto* const pair = std::get_if<core::Pair>(&message)) {
    core::Pair dialable = *pair;
    dialable.address = completed(pair->address, link_->way().remote);
    return node_.claims().on_coordinator_message(dialable);
  }
  node_.claims().on_coordinator_message(message);
}

void Client::on_down(const core::Failure& failure) {
  const bool hung_up = !welcomed_ && failure.message == net::Link::kHungUp;
  const std::string reason = fmt::format(
      "{}: {}{}", addresses_[current_].to_string(), failure.message,
      hung_up ? fmt::format("; does it speak version {} of the wire, as this node does?",
                            core::kVersion)
              : "");
  node_.set_time(now());
  node_.claims().on_coordinator_down(reason);
  // Trying again will not help these, so transfers need not wait for their deadlines.
  const bool refused = failure.code == ErrorCode::kRefused || failure.code == ErrorCode::kMismatch;
  const std::string& name = node_.hello().shard.name();
  if (refused || muted_dials_ == 0) {
    observer_(core::Failure{refused ? ErrorCode::kRefused : ErrorCode::kUnreachable,
                            "the coordinator at " + reason});
    muted_dials_ = refused ? addresses_.size() - 1 : 0;
  } else {
    --muted_dials_;
  }
  if (refused) {
    const std::string message =
        fmt::format("{} was refused by the coordinator at {}", name, reason);
    node_.claims().on_coordinator_message(core::Refusal{{failure.code, message}});
    if (!std::exchange(warned_, true)) log::warn("{}", message);
  } else if (welcomed_) {
    log::info("{} lost the coordinator at {}", name, reason);
  } else if (++failed_dials_ == kDialsBeforeWarning * addresses_.size()) {
    log::warn("{} cannot reach the coordinator at {}, and keeps trying", name, reason);
  }
  move_on();
}

void Client::reconnect() {
  observer_(core::Failure{ErrorCode::kUnreachable,
                          fmt::format("the coordinator at {}: silent for a whole lease",
                                      addresses_[current_].to_string())});
  move_on();
}

void Client::move_on() {
  link_.reset();
  welcomed_ = false;
  current_ = (current_ + 1) % addresses_.size();
  // By the node's random identity, so that a fleet does not come back all at once.
  const int64_t sixteenths = 8 + static_cast<int64_t>(core::number(node_.hello().node) % 9);
  timer_ = now() + pause_ * sixteenths / 16 / std::ssize(addresses_);
  pause_ = std::clamp(2 * pause_, kShortestPause, kLongestPause);
}

void Client::stop() {
  link_.reset();
  welcomed_ = false;
  timer_ = core::Time::max();
}

void Client::on_timer(core::Time time) {
  if (time < timer_) return;
  link_ ? on_down({ErrorCode::kPeerLost, "it does not answer"}) : dial();
}

}  // namespace kvferry::coordinator
