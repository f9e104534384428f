#include "net/event_loop.h"

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <sched.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "base/thread.h"

namespace kvferry::net {
namespace {

constexpr std::chrono::milliseconds kLingerTime{250};

}  // namespace

struct EventLoop::Reactor {
  /// How threads that may outlast the loop reach it.
  struct Door {
    std::mutex mutex;
    bool open = true;
    std::condition_variable changed;
    std::deque<std::function<std::function<void()>()>> to_compute;
  };

  std::shared_ptr<Door> door = std::make_shared<Door>();
  asio::io_context context{1};
  asio::executor_work_guard<asio::io_context::executor_type> work{context.get_executor()};
  asio::steady_timer alarm{context};
  core::Time alarm_time = core::Time::max();
  uint64_t alarms = 0;
  std::atomic<bool> woken = false;
  std::thread computing;

  void compute_in_turn() {
    for (std::unique_lock lock(door->mutex);; lock.lock()) {
      door->changed.wait(lock, [this] { return !door->open || !door->to_compute.empty(); });
      if (!door->open) return;
      const auto next = std::move(door->to_compute.front());
      door->to_compute.pop_front();
      lock.unlock();
      try {
        asio::post(context, next());
      } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch): whoever waits for it times out
      }
    }
  }
};

EventLoop::EventLoop()
    : lingering_(std::make_shared<char>()), reactor_(std::make_unique<Reactor>()) {}

EventLoop::~EventLoop() {
  {
    const std::lock_guard lock(reactor_->door->mutex);
    reactor_->door->open = false;
  }
  reactor_->door->changed.notify_one();
  if (reactor_->computing.joinable()) reactor_->computing.join();
}

asio::io_context& EventLoop::context() { return reactor_->context; }

bool EventLoop::poll() {
  // Bounded, so that neither a crowd nor a peer that never pauses keeps the owner from its work.
  const core::Time until = core::Time::clock::now() + std::chrono::microseconds(200);
  uint64_t callbacks = 0;
  const uint64_t alarms = reactor_->alarms;
  while (reactor_->context.poll_one() > 0) {
    ++callbacks;
    if (core::Time::clock::now() > until) return true;
  }
  return callbacks > reactor_->alarms - alarms;
}

void EventLoop::catch_up() {
  // Enough for a word from each of ten thousand peers, and not so long that they miss this one's.
  const core::Time until = core::Time::clock::now() + std::chrono::milliseconds(50);
  while (poll() && core::Time::clock::now() < until) continue;
}

bool EventLoop::wait_until(core::Time time) {
  flush();
  // An alarm that rings too early costs less than setting it again before every sleep.
  if (time < reactor_->alarm_time) {
    reactor_->alarm_time = time;
    reactor_->alarm.expires_at(time);
    reactor_->alarm.async_wait([this](std::error_code error) {
      ++reactor_->alarms;
      if (!error) reactor_->alarm_time = core::Time::max();
    });
  }
  const uint64_t alarms = reactor_->alarms;
  reactor_->context.run_one();
  return reactor_->alarms == alarms;
}

bool EventLoop::spin_until(core::Time time) {
  flush();
  while (core::Time::clock::now() < time) {
    if (poll()) return true;
  }
  return false;
}

void EventLoop::wake() {
  if (reactor_->woken.exchange(true)) return;
  asio::post(reactor_->context, [this] { reactor_->woken = false; });
}

// Where the system has no thread left, these two do the work themselves.
void EventLoop::offload(const std::function<std::function<void()>()>& work) {
  try {
    start_thread("kvferry offload", [&context = context(), door = reactor_->door, work] {
      std::function<void()> then = work();
      const std::lock_guard lock(door->mutex);
      if (door->open) asio::post(context, std::move(then));
    }).detach();
  } catch (const std::system_error&) {
    asio::post(context(), work());
  }
}

void EventLoop::compute(std::function<std::function<void()>()> work) {
  try {
    if (!reactor_->computing.joinable())
      reactor_->computing =
          start_thread("kvferry compute", [this] { reactor_->compute_in_turn(); });
  } catch (const std::system_error&) {
    return asio::post(context(), work());
  }
  {
    const std::lock_guard lock(reactor_->door->mutex);
    reactor_->door->to_compute.push_back(std::move(work));
  }
  reactor_->door->changed.notify_one();
}

void EventLoop::flush() {
  for (const std::function<void()>& write : std::exchange(unflushed_, {})) write();
}

void EventLoop::linger() {
  const core::Time deadline = core::Time::clock::now() + kLingerTime;
  flush();
  while (lingering_.use_count() > 1 && core::Time::clock::now() < deadline) wait_until(deadline);
}

size_t count_cores() {
  cpu_set_t cores{};
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

struct Watch::State {
  asio::posix::stream_descriptor descriptor;
  std::function<void()> on_readable;
  bool armed = false;
};

Watch::Watch(EventLoop& loop, int descriptor, std::function<void()> on_readable)
    : state_(new State{asio::posix::stream_descriptor(loop.context(), descriptor),
                       std::move(on_readable)}) {}

Watch::~Watch() { state_->descriptor.release(); }

void Watch::arm() {
  if (std::exchange(state_->armed, true)) return;
  state_->descriptor.async_wait(asio::posix::stream_descriptor::wait_read,
                                [state = state_](std::error_code) {
                                  state->armed = false;
                                  if (state->descriptor.is_open()) state->on_readable();
                                });
}

bool Watch::armed() const { return state_->armed; }

}  // namespace kvferry::net
