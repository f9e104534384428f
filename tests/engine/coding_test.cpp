// Checksums and compression, as the two sides agree on them.

#include <algorithm>
#include <cstring>

#include "core/protocol/link_gauge.h"
#include "engine/harness.h"
#include "engine/valve.h"
#include "support/gpu.h"

namespace kvferry::test {
namespace {

using core::Carried;

void expect_caught(const Valve::Meddle& fault, Device from, Device to) {
  const Coordinator coordinator;
  PairSetup setup{options_for(coordinator.address(), "ucx")};
  setup.sending.instance = "prefill-7";
  setup.sending.checksum = true;
  setup.source.device = from;
  setup.target.device = to;
  Valve valve(fault);
  setup.receiver_tap = valve.tap();
  Pair pair(setup);

  const Placed request = pair.place("damaged", 256);
  const Outgoing outgoing = pair.send(request);
  const Incoming incoming = pair.receive(request);
  EXPECT_TRUE(
      ends_with(incoming, ErrorCode::kCorrupt, {"prefill-7", "with tokens ", " of layers "}));
  EXPECT_TRUE(ends_with(outgoing, ErrorCode::kCorrupt));
  pair.target.expect_anything(request.to);
  pair.move("the next", 256);
}

void expect_every_fault_caught(Device from, Device to) {
  const auto at_third = [](const std::function<void(Carried&)>& damage) {
    return [damage](int number, Carried& carried) {
      if (number == 3) damage(carried);
    };
  };
  const auto flip = [](Carried& chunk) { chunk.bytes[5000] ^= std::byte{4}; };
  const auto swap_rows = [](Carried& chunk) {
    std::ranges::swap_ranges(chunk.bytes.first(512), chunk.bytes.subspan(512, 512));
  };
  const auto truncate = [](Carried& chunk) { chunk.bytes = chunk.bytes.first(8192); };
  const auto strip = [](Carried& chunk) {
    chunk.bytes = chunk.bytes.first(16384);
    chunk.packed = false;
  };
  for (const auto& damage : {+flip, +swap_rows, +truncate, +strip})
    expect_caught(at_third(damage), from, to);

  std::vector<std::byte> earlier;
  const auto stale = [&](int number, Carried& carried) {
    if (number == 2) earlier.assign(carried.bytes.begin(), carried.bytes.end());
    if (number == 3) std::ranges::copy(earlier, carried.bytes.begin());
  };
  expect_caught(stale, from, to);
}

TEST(Checksums, CatchFlippedSwappedStaleAndShortChunks) {
  expect_every_fault_caught(Device::host(), Device::host());
}

TEST(Checksums, CatchTheSameBetweenGpuAndHost) {
  KVFERRY_SKIP_WITHOUT_GPU();
  expect_every_fault_caught(Device::host(), Device::cuda());
  expect_every_fault_caught(Device::cuda(), Device::host());
}

TEST(Checksums, AreNotNeededToCatchAShortChunk) {
  const Coordinator coordinator;
  Valve valve([](int, Carried& carried) { carried.bytes = carried.bytes.first(256); });
  Pair pair({.sending = options_for(coordinator.address()), .receiver_tap = valve.tap()});
  const Placed request = pair.place("short", 4);
  pair.send(request);
  EXPECT_TRUE(ends_with(pair.receive(request), ErrorCode::kCorrupt, {"wrong length"}));
}

/// The share of the payload that goes on the wire, for values that are all alike.
double wire_share(const char* sending, const char* receiving) {
  const Coordinator coordinator;
  PairSetup setup{options_for(coordinator.address())};
  setup.sending.compression = sending;
  setup.receiving.compression = receiving;
  Pair pair(setup);
  const Placed request{"alike", pair.source.allocate(256), pair.target.allocate(256)};
  for (const Part& part : pair.source.cache().layout().parts) {
    for (const auto& [layer, plane] : part.planes)
      std::memset(plane.base, 0x3f, part.num_pages * plane.page_stride);
  }
  pair.source.expect_anything({{"kv", numbers(0, 2048)}});
  pair.target.expect_anything(request.to);
  const Outgoing outgoing = pair.send(request);
  const Incoming incoming = pair.receive(request);
  EXPECT_TRUE(is_done(incoming));
  EXPECT_TRUE(is_done(outgoing));
  EXPECT_EQ(outgoing.report().wire_bytes, incoming.report().wire_bytes);
  return static_cast<double>(incoming.report().wire_bytes) /
         static_cast<double>(incoming.report().payload_bytes);
}

TEST(Compression, IsOnIfEitherSideAsks) {
  EXPECT_LT(wire_share("on", "off"), 0.8);
  EXPECT_LT(wire_share("auto", "on"), 0.8);
  EXPECT_EQ(wire_share("auto", "off"), 1);
  EXPECT_EQ(wire_share("auto", "auto"), 1);
}

TEST(Compression, AutoFollowsTheLinkAndTheCodec) {
  constexpr int64_t kChunk = 1 << 20;
  core::LinkGauge gauge(5e9);
  core::Time now;
  const auto send_at = [&](double bytes_per_s) {
    for (int chunk = 0; chunk < 400; ++chunk) {
      now += 1s;  // with nothing to send
      gauge.on_sending(now);
      now += std::chrono::duration_cast<core::Duration>(Seconds(kChunk / bytes_per_s));
      gauge.on_sent(now, kChunk);
    }
  };
  EXPECT_FALSE(gauge.should_compress());
  send_at(10e9);
  EXPECT_FALSE(gauge.should_compress());
  send_at(1e9);
  EXPECT_TRUE(gauge.should_compress());
  for (int chunk = 0; chunk < 50; ++chunk) gauge.on_compressed(kChunk, Seconds(kChunk / 0.9e9));
  EXPECT_FALSE(gauge.should_compress());
}

TEST(Compression, AutoDoesNotTakeOneStreamOfManyForTheLink) {
  for (const int at_once : {1, 4}) {
    core::LinkGauge gauge(4e9, 4);
    core::Time now;
    for (int round = 0; round < 100; ++round) {
      for (int chunk = 0; chunk < at_once; ++chunk) gauge.on_sending(now);
      now += at_once * 1ms;
      for (int chunk = 0; chunk < at_once; ++chunk) gauge.on_sent(now, 1'500'000);
    }
    EXPECT_EQ(gauge.should_compress(), at_once == 4);
  }
}

}  // namespace
}  // namespace kvferry::test
