// Who gets in, and what a bad client or peer can do.

#include <list>

#include "coordinator/query.h"
#include "core/protocol/wire.h"
#include "engine/harness.h"
#include "engine/raw_socket.h"
#include "engine/valve.h"
#include "transport/signals.h"

namespace kvferry::test {
namespace {

std::string address_of_sender(const Coordinator& coordinator, const std::string& token = "") {
  std::string address;
  EXPECT_TRUE(eventually([&] {
    for (const auto& node :
         coordinator::query_status(coordinator.address(), {}, kPatience, token).nodes) {
      if (node.role == core::Role::kSender) address = node.address;
    }
    return !address.empty();
  }));
  return address;
}

std::string frame_of(const core::Message& message) {
  std::vector<uint8_t> bytes;
  core::append_frame(message, bytes);
  return {bytes.begin(), bytes.end()};
}

TEST(Doors, EverythingListensOnLoopbackUnlessToldOtherwise) {
  const Coordinator coordinator;
  Pair pair({options_for(coordinator.address(), "ucx")});
  pair.move("opens UCX's ports", 10);
  const std::vector<std::string> hosts = listening_hosts();
  EXPECT_GE(hosts.size(), 4);
  for (const std::string& host : hosts) EXPECT_EQ(host, "127.0.0.1");
}

TEST(Doors, ListeningBeyondLoopbackNeedsATokenOrAnOptOut) {
  const TestPool pool(small_model());
  Options options = options_for("127.0.0.1:1");
  options.listen = "0.0.0.0:0";
  EXPECT_TRUE(refuses([&] { Sender(pool.cache(), options); }, "set a token"));
  EXPECT_TRUE(refuses([&] { Receiver(pool.cache(), options); }, "set a token"));
  EXPECT_TRUE(refuses([] { Coordinator({.listen = "[::]:0"}); }, "set a token"));
  EXPECT_NO_THROW(net::choose_listen_address({"0.0.0.0", 0}, net::find_key("", true)));
  EXPECT_NO_THROW(net::choose_listen_address({"0.0.0.0", 0}, net::find_key("token", false)));
}

TEST(Doors, WrongOrMissingTokenIsRefusedWhileTheRightOneWorks) {
  const Coordinator coordinator({.token = "right"});
  Options options = options_for(coordinator.address());
  options.token = "right";
  Pair pair({options});
  TestPool pool(small_model());
  for (const auto& [token, words] :
       {std::pair("wrong", "tokens differ"), {"", "only one end has a token"}}) {
    options.token = token;
    const Incoming stranger =
        Receiver(pool.cache(), options).receive("a", views_of(pool.allocate(4)));
    EXPECT_TRUE(ends_with(stranger, ErrorCode::kRefused, {words}));
    EXPECT_TRUE(refuses(
        [&] { coordinator::query_status(coordinator.address(), {}, kPatience, options.token); },
        words));
  }
  pair.move("a", 100);

  // A sender's own port asks for the token too.
  RawSocket stranger(address_of_sender(coordinator, "right"));
  stranger.write(frame_of(core::Heartbeat{}));
  EXPECT_NE(stranger.read_to_end().find("only one end has a token"), std::string::npos);
}

TEST(Doors, TokenKeepsMessagesOffTheWire) {
  for (const bool with_token : {false, true}) {
    const Coordinator coordinator({.token = with_token ? "token" : ""});
    const Relay relay(coordinator.address());
    Options options = options_for(coordinator.address());
    options.token = with_token ? "token" : "";
    PairSetup setup{options};
    setup.receiving.coordinator = relay.address();
    Pair(setup).move("a secret prompt's id", 4);
    EXPECT_EQ(relay.overheard().find("a secret prompt's id") == std::string::npos, with_token);
  }
}

TEST(Doors, BadClientsAreDroppedWhileAGoodOneGoesOn) {
  const Coordinator coordinator;
  Options options = options_for(coordinator.address());
  options.lease = 2s;
  Pair pair({options});
  const std::string heartbeat = frame_of(core::Heartbeat{});
  std::list<RawSocket> clients;
  for (const std::string& address : {coordinator.address(), address_of_sender(coordinator)}) {
    for (const std::string& bytes :
         {std::string(), heartbeat.substr(0, 9), heartbeat, std::string(64, '\xff'),
          std::string("\x10\0\0\0not a flatbuffer", 20), std::string("GET / HTTP/1.1\r\n\r\n")}) {
      clients.emplace_back(address).write(bytes);
    }
  }
  pair.move("meanwhile", 100);
  for (RawSocket& client : clients) EXPECT_NO_THROW(client.read_to_end());
  pair.move("afterwards", 100);
}

TEST(Doors, ANodeOfTheFirstReleaseIsRefusedWithBothVersions) {
  // What a receiver of that release sends first, as recorded from one.
  const std::string hex =
      "5c010000100000004b56465908000c000700080008000000000000021800000014003200040008001c000c00"
      "240010001400180014000000010000000100000038000000f8000000fc000000080100006c8098d2b8396d74"
      "00f2052a0100000000000000000012001800070008000c000000000010001400120000000000000110000000"
      "18000000010000001c000000050000006c6c616d61000000060000006465636f646500000100000014000000"
      "00000e001400040008000c00000010000e00000010000000140000000100000014000000020000006b760000"
      "0000000000000000010000001400000000000e0020000400080014000c0010000e0000001c00000020000000"
      "0100000024000000100000000000000000000000020000006b7600000600000075696e743136000001000000"
      "0000000001000000000000000000000003000000000020000000000000000000060000006d61707065640000";
  std::string hello;
  for (size_t at = 0; at < hex.size(); at += 2) {
    hello += static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16));
  }
  const Coordinator coordinator;
  Pair pair({options_for(coordinator.address())});
  for (const std::string& address : {coordinator.address(), address_of_sender(coordinator)}) {
    RawSocket older(address);
    older.write(hello);
    EXPECT_NE(older.read_to_end().find("one end speaks version 1, the other version 2"),
              std::string::npos);
  }
}

TEST(Doors, HealthFailsWhileTheProgressLoopIsStalled) {
  const Coordinator coordinator;
  Valve valve;
  PairSetup setup{.sending = options_for(coordinator.address()), .receiver_tap = valve.tap()};
  const std::string address = setup.receiving.metrics = Coordinator().address();
  Pair pair(setup);
  const auto answers = [&](const std::string& path, std::string_view words) {
    RawSocket client(address);
    client.write("GET " + path + " HTTP/1.1\r\n\r\n");
    return client.read_to_end().find(words) != std::string::npos;
  };
  EXPECT_TRUE(answers("/healthz", "200 OK"));
  EXPECT_TRUE(answers("/other", "404"));

  valve.freeze_at(1);
  const Placed request = pair.place("stuck", 32);
  pair.send(request);
  const Incoming incoming = pair.receive(request);
  EXPECT_TRUE(eventually([&] {
    std::this_thread::sleep_for(100ms);
    return answers("/healthz", "503");
  }));
  EXPECT_TRUE(answers("/readyz", "\r\n\r\nstalled: "));
  EXPECT_TRUE(answers("/metrics", "kvferry_node_state{state=\"stalled\"} 1\n"));
  EXPECT_TRUE(answers("/metrics", "kvferry_held_pages{group=\"kv\"} 2\n"));
  valve.thaw();
  EXPECT_TRUE(is_done(incoming));
  EXPECT_TRUE(answers("/healthz", "200 OK"));
  // Chunks follow the bytes, however scattered the pages: 128 KiB by 16.
  EXPECT_TRUE(answers("/metrics", "kvferry_chunks_total 8\n"));
  pair.target.expect(request.id, request.to);
}

TEST(Doors, AFaultOnOnePathMovesThePeerToTheNextAndIsCounted) {
  const Coordinator coordinator;
  Valve valve([&valve](int number, core::Carried&) {
    if (number == 20) valve.break_channel();
  });
  PairSetup setup{.sending = options_for(coordinator.address()), .receiver_tap = valve.tap()};
  const std::string address = setup.receiving.metrics = Coordinator().address();
  Pair pair(setup);
  EXPECT_EQ(pair.move("broken off", 1000).path, "mapped/host+tcp");
  EXPECT_EQ(pair.move("the next", 100).path, "tcp");
  RawSocket client(address);
  client.write("GET /metrics HTTP/1.1\r\n\r\n");
  EXPECT_NE(client.read_to_end().find("kvferry_path_fallbacks_total 1\n"), std::string::npos);
}

/// A hand-over from a sender whose signals are changed on their way out.
void expect_forgery_refused(const std::function<void(transport::signal::BodyUnion&)>& forge,
                            std::string_view words) {
  const Coordinator coordinator;
  Valve valve;
  valve.rewrite_signals([&](std::string& bytes) {
    transport::signal::BodyUnion body = transport::signal::decode(bytes);
    forge(body);
    bytes = transport::signal::encode(std::move(body));
  });
  Pair pair({.sending = options_for(coordinator.address(), "mapped"), .sender_tap = valve.tap()});
  const Placed request = pair.place("forged", 4);
  pair.send(request);
  EXPECT_TRUE(ends_with(pair.receive(request), ErrorCode::kTransport, {words}));
}

TEST(Doors, SendersWordForAnAddressIsChecked) {
  for (const int64_t offset : {int64_t{-256}, kSmallStaging, INT64_MAX - 255}) {
    expect_forgery_refused(
        [&](auto& body) {
          if (auto* const ready = body.AsChunkReady()) ready->offset = offset;
        },
        "outside its staging memory");
  }
  expect_forgery_refused([](auto& body) { body.AsMapOffer()->descriptor = 1; },
                         "not on one machine");
}

}  // namespace
}  // namespace kvferry::test
