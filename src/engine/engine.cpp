#include "engine/engine.h"

#include <pthread.h>
#include <unistd.h>

#include "base/fork.h"
#include "base/log.h"
#include "base/require.h"
#include "engine/arguments.h"
#include "engine/node_thread.h"

namespace kvferry::engine {

/// For pools that a receiver may still have mapped. Nothing is left that could learn of its end.
void Engine::keep_caches_for_good() {
  static std::mutex mutex;
  static auto* const kept = new std::vector<CacheGroups>;
  const std::lock_guard lock(mutex);
  kept->push_back(settings_.caches);
  still_lends_pools_ = true;
}

std::shared_ptr<Engine> Engine::start(core::Role role, CacheGroups caches, const Options& options,
                                      const Tap& tap) {
  return make_fork_safe<Engine>(Settings(role, std::move(caches), options), tap);
}

Engine::Engine(Settings settings, const Tap& tap)
    : settings_(std::move(settings)), process_(getpid()) {
  std::promise<void> started;
  std::future<void> result = started.get_future();
  thread_ = std::thread(&Engine::serve, this, tap, std::move(started));
  try {
    result.get();
  } catch (...) {
    thread_.join();
    throw;
  }
}

void Engine::serve(const Tap& tap, std::promise<void> started) {
  pthread_setname_np(pthread_self(), settings_.sends() ? "kvferry send" : "kvferry receive");
  const std::string name = settings_.node.hello.shard.name();
  bool running = false;
  try {
    const gpu::DeviceScope scope(settings_.device);
    NodeThread progress(settings_, mailbox_, table_, tap);
    running = true;
    started.set_value();
    progress.run();
    if (progress.lends_pools()) {
      log::warn("{} closed while a receiver still maps its pool, which stays allocated", name);
      keep_caches_for_good();
    }
  } catch (const std::exception& error) {
    if (!running) return started.set_exception(std::current_exception());
    // NodeThread has waited for its copies as it went, so the slots are safe to give back.
    const core::Failure failure{ErrorCode::kTransport, name + " has stopped: " + error.what()};
    log::at(log::Level::kError, "{}", failure.message);
    if (settings_.sends() && settings_.device.is_cuda()) keep_caches_for_good();
    table_.close();
    for (const std::shared_ptr<TransferState>& transfer : table_.pending()) {
      transfer->end({.claim = transfer->claim(), .failure = failure}, table_);
    }
  }
}

core::ClaimId Engine::next_claim(std::string_view request) {
  KVFERRY_REQUIRE(getpid() == process_, "a sender or receiver cannot be used in a forked child");
  check_request_id(request);
  table_.check(request);
  return core::ClaimId{++claims_};
}

void Engine::begin(const std::shared_ptr<TransferState>& transfer, std::vector<Command> commands) {
  table_.admit(transfer, [&] { mailbox_.post(std::move(commands)); });
}

void Engine::cancel(std::string_view request) {
  check_request_id(request);
  post(command::CancelRequest{std::string(request)});
}

void Engine::extend(std::string_view request, Seconds duration) {
  check_request_id(request);
  post(command::Extend{std::string(request), checked_duration("the extension", duration)});
}

void Engine::close(Seconds drain) {
  if (getpid() != process_) return;
  const core::Duration duration = checked_duration("drain", drain);
  table_.close();
  post(command::Close{duration});
  const std::lock_guard lock(joining_);
  if (thread_.joinable()) thread_.join();
}

}  // namespace kvferry::engine
