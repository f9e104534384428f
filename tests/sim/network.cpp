#include "sim/network.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>

#include "support/frames.h"

namespace kvferry::sim {
namespace {

const char* type_of(const core::Message& message) {
  constexpr std::array kTypes{"Heartbeat", "Hello",   "Refusal", "Claim",  "Hold",     "Outcome",
                              "Cancel",    "Extend",  "Leave",   "Pair",   "Unneeded", "Fail",
                              "Query",     "Status",  "Open",    "Signal", "Greet",    "Shut",
                              "Bind",      "Accept",  "Ready",   "Seal",   "Grant",    "Landed",
                              "Confirm",   "Release", "Abort",   "Proof",  "Drain",    "Depose"};
  static_assert(kTypes.size() == std::variant_size_v<core::Message>);
  return kTypes[message.index()];
}

}  // namespace

void Network::add(Host& host) {
  host.epoch = core::Time(2h + std::chrono::seconds(random_.between(-3600, 3600)));
  hosts_.push_back(&host);
}

void Network::set_timer(Host& host, core::Time time) const {
  host.timer = time == core::Time::max() ? Duration::max() : std::max(now_, time - host.epoch);
}

void Network::post(Duration time, Host* host, Host* source, Task task) {
  if (free_tasks_.empty()) {
    free_tasks_.push_back(tasks_.size());
    tasks_.emplace_back();
  }
  tasks_[free_tasks_.back()] = std::move(task);
  events_.push_back({time, ++posted_, host, source, free_tasks_.back()});
  std::push_heap(events_.begin(), events_.end());
  free_tasks_.pop_back();
}

void Network::after(Duration delay, Host* host, Task task) {
  post(now_ + delay, host, nullptr, std::move(task));
}

void Network::across(Duration delay, Host& from, Host& to, Task task) {
  post(now_ + delay, &to, &from, std::move(task));
}

void Network::step() {
  Host* next = nullptr;
  Duration due = Duration::max();
  for (Host* const host : hosts_) {
    const Duration time = std::max(host->timer, host->paused_until);
    if (time < due) std::tie(next, due) = std::pair(host, time);
  }
  // On a tie the timer waits, as a host that wakes reads its messages before it judges a lease.
  if (next != nullptr && (events_.empty() || due < events_.front().time)) {
    now_ = due;
    next->timer = Duration::max();
    return next->on_timer();
  }
  KVFERRY_INSIST(!events_.empty(), "all is still, yet something is held");

  std::pop_heap(events_.begin(), events_.end());
  Event& event = events_.back();
  now_ = event.time;
  if (event.host != nullptr) event.time = std::max(event.time, event.host->paused_until);
  if (event.source != nullptr) {
    event.time = std::max({event.time, event.host->cut_off_until, event.source->cut_off_until});
  }
  if (event.time > now_) return std::push_heap(events_.begin(), events_.end());

  const bool wanted = event.host == nullptr || event.host->alive;
  const Task task = std::move(tasks_[event.task]);
  free_tasks_.push_back(event.task);
  events_.pop_back();
  if (wanted) task();
}

Connection& Network::connect(Host& from, Host& to) {
  return connections_.emplace_back(Connection{connections_.size() + 1, {&from, &to}});
}

void Network::in_order(Connection& connection, Host& from, Task task) {
  Duration& last = connection.last_arrival[connection.end_of(from)];
  last = std::max(last, now_ + up_to(random_, kStep));
  post(last, &connection.other(from), &from, std::move(task));
}

Network::Task Network::arrival(Connection& connection, Host& to, core::Message message) {
  const bool heartbeat = std::holds_alternative<core::Heartbeat>(message);
  if (heartbeat) {  // most messages are, and this closure needs no allocation
    return [&connection, &to] {
      if (connection.open[connection.end_of(to)]) to.on_message(connection, core::Heartbeat{});
    };
  }
  return [this, &connection, &to, message = std::move(message)] {
    if (!connection.open[connection.end_of(to)]) return;
    if (tracing_) trace(to, fmt::format("{} from {}", type_of(message), connection.other(to).name));
    to.on_message(connection, message);
  };
}

void Network::send(Connection& connection, Host& from, core::Message message) {
  const Weather& weather = scenario_.weather;
  if (random_.percent(weather.lost)) return;
  if (scenario_.framed) message = test::through_wire(message);
  Host& to = connection.other(from);
  const auto late = [&] { return up_to(random_, random_.pick<Duration>({4 * kStep, kLease / 2})); };
  if (random_.percent(weather.repeated)) across(late(), from, to, arrival(connection, to, message));
  if (random_.percent(weather.overtaken)) {
    across(late(), from, to, arrival(connection, to, std::move(message)));
  } else {
    in_order(connection, from, arrival(connection, to, std::move(message)));
  }
}

void Network::close(Connection& connection, Host& from) {
  if (!std::exchange(connection.open[connection.end_of(from)], false)) return;
  Host& to = connection.other(from);
  in_order(connection, from, [&connection, &to] {
    if (std::exchange(connection.open[connection.end_of(to)], false)) to.on_closed(connection);
  });
}

void Network::kill(Host& host, bool closing) {
  trace(host, "dies");
  host.alive = false;
  std::erase(hosts_, &host);
  for (Connection& connection : connections_) {
    if (closing && connection.ends[connection.end_of(host)] == &host) close(connection, host);
  }
}

void Network::trace(const Host& host, const std::string& what) const {
  if (!tracing_) return;
  std::puts(
      fmt::format("{:9.3f} ms  {}: {}", Seconds(now_).count() * 1e3, host.name, what).c_str());
}

}  // namespace kvferry::sim
