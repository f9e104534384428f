#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/types.h"

namespace asio {
class io_context;  // NOLINT(readability-identifier-naming)
}

namespace kvferry::net {

/// Asio's reactor, driven a turn at a time by the thread that owns a state machine. All but `wake`
/// belongs to that thread. It must outlive the links, listeners and watches made from it.
class EventLoop {
 public:
  EventLoop();
  ~EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;

  /// Runs the callbacks that are ready, and says whether there were any.
  bool poll();
  /// Runs callbacks until none is ready, within reason. An owner that was itself paused does this
  /// before it judges its peers by their silence.
  void catch_up();
  /// Sleeps until a callback has run, `wake` is called, or the time comes. Says whether it was
  /// not the time.
  bool wait_until(core::Time time);
  /// Polls until a callback has run or the time comes, and says whether it was not the time.
  bool spin_until(core::Time time);
  /// From any thread.
  void wake();
  /// Runs `work` on a thread of its own, and then what it returns on the loop's, if the loop is
  /// still there. Nothing waits for that thread, so neither may own what belongs to the loop.
  void offload(const std::function<std::function<void()>()>& work);

  /// The same for work that is short, but too long for a turn. All of it takes turns on one thread,
  /// which the loop's destruction waits for.
  void compute(std::function<std::function<void()>()> work);

  /// Links gather what they are given to send, so that one turn costs each one write. This writes.
  void flush();
  /// Gives links that are closing some time to deliver their last messages.
  void linger();

  // For the other classes of this folder.
  asio::io_context& context();
  void before_flush(std::function<void()> write) { unflushed_.push_back(std::move(write)); }
  /// `linger` waits while a copy of this exists.
  std::shared_ptr<void> lingering() const { return lingering_; }

 private:
  struct Reactor;

  std::shared_ptr<void> lingering_;
  std::unique_ptr<Reactor> reactor_;
  std::vector<std::function<void()>> unflushed_;
};

/// Those that the calling thread may run on.
size_t count_cores();

/// An answer often comes sooner than a sleeping thread could be woken for it. With few cores,
/// though, spinning takes one from whoever is to answer.
inline bool has_cores_to_spin() { return count_cores() > 4; }

/// Has a loop call back when a descriptor that belongs to someone else becomes readable.
class Watch {
 public:
  Watch(EventLoop& loop, int descriptor, std::function<void()> on_readable);
  ~Watch();
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  void arm();
  /// From `arm` until the descriptor has woken the loop.
  bool armed() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kvferry::net
