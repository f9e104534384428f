#include "coordinator/server.h"

#include <fmt/core.h>
#include <unistd.h>

#include <deque>
#include <unordered_map>

#include "base/fork.h"
#include "base/log.h"
#include "base/thread.h"
#include "coordinator/metrics.h"
#include "core/protocol/coordinator_machine.h"
#include "net/link.h"

namespace kvferry {
namespace coordinator {
namespace {

using core::LinkId;

/// A client that has not said who it is by then is dropped.
constexpr std::chrono::seconds kGreetingTime{5};
/// While claims come closer together than this, the server does not sleep between them.
constexpr std::chrono::microseconds kSpinTime{300};

core::Time now() { return core::Time::clock::now(); }

}  // namespace

/// All but `stop` and the two atomics belongs to the server's thread.
class Server::Service {
 public:
  Service(const net::Address& address, const net::Key& key, const std::string& metrics,
          std::string election)
      : election_(std::move(election)),
        listener_(loop_, address, key, [this](net::Link link) { accept(std::move(link)); }) {
    if (!metrics.empty()) metrics_.emplace(metrics, key);
  }

  const net::Address& address() const { return listener_.address(); }

  void run() {
    while (!stopping_) {
      if (!loop_.spin_until(awake_until_)) loop_.wait_until(next_timer());
      // A pairing need not wait for the list of pages that follows its claim.
      deliver();
      loop_.flush();
      loop_.poll();
      if (now() >= next_timer()) {
        loop_.catch_up();
        on_timer();
      }
      deliver();
    }
  }

  void stop() {
    stopping_ = true;
    loop_.wake();
  }

  std::atomic<int64_t> rival_term = 0;
  std::atomic<bool> unconfirmed = false;

 private:
  void accept(net::Link accepted) {
    const LinkId id{++links_accepted_};
    net::Link& link = links_.emplace(id, std::move(accepted)).first->second;
    const std::string& host = link.way().remote.host;  // set by `start`, and as lasting as the link
    link.start({[this, id, &host](const core::Message& message) { on_message(id, message, host); },
                [this, id, &host](const core::Failure& failure) { on_down(id, failure, host); }});
    if (links_.size() > kMaxConnections) {
      const core::Failure failure{
          ErrorCode::kRefused,
          fmt::format("it has reached its limit of {} connections", kMaxConnections)};
      link.send(core::Refusal{failure});
      on_down(id, failure, host);
    } else {
      greetings_.emplace_back(now() + kGreetingTime, id);
    }
  }

  void on_message(LinkId id, const core::Message& message, const std::string& host) {
    const core::Time time = now();
    machine_.set_time(time);
    machine_.on_message(id, message, host);
    if (may_spin_ && std::holds_alternative<core::Claim>(message)) {
      if (time < last_claim_ + kSpinTime) awake_until_ = time + kSpinTime;
      last_claim_ = time;
    }
    const auto* const word = std::get_if<core::Depose>(&message);
    if (word != nullptr && word->election == election_ && word->term > rival_term)
      rival_term = word->term;
  }

  void on_down(LinkId id, const core::Failure& failure, const std::string& host) {
    if (failure.code != ErrorCode::kPeerLost) {
      log::info("the coordinator dropped a connection from {}: {}", host, failure.message);
    }
    machine_.set_time(now());
    if (failure.code == ErrorCode::kRefused) machine_.on_refused(host, failure.message);
    machine_.on_link_down(id, failure.message);
    links_.erase(id);
  }

  core::Time next_timer() const {
    return std::min({machine_.next_timer(),
                     greetings_.empty() ? core::Time::max() : greetings_.front().first,
                     metrics_ ? metrics_->next_timer() : core::Time::max()});
  }

  void on_timer() {
    const core::Time time = now();
    machine_.set_time(time);
    machine_.on_timer();
    if (metrics_ && time >= metrics_->next_timer()) metrics_->refresh(time, machine_, unconfirmed);
    for (; !greetings_.empty() && greetings_.front().first <= time; greetings_.pop_front()) {
      if (!machine_.is_member(greetings_.front().second)) links_.erase(greetings_.front().second);
    }
  }

  void deliver() {
    for (const core::Delivery& delivery : machine_.take_deliveries()) {
      const auto link = links_.find(delivery.link);
      if (link == links_.end()) continue;
      if (delivery.message) {
        link->second.send(*delivery.message);
      } else {
        links_.erase(link);
      }
    }
  }

  const std::string election_;
  net::EventLoop loop_;
  core::CoordinatorMachine machine_;
  std::unordered_map<LinkId, net::Link> links_;
  std::deque<std::pair<core::Time, LinkId>> greetings_;
  uint64_t links_accepted_ = 0;
  net::Listener listener_;
  std::optional<Metrics> metrics_;
  const bool may_spin_ = net::has_cores_to_spin();
  core::Time last_claim_;
  core::Time awake_until_;
  std::atomic<bool> stopping_ = false;
};

Server::Server(const CoordinatorOptions& options, const net::Key& key, const std::string& election)
    : process_(getpid()) {
  const net::Address given = net::Address::parse(options.listen, "listen");
  const net::Address address = net::choose_listen_address(given, key);
  service_ = std::make_unique<Service>(address, key, options.metrics, election);
  net::Address reached = service_->address();
  if (given.stands_for(address)) reached.host = given.host;
  address_ = reached.to_string();
  thread_ = start_thread("kvferry coord", [service = service_.get()] {
    try {
      service->run();
    } catch (const std::exception& error) {
      // Nodes find it silent, and its host process, which may be serving, goes on.
      log::at(log::Level::kError, "the coordinator has stopped: {}", error.what());
    }
  });
}

Server::~Server() { close(); }

int64_t Server::take_rival_term() { return service_->rival_term.exchange(0); }

void Server::set_unconfirmed(bool unconfirmed) { service_->unconfirmed = unconfirmed; }

void Server::close() {
  if (getpid() != process_) return;
  const std::lock_guard lock(closing_);
  if (!service_) return;
  service_->stop();
  thread_.join();
  service_.reset();
}

}  // namespace coordinator

Coordinator::Coordinator(const CoordinatorOptions& options)
    : server_(make_fork_safe<coordinator::Server>(options)) {}

const std::string& Coordinator::address() const { return server_->address(); }

void Coordinator::close() { server_->close(); }

}  // namespace kvferry
