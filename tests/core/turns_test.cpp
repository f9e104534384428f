// The order of chunks, and how many are under way.

#include "core/protocol/turns.h"

#include <gtest/gtest.h>

#include <deque>

#include "core/cluster.h"
#include "core/protocol/window.h"

namespace kvferry::test {
namespace {

TEST(Turns, AShortTransferIsGrantedAtOnceBehindLongOnes) {
  Cluster cluster;
  const Model model = Model::mla(1, 256);
  Member& sender = cluster.sender(model, {.memory = {.num_pages = 128}});
  Member& receiver = cluster.receiver(model, {.memory = {.num_pages = 128}});
  cluster.hold = [](const Step& step) { return step.kind == Step::Kind::kWire; };
  for (const char* const request : {"a", "b", "c", "d", "short"}) {
    sender.send(request, request[1] == 0 ? 256 : 1);
    receiver.receive(request, request[1] == 0 ? 256 : 1);
  }
  ASSERT_EQ(cluster.held.size(), 3);
  cluster.run(Step(cluster.held.back()));
  EXPECT_EQ(receiver.state("short") + " " + receiver.state("a"), "done pending");
}

TEST(Turns, ALongOneGetsEveryFourthChunkAmongEndlessShortOnes) {
  core::Turns turns;
  const core::ClaimId long_one{1};
  int64_t left = 1000;
  turns.update(long_one, left);
  for (uint64_t fresh = 2; fresh < 402; ++fresh) {
    if (turns.shortest() == long_one) turns.update(core::ClaimId{fresh}, 1);
    const core::ClaimId next = turns.next();
    turns.update(next, next == long_one ? --left : 0, true);
  }
  EXPECT_EQ(left, 900);
}

/// The most chunks under way once it has settled, on a link that carries one at a time.
size_t settled_width(core::Duration chunk_time, core::Duration round_trip) {
  core::Window window(round_trip);
  std::deque<std::pair<core::Time, core::Window::Stamp>> under_way;
  core::Time now;
  core::Time link_free;
  size_t most = 0;
  for (int chunk = 0; chunk < 400; ++chunk) {
    while (window.is_open()) {
      link_free = std::max(link_free, now + round_trip) + chunk_time;
      under_way.emplace_back(link_free, window.on_granted(now, 1));
    }
    if (chunk > 200) most = std::max(most, under_way.size());
    now = under_way.front().first;
    window.on_arrived(now, under_way.front().second, true);
    under_way.pop_front();
  }
  return most;
}

TEST(Window, FillsALongLinkAndQueuesLittleOnASlowOne) {
  EXPECT_EQ(settled_width(17ms, 100us), 2);
  EXPECT_GE(settled_width(1700us, 20ms), 15);
  EXPECT_GE(settled_width(200us, 100us), 15);
}

}  // namespace
}  // namespace kvferry::test
