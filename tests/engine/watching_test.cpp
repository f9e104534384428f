// What a caller and a scraper see of transfers that are under way.

#include "engine/harness.h"
#include "engine/raw_socket.h"
#include "engine/traffic.h"
#include "engine/valve.h"

namespace kvferry::test {
namespace {

TEST(Watching, AStuckPathShowsWhatHasLandedAndIsNotWaiting) {
  const Coordinator coordinator;
  Valve valve;
  PairSetup setup{.sending = options_for(coordinator.address()), .receiver_tap = valve.tap()};
  setup.sending.instance = "prefill";
  setup.receiving.instance = "decode";
  const std::string address = setup.sending.metrics = Coordinator().address();
  Pair pair(setup);
  const auto shows = [&](const std::string& line) {
    RawSocket client(address);
    client.write("GET /metrics HTTP/1.1\r\n\r\n");
    return client.read_to_end().find("\nkvferry_" + line + "\n") != std::string::npos;
  };

  const Placed request = pair.place("r", 32);
  const Incoming incoming = pair.receive(request);
  EXPECT_TRUE(eventually([&] { return incoming.report().waiting_seconds > 0.01; }));
  EXPECT_EQ(incoming.report().peer, "");
  valve.hold_from(4);
  const Outgoing outgoing = pair.send(request);
  EXPECT_TRUE(eventually([&] { return valve.held() > 0 && valve.passed() > 0; }));
  const int64_t landed = valve.passed() * int64_t{16 << 10};
  for (const auto& [transfer, peer] :
       {std::pair<Transfer, const char*>(incoming, "prefill"), {outgoing, "decode"}}) {
    EXPECT_TRUE(
        eventually([&, &watched = transfer] { return watched.report().payload_bytes == landed; }));
    const Report before = transfer.report();
    std::this_thread::sleep_for(20ms);
    const Report after = transfer.report();
    EXPECT_GE(after.seconds, before.seconds + 0.02);
    EXPECT_NEAR(after.waiting_seconds, before.waiting_seconds, 1e-6);
    EXPECT_EQ(after.peer + " " + after.path, std::string(peer) + " mapped/host");
    EXPECT_FALSE(after.ended);
  }
  const std::string labels = R"({peer="decode",direction="send")";
  EXPECT_TRUE(shows("payload_bytes_total " + std::to_string(landed)));
  EXPECT_TRUE(shows("peer_moving_transfers" + labels + "} 1"));

  valve.release();
  EXPECT_TRUE(is_done(incoming));
  EXPECT_TRUE(is_done(outgoing));
  pair.target.expect(request.id, request.to);
  EXPECT_TRUE(outgoing.report().ended);
  const double seconds = outgoing.report().seconds;
  EXPECT_TRUE(shows("peer_payload_bytes_total" + labels + R"(,path="mapped/host"} 131072)"));
  EXPECT_TRUE(shows("peer_moving_transfers" + labels + "} 0"));
  EXPECT_TRUE(shows(R"(transfer_moving_seconds_bucket{direction="send",le="0.025"} 0)"));
  EXPECT_TRUE(shows(R"(transfer_moving_seconds_count{direction="send"} 1)"));
  EXPECT_EQ(outgoing.report().seconds, seconds);
}

TEST(Watching, PeersAndPathsPastTheLimitShareASeriesUntilOthersAreIdle) {
  using engine::Traffic;
  Traffic traffic;
  const auto land = [&](const std::string& peer, const std::string& path, core::Duration time) {
    traffic.on_progress(core::Role::kSender, {{}, {.peer = peer}, {}, path, 1, 1},
                        core::Time(time));
  };
  const auto series = [&](const std::string& start) {
    metrics::Page page;
    traffic.write(page, engine::TransferTable());
    size_t count = 0;
    for (size_t at = 0; (at = page.text().find("\nkvferry_peer_payload_bytes_total{" + start,
                                               at + 1)) != std::string::npos;)
      ++count;
    return count;
  };
  for (size_t number = 0; number < 1000; ++number) land(std::to_string(number), "tcp", 0s);
  EXPECT_EQ(series(""), Traffic::kMaxPeers + 1);
  EXPECT_EQ(series(R"x(peer="(others)",direction="send",path="tcp"} 872)x"), 1);
  for (size_t number = 0; number < 100; ++number) land("0", std::to_string(number), 1min);
  EXPECT_EQ(series(R"(peer="0")"), Traffic::kMaxPaths + 1);
  land("new", "tcp", Traffic::kIdleTime + 1s);
  EXPECT_EQ(series(R"(peer="new")"), 1);
  EXPECT_EQ(series(""), Traffic::kMaxPaths + 2);
}

}  // namespace
}  // namespace kvferry::test
