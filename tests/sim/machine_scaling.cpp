// What the three state machines cost per hand-over as more are pending at once. No byte moves and
// no message is encoded. Prints the thread's CPU time, as the best of five runs.

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <stdexcept>

#include "core/protocol/coordinator_machine.h"
#include "core/protocol/node_machine.h"
#include "support/shards.h"

namespace kvferry::core {
namespace {

using namespace std::chrono_literals;

constexpr int kModelLayers = 32;
constexpr int kTokens = 16;

NodeConfig config_of(Role role) {
  NodeConfig config{{}, {{16, 0, 0}}, {kTokens}};
  config.hello.node = NodeId{number(role) + 1U};
  config.hello.shard = test::shard_of(test::Model::gqa(kModelLayers, 8, 256), {}, role, "instance");
  config.hello.lease = 5s;
  config.hello.transports = {"none"};
  config.hello.chunk_bytes[Staging::kHost] = 1 << 20;
  return config;
}

class Trio {
 public:
  Trio() {
    for (NodeMachine* const node : nodes_) {
      coordinator_.on_message(LinkId{number(node->hello().node)}, node->hello());
      node->claims().on_coordinator_up();
    }
  }

  /// All are paired before the first is pushed or cancelled.
  void hand_over(uint64_t first, uint64_t count, bool cancelled) {
    const std::vector<int32_t> slots = test::numbers(0, kTokens);
    for (uint64_t index = first; index < first + count; ++index) {
      sender_.sending().open(ClaimId{index}, {std::to_string(index), 30s, {kTokens}});
      receiver_.receiving().reserve(ClaimId{index}, {std::to_string(index), 30s, {{0, slots}}});
      receiver_.receiving().on_writable(ClaimId{index});
      settle();
    }
    done_ = 0;
    for (uint64_t index = first; index < first + count; ++index) {
      if (cancelled) receiver_.claims().cancel(std::to_string(index));
      sender_.sending().push(ClaimId{index}, {0, RangeSet({0, kModelLayers}), 0, slots});
      settle();
    }
    if (done_ != (cancelled ? 0 : 2 * count) || coordinator_.pending_claims() > 0) {
      throw std::logic_error("the hand-overs did not end as they should");
    }
  }

 private:
  void settle() {
    for (bool busy = true; std::exchange(busy, false);) {
      for (NodeMachine* const node : nodes_) {
        for (const Action& action : node->take_actions()) {
          perform(*node, action);
          busy = true;
        }
        if (node->next_timer() <= Time()) node->on_timer();
      }
      for (const Delivery& delivery : coordinator_.take_deliveries()) {
        nodes_.at(number(delivery.link) - 1)
            ->claims()
            .on_coordinator_message(delivery.message.value());
        busy = true;
      }
    }
  }

  void perform(NodeMachine& node, const Action& action) {
    const NodeId id = node.hello().node;
    std::visit(
        Overloaded{
            [&](const action::ToCoordinator& a) {
              coordinator_.on_message(LinkId{number(id)}, a.message);
            },
            // Their one link has the same number at both ends.
            [&](const action::Dial&) { sender_.links().accept(); },
            [&](const action::ToPeer& a) {
              nodes_.at(2 - number(id))->links().on_message(a.link, a.message);
            },
            [&](const action::OpenChannel& a) { node.channels().on_opened(a.key, {{"none"}}); },
            [&](const action::Copy& a) { node.on_copied(a.key, {}); },
            [&](const action::Carry& a) {
              if (&node == &receiver_) return;
              const ChannelKey key = a.key.channel;
              receiver_.channels().on_carried({key.link, Role::kReceiver, key.id},
                                              {a.key.id, true, {}, true});
              sender_.channels().on_carried(key, {a.key.id, true});
            },
            [&](const action::End& a) { done_ += a.failure ? 0 : 1; },
            [](const auto&) {},
        },
        action);
  }

  NodeMachine sender_{config_of(Role::kSender)};
  NodeMachine receiver_{config_of(Role::kReceiver)};
  std::array<NodeMachine*, 2> nodes_{&sender_, &receiver_};
  CoordinatorMachine coordinator_;
  uint64_t done_ = 0;
};

double cpu_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

double microseconds_each(uint64_t pending, bool cancelled) {
  Trio trio;
  double best_s = 1e9;
  for (uint64_t run = 0; run < 5; ++run) {
    const double start_s = cpu_seconds();
    trio.hand_over(run * pending + 1, pending, cancelled);
    best_s = std::min(best_s, cpu_seconds() - start_s);
  }
  return best_s * 1e6 / static_cast<double>(pending);
}

}  // namespace
}  // namespace kvferry::core

int main() {
  using kvferry::core::microseconds_each;
  std::puts("pending  done (us each)  cancelled (us each)");
  for (const uint64_t pending : {655, 6553, 65530}) {
    std::puts(fmt::format("{:7}  {:14.1f}  {:19.1f}", pending, microseconds_each(pending, false),
                          microseconds_each(pending, true))
                  .c_str());
  }
}
