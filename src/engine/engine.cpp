#include "engine/engine.h"

#include <unistd.h>

#include "base/log.h"
#include "base/require.h"
#include "base/thread.h"
#include "engine/arguments.h"
#include "engine/node_thread.h"
#include "kvferry/node.h"

namespace kvferry::engine {
namespace {

thread_local bool is_node_thread = false;

/// A forked child has none of an engine's threads, and a node's thread cannot wait for one.
void destroy(Engine* engine, int process) {
  if (getpid() != process) return;
  if (!is_node_thread) return delete engine;
  try {
    start_thread("kvferry close", [engine] { delete engine; }).detach();
  } catch (const std::exception& error) {
    log::warn("a node that a callback has dropped cannot be closed: {}", error.what());
  }
}

}  // namespace

void check_may_wait(std::string_view call) {
  KVFERRY_REQUIRE(!is_node_thread, "{} cannot wait in a callback, which runs on a node's thread",
                  call);
}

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
  return {new Engine(Settings(role, std::move(caches), options), tap),
          [process = getpid()](Engine* engine) { destroy(engine, process); }};
}

Engine::Engine(Settings settings, const Tap& tap)
    : settings_(std::move(settings)), process_(getpid()) {
  std::promise<void> started;
  std::future<void> result = started.get_future();
  thread_ = start_thread("kvferry node", [&] { serve(tap, std::move(started)); });
  try {
    result.get();
  } catch (...) {
    thread_.join();
    throw;
  }
}

void Engine::serve(const Tap& tap, std::promise<void> started) {
  const std::string name = settings_.node.hello.shard.name();
  is_node_thread = true;
  bool running = false;
  try {
    const gpu::DeviceScope scope(settings_.device);
    NodeThread progress(settings_, mailbox_, table_, tap);
    // Freed before all else, so that a node that has run out of memory can stop in good order.
    constexpr size_t kSpareBytes = size_t{4} << 20;
    const gpu::Buffer spare = gpu::Buffer::on(Device::host(), kSpareBytes);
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
    const bool starved = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    const core::Failure failure{
        ErrorCode::kTransport,
        name + " has stopped: " + (starved ? "out of memory" : error.what())};
    log::at(log::Level::kError, "{}", failure.message);
    if (settings_.sends() && settings_.device.is_cuda()) keep_caches_for_good();
    table_.close();
    for (const std::shared_ptr<TransferState>& transfer : table_.pending()) {
      transfer->end({.claim = transfer->claim(), .failure = failure}, table_);
    }
  }
}

void Engine::check_process() const {
  KVFERRY_REQUIRE(getpid() == process_,
                  "a node and its transfers cannot be used in a forked child");
}

core::ClaimId Engine::next_claim(std::string_view request) {
  check_process();
  check_request_id(request);
  table_.check(request);
  return core::ClaimId{++claims_};
}

void Engine::begin(const std::shared_ptr<TransferState>& transfer, std::vector<Command> commands) {
  table_.admit(transfer, [&] { mailbox_.post(std::move(commands)); });
}

void Engine::cancel(std::string_view request) {
  check_process();
  check_request_id(request);
  post(command::CancelRequest{std::string(request)});
}

void Engine::extend(std::string_view request, Seconds duration) {
  check_process();
  check_request_id(request);
  post(command::Extend{std::string(request), checked_duration("the extension", duration)});
}

bool Engine::drain(Seconds timeout) {
  check_process();
  const core::Duration duration = checked_duration("timeout", timeout);
  if (duration > core::Duration::zero()) check_may_wait("drain");
  table_.close();
  post(command::Drain{});
  return table_.wait_until_empty(duration);
}

void Engine::close(Seconds drain) {
  if (getpid() != process_) return;
  check_may_wait("close");
  const core::Duration duration = checked_duration("drain", drain);
  table_.close();
  post(command::Close{duration});
  const std::lock_guard lock(joining_);
  if (thread_.joinable()) thread_.join();
}

}  // namespace kvferry::engine

kvferry::Node::Node(const KvCache& cache, const Options& options)
    : Node(engine::as_groups(cache), options) {}

kvferry::Node::Node(const CacheGroups& caches, const Options& options)
    : Node(engine::Engine::start(core::Role::kBoth, caches, options)) {}
