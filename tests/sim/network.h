#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "core/protocol/messages.h"
#include "sim/scenario.h"

namespace kvferry::sim {

struct Connection;

/// A process as the network sees it. All times here count from the start of the run.
class Host {
 public:
  virtual ~Host() = default;

  virtual void on_message(Connection& connection, const core::Message& message) = 0;
  virtual void on_closed(Connection& connection) = 0;
  /// `timer` has come, and is unset until the host sets it again.
  virtual void on_timer() = 0;

  std::string name;
  /// What its clock read at the start of the run.
  core::Time epoch;
  bool alive = true;
  Duration timer = Duration::max();
  Duration paused_until{};
  Duration time_paused{};
  Duration cut_off_until{};
};

struct Connection {
  uint64_t number = 0;
  /// The end that dialled comes first.
  std::array<Host*, 2> ends{};
  std::array<bool, 2> open{true, true};
  std::array<Duration, 2> last_arrival{};

  size_t end_of(const Host& host) const { return ends[1] == &host ? 1 : 0; }
  Host& other(const Host& host) const { return *ends[1 - end_of(host)]; }
};

/// Time, and connections that behave as TCP does unless the weather says otherwise.
class Network {
 public:
  using Task = std::function<void()>;

  Network(const Scenario& scenario, Random& random, bool tracing)
      : scenario_(scenario), random_(random), tracing_(tracing) {}

  Duration now() const { return now_; }
  core::Time clock_of(const Host& host) const { return host.epoch + now_; }
  /// Gives the host a clock that is up to an hour off.
  void add(Host& host);
  void set_timer(Host& host, core::Time time) const;

  /// A host's task waits while it is paused and dies with it. Without a host, it is the world's.
  void after(Duration delay, Host* host, Task task);
  /// The same for a task that crosses from another host, which partitions hold up too.
  void across(Duration delay, Host& from, Host& to, Task task);

  Connection& connect(Host& from, Host& to);
  /// Runs a task at the far end, reliably and after all that was sent before.
  void in_order(Connection& connection, Host& from, Task task);
  void send(Connection& connection, Host& from, core::Message message);
  void close(Connection& connection, Host& from);
  /// The host dies. Whether its connections close or fall silent is for `closing` to say.
  void kill(Host& host, bool closing);

  /// Runs the next task or timer.
  void step();

  bool tracing() const { return tracing_; }
  void trace(const Host& host, const std::string& what) const;

 private:
  struct Event {
    Duration time;
    uint64_t order;
    Host* host;
    Host* source;
    size_t task;

    friend bool operator<(const Event& a, const Event& b) {
      return a.time != b.time ? a.time > b.time : a.order > b.order;
    }
  };

  void post(Duration time, Host* host, Host* source, Task task);
  Task arrival(Connection& connection, Host& to, core::Message message);

  const Scenario& scenario_;
  Random& random_;
  bool tracing_;
  Duration now_{};
  uint64_t posted_ = 0;
  std::vector<Event> events_;  // a heap
  std::vector<Task> tasks_;
  std::vector<size_t> free_tasks_;
  std::vector<Host*> hosts_;
  std::deque<Connection> connections_;
};

}  // namespace kvferry::sim
