// One process of a test's fleet: a prefill node, a decode node or a coordinator. It obeys the
// socket that is its standard input, and checks its own pool.

#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#ifdef KVFERRY_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include "fleet/commands.h"
#include "kvferry/kvferry.h"
#include "support/narrowing.h"
#include "support/test_pool.h"

namespace kvferry::test {
namespace {

void report(const Event& event) { send_packet(STDIN_FILENO, event); }

void report_broken(const std::exception& error) {
  report({.kind = Event::Kind::kBroken, .text = std::string(error.what())});
}

void require_same(const std::string& difference, const std::string& when) {
  if (!difference.empty()) throw std::runtime_error(when + ", " + difference);
}

int64_t used_gpu_bytes([[maybe_unused]] Device device) {
  size_t free = 0;
  size_t total = 0;
#ifdef KVFERRY_WITH_CUDA
  const gpu::DeviceScope scope(device);
  if (device.is_cuda() && cudaMemGetInfo(&free, &total) != cudaSuccess) {
    throw std::runtime_error("cannot ask how much of the GPU is free");
  }
#endif
  return static_cast<int64_t>(total - free);
}

/// Runs a wait whose outcome the transfer's state will tell.
template <typename Wait>
void quietly(Wait wait) {
  try {
    wait();
  } catch (const TransferError&) {  // NOLINT(bugprone-empty-catch)
  } catch (const TimeoutError&) {   // NOLINT(bugprone-empty-catch)
  }
}

Model model_of(const Setup& setup) { return Model::gqa(kLayers, kHeads, setup.head_bytes); }

/// The pages of one request on one rank.
struct Allotment {
  SlotLists taken;
  /// Negative for the tokens of other cp_ranks.
  SlotLists own;
  /// The same as a block table, if the command asks for one.
  std::vector<int32_t> pages = {};

  Slots slots() const {
    const std::vector<int32_t>& list = own.at("kv");
    return pages.empty() ? Slots(list) : Pages(pages, std::ssize(list));
  }
};

/// Each thread takes a command and sees it through. The moment that a transfer ends, its pages are
/// overwritten and become the next to be given out, so a late read or write finds other bytes.
class Node {
 public:
  explicit Node(const Setup& setup)
      : memory_(setup.memory),
        pool_(setup.converts ? Narrowing::narrowed(model_of(setup)) : model_of(setup), setup.rank,
              setup.memory, getpid()),
        cache_(setup.converts ? KvCache(Narrowing::scaled(pool_.cache().layout()))
                              : pool_.cache()) {
    if (setup.converts) narrowing_.emplace(model_of(setup), setup.rank, setup.memory);
    Options options{.coordinator = setup.coordinators.str(),
                    .model = "fleet",
                    .instance = setup.instance.str(),
                    .transport = setup.transport.str(),
                    .listen = setup.listen.str(),
                    .lease = setup.lease,
                    .staging_bytes = setup.staging_bytes,
                    .token = setup.token.str()};
    options.convert = setup.converts;
    options.checksum = setup.coded;
    if (setup.coded) options.compression = "on";
    if (setup.duty == Duty::kPrefill) {
      sender_.emplace(cache_, options);
    } else {
      receiver_.emplace(cache_, options);
    }
  }

  void serve() {
    while (const std::optional<Command> command = receive_packet<Command>(STDIN_FILENO)) {
      try {
        obey(*command);
      } catch (const std::invalid_argument& error) {
        if (!closing_) report_broken(error);
      } catch (const std::exception& error) {
        report_broken(error);
      }
    }
  }

  Event audit() {
    const std::lock_guard lock(mutex_);
    if (const int64_t claimed = cache_.claimed_slots(); claimed != 0) {
      throw std::runtime_error(std::to_string(claimed) + " slots are still claimed");
    }
    require_same(pool_.first_difference(), "in the whole pool");
    dismissed_.clear();
    malloc_trim(0);  // so that what is resident is what is in use
    return {.kind = Event::Kind::kAudited, .gpu_bytes = used_gpu_bytes(memory_.device)};
  }

 private:
  struct Held {
    Outgoing outgoing;
    std::vector<int32_t> slots;
  };

  void obey(const Command& command) {
    switch (command.kind) {
      case Command::Kind::kTransfer: return report(transfer(command));
      case Command::Kind::kCancel: return cancel(request_name(command.request));
      case Command::Kind::kDismiss: return dismiss(command);
      case Command::Kind::kResume: return resume(command.request);
      case Command::Kind::kAudit: return report(audit());
      case Command::Kind::kClose:
        closing_ = true;
        sender_ ? sender_->close(command.timeout) : receiver_->close(command.timeout);
        shutdown(STDIN_FILENO, SHUT_RD);
    }
  }

  void cancel(const std::string& id) { sender_ ? sender_->cancel(id) : receiver_->cancel(id); }

  Event transfer(const Command& command) {
    const std::string id = request_name(command.request);
    std::this_thread::sleep_for(command.delay);
    if (command.cancel == Cancel::kInstead) {
      cancel(id);
      return {Event::Kind::kEnded, command.request, State::kCancelled, ErrorCode::kCancelled};
    }
    const Allotment slots = take_pages(id, command);
    const Transfer ended = sender_ ? send(id, command, slots) : receive(id, command, slots);
    give_pages_back(ended, command, slots);
    const std::optional<TransferError> error = ended.error();
    return {Event::Kind::kEnded, command.request, ended.state(),
            error ? std::optional(error->code()) : std::nullopt,
            error ? std::string(error->what()) : ended.report().path};
  }

  Allotment take_pages(const std::string& id, const Command& command) {
    const bool has_spare = sender_.has_value() == command.standing;
    const int tokens = command.tokens + (has_spare ? command.spare_tokens : 0);
    const std::lock_guard lock(mutex_);
    const SlotLists taken = pool_.allocate(tokens);
    require_same(pool_.first_difference(taken), "in free pages");
    Allotment pages{taken, taken};
    for (int token = 0; int32_t & slot : pages.own.at("kv")) {
      if (token / command.split_tokens % cache_.layout().cp_size != cache_.layout().cp_rank)
        slot = -1;
      if (token++ % memory_.page_size == 0 && command.paged)
        pages.pages.push_back(slot < 0 ? -1 : slot / memory_.page_size);
    }
    if (sender_) pool_.fill(id, pages.own);
    return pages;
  }

  void give_pages_back(const Transfer& ended, const Command& command, const Allotment& pages) {
    const std::lock_guard lock(mutex_);
    held_.erase(command.request);
    standing_.erase(command.request);
    const std::string& id = ended.request_id();
    const Portion wanted{.first_token = command.skip_tokens, .end_token = command.tokens};
    if (receiver_ && ended.state() == State::kDone) {
      pool_.expect(id, pages.own, wanted);
      require_same(narrowing_ ? narrowing_->first_difference(cache_, id, pages.own, wanted)
                              : pool_.first_difference(pages.taken),
                   id + " is done, but");
    }
    pool_.fill("after " + id, pages.own, receiver_ ? wanted : Portion{});
    pool_.release(pages.taken);
  }

  Transfer send(const std::string& id, const Command& command, const Allotment& pages) {
    if (command.standing) {
      const Outgoing offer = sender_->publish(id, pages.slots(), {command.timeout, nullptr, id});
      keep_until_dismissed(offer, command.request);
      report({Event::Kind::kMidway, command.request});
      return await_end(offer, command);
    }
    if (!command.layer_time && !command.hold) {
      return await_end(sender_->send(id, pages.slots(), {command.timeout, nullptr, id}), command);
    }
    const bool ends_early = command.spare_tokens > 0;
    const std::optional<TokenCounts> count = int64_t{command.tokens};
    const Outgoing outgoing =
        sender_->open(id, {ends_early ? std::nullopt : count, command.timeout, id});
    if (command.hold) {
      const std::lock_guard lock(mutex_);
      held_.emplace(command.request, Held{outgoing, pages.own.at("kv")});
    }
    for (int layer = 0; layer < (command.hold ? 1 : kLayers); ++layer) {
      outgoing.push(pages.slots(), {.layers = std::vector{layer}});
      quietly([&] { outgoing.wait(command.layer_time.value_or(Seconds::zero())); });
      if (command.cancel == Cancel::kAtLayer && layer == command.cancel_layer)
        outgoing.cancel(true);
    }
    if (ends_early) outgoing.finish(FinishOptions{.num_tokens = count});
    return await_end(outgoing, command);
  }

  void resume(uint64_t request) {
    const std::lock_guard lock(mutex_);
    const auto held = held_.extract(request);
    if (held.empty()) return;
    held.mapped().outgoing.push(held.mapped().slots, {.layers = numbers(1, kLayers)});
  }

  void dismiss(const Command& command) {
    std::this_thread::sleep_for(command.delay);
    const std::lock_guard lock(mutex_);
    const auto started = standing_.find(command.request);
    if (started != standing_.end()) return started->second.cancel();
    dismissed_.insert(command.request);
  }

  void keep_until_dismissed(const Transfer& transfer, uint64_t request) {
    const std::lock_guard lock(mutex_);
    standing_.emplace(request, transfer);
    if (dismissed_.erase(request) > 0) transfer.cancel();
  }

  Transfer receive(const std::string& id, const Command& command, const Allotment& pages) {
    ReceiveOptions options{command.skip_tokens, command.timeout, nullptr, command.sender.str()};
    if (command.spare_tokens > 0) options.min_tokens = int64_t{command.tokens / 2};
    Incoming incoming = command.standing ? receiver_->fetch(id, pages.slots(),
                                                            {command.skip_tokens, command.timeout})
                                         : receiver_->receive(id, pages.slots(), options);
    if (command.standing) keep_until_dismissed(incoming, command.request);
    if (command.hold) {
      quietly([&] {
        incoming.wait_layer(0);
        report({Event::Kind::kMidway, command.request});
      });
    }
    if (command.cancel == Cancel::kAtLayer) {
      quietly([&] { incoming.wait_layer(command.cancel_layer); });
      incoming.cancel(true);
    }
    await_end(incoming, command);
    if (incoming.state() == State::kDone && incoming.payload() != id) {
      throw std::runtime_error(id + " came with the payload " +
                               incoming.payload().value_or("(none)"));
    }
    if (const auto counts = incoming.num_tokens(); counts && counts->at("kv") != command.tokens)
      throw std::runtime_error(id + " ended at token " + std::to_string(counts->at("kv")));
    return incoming;
  }

  static Transfer await_end(const Transfer& transfer, const Command& command) {
    if (command.cancel == Cancel::kAfterDelay) {
      quietly([&] { transfer.wait(command.cancel_delay); });
      transfer.cancel(true);
    }
    quietly([&] { transfer.wait(); });
    return transfer;
  }

  Memory memory_;
  std::atomic<bool> closing_ = false;
  std::mutex mutex_;  // of the oracles, and of the last three
  TestPool pool_;
  KvCache cache_;
  std::optional<Narrowing> narrowing_;
  std::optional<Sender> sender_;
  std::optional<Receiver> receiver_;
  std::map<uint64_t, Held> held_;
  std::map<uint64_t, Transfer> standing_;
  std::set<uint64_t> dismissed_;
};

void run(const Setup& setup) {
  if (setup.duty == Duty::kCoordinator) {
    const Coordinator coordinator({.listen = setup.listen.str(), .token = setup.token.str()});
    report({Event::Kind::kReady});
    receive_packet<Command>(STDIN_FILENO);
    return;
  }
  Node node(setup);
  std::array<std::thread, kMemberThreads> threads;
  for (std::thread& thread : threads) thread = std::thread([&] { node.serve(); });
  report({Event::Kind::kReady});
  for (std::thread& thread : threads) thread.join();
  node.audit();
}

}  // namespace
}  // namespace kvferry::test

int main() {
  namespace test = kvferry::test;
  // malloc_trim leaves the tops of other arenas alone, where each thread copied the GPU's pool.
  mallopt(M_ARENA_MAX, 1);
  try {
    test::run(test::receive_packet<test::Setup>(STDIN_FILENO).value());
    return 0;
  } catch (const std::exception& error) {
    test::report_broken(error);
    return 1;
  }
}
