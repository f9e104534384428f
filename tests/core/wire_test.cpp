#include "core/protocol/wire.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "core/expectations.h"
#include "core/samples.h"
#include "support/frames.h"
#include "support/test_pool.h"

namespace kvferry::core {
namespace {

using test::frame_of;
using test::refusal_of;
using test::says;
using test::through_wire;

template <typename Type, typename... Types>
constexpr bool kOneOf = (std::is_same_v<Type, Types> || ...);

/// All fields of a struct. One that gains a field stops this from compiling, so none is overlooked.
template <typename T>
auto fields_of(const T& m) {
  if constexpr (kOneOf<T, Heartbeat, Leave, Drain>) {
    return std::tie();
  } else if constexpr (kOneOf<T, Refusal, Release, Proof>) {
    const auto& [a] = m;
    return std::tie(a);
  } else if constexpr (kOneOf<T, Origin, Accept, Seal, Abort, Fail, Query, Cancel, Signal, Shut,
                              Confirm>) {
    const auto& [a, b, c] = m;
    return std::tie(a, b, c);
  } else if constexpr (kOneOf<T, Want>) {
    const auto& [a, b, c, d] = m;
    return std::tie(a, b, c, d);
  } else if constexpr (kOneOf<T, Pair, Bind, Grant, Ready, AbsentStatus, ClaimStatus,
                              RequestStatus>) {
    const auto& [a, b, c, d, e] = m;
    return std::tie(a, b, c, d, e);
  } else if constexpr (kOneOf<T, GroupShape, PartShape, Outcome, Landed>) {
    const auto& [a, b, c, d, e, f] = m;
    return std::tie(a, b, c, d, e, f);
  } else if constexpr (kOneOf<T, Claim>) {
    const auto& [a, b, c, d, e, f, g] = m;
    return std::tie(a, b, c, d, e, f, g);
  } else if constexpr (kOneOf<T, NodeStatus, Status>) {
    const auto& [a, b, c, d, e, f, g, h, i] = m;
    return std::tie(a, b, c, d, e, f, g, h, i);
  } else if constexpr (kOneOf<T, Shard, PairStatus>) {
    const auto& [a, b, c, d, e, f, g, h, i, j] = m;
    return std::tie(a, b, c, d, e, f, g, h, i, j);
  } else if constexpr (kOneOf<T, Hello>) {
    const auto& [a, b, c, d, e, f, g, h, i, j, k] = m;
    return std::tie(a, b, c, d, e, f, g, h, i, j, k);
  } else {
    const auto& [a, b] = m;
    return std::tie(a, b);
  }
}

/// Every value in a message, as text.
template <typename T>
std::string spell(const T& m) {
  std::string text;
  if constexpr (std::is_same_v<T, std::string>) {
    text = m;
  } else if constexpr (std::is_arithmetic_v<T>) {
    text = std::to_string(m);
  } else if constexpr (std::is_enum_v<T>) {
    text = spell(number(m));
  } else if constexpr (std::is_same_v<T, Duration>) {
    text = spell(m.count());
  } else if constexpr (std::is_same_v<T, Message>) {
    text = spell(m.index()) + std::visit([](const auto& body) { return spell(body); }, m);
  } else if constexpr (std::is_same_v<T, TokenSet>) {
    text = m.to_string();
  } else if constexpr (std::is_same_v<T, Blocks>) {
    text = spell(m.expanded());
  } else if constexpr (requires { *m; }) {
    if (m) text = spell(*m);
  } else if constexpr (requires { m.begin(); }) {
    for (const auto& item : m) text += spell(item);
  } else {
    std::apply([&](const auto&... field) { ((text += spell(field)), ...); }, fields_of(m));
  }
  return fmt::format("({})", text);
}

template <typename Body>
Body sample() {
  for (const auto& [name, message] : test::sample_messages()) {
    if (const auto* const body = std::get_if<Body>(&message)) return *body;
  }
  throw std::logic_error("no such sample");
}

template <typename Body>
std::string refusal_after(void (*change)(Body&)) {
  Body body = sample<Body>();
  change(body);
  return refusal_of([&] { through_wire(body); });
}

TEST(Wire, EveryFieldOfEveryMessageSurvives) {
  std::set<size_t> types;
  for (const auto& [name, message] : test::sample_messages()) {
    const std::vector<uint8_t> frame = frame_of(message);
    EXPECT_EQ(frame_bytes(std::span(frame).first<kFrameHeaderBytes>()), frame.size());
    EXPECT_EQ(spell(decode_frame(frame)), spell(message)) << name;
    types.insert(message.index());
  }
  EXPECT_EQ(types.size(), std::variant_size_v<Message>);
}

TEST(Wire, AHelloDoesNotGrowWithThePool) {
  const test::TestPool pool(test::Model::mla(2), {}, {.page_size = 16, .num_pages = 2});
  const auto hello_bytes = [&](int64_t num_pages) {
    CacheLayout layout = pool.cache().layout();
    for (Part& part : layout.parts) part.num_pages = num_pages;
    const Shard shard = describe({{"kv", KvCache(layout)}}, Role::kSender, NodeId{1}, "model", "");
    return frame_of(Hello{.shard = shard}).size();
  };
  EXPECT_EQ(hello_bytes(2), hello_bytes(1 << 20));
}

TEST(Wire, ATruncatedFrameIsRefused) {
  for (const auto& [name, message] : test::sample_messages()) {
    const std::vector<uint8_t> frame = frame_of(message);
    for (auto end = frame.begin(); end != frame.end(); ++end) {
      EXPECT_THROW(decode_frame(std::vector(frame.begin(), end)), std::invalid_argument) << name;
    }
  }
}

TEST(Wire, ADamagedFrameIsRefusedOrWithinTheLimits) {
  int refused = 0;
  for (const auto& [name, message] : test::sample_messages()) {
    std::vector<uint8_t> frame = frame_of(message);
    for (uint8_t& byte : frame) {
      for (const uint8_t flip : {0x01, 0x04, 0x80}) {
        byte ^= flip;
        try {
          const Message damaged = decode_frame(frame);
          EXPECT_NO_THROW(through_wire(damaged)) << name;
        } catch (const std::invalid_argument&) {
          ++refused;
        }
        byte ^= flip;
      }
    }
  }
  EXPECT_GT(refused, 1000);
}

TEST(Wire, OtherProtocolsAreRefused) {
  const std::string_view http = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
  const std::vector<uint8_t> bytes(http.begin(), http.end());
  EXPECT_GT(frame_bytes(std::span(bytes).first<kFrameHeaderBytes>()), kMaxStatusBytes);
  EXPECT_EQ(refusal_of([&] { decode_frame(bytes); }), "the bytes are not a kvferry message");
}

TEST(Wire, ValuesPastTheLimitsAreRefusedByName) {
  const std::vector<std::pair<std::string, const char*>> cases{
      {refusal_after<Claim>([](Claim& m) { m.request.resize(kMaxNameBytes + 1); }), "1025 bytes"},
      {refusal_after<Claim>([](Claim& m) { m.wants.resize(kMaxGroups + 1); }), "number of groups"},
      {refusal_after<Claim>([](Claim& m) { m.wants[0].num_tokens = kMaxTokens + 1; }),
       "num_tokens"},
      {refusal_after<Claim>([](Claim& m) { m.timeout = Duration::max(); }), "a duration"},
      {refusal_after<Bind>([](Bind& m) { m.wants[1].skip_tokens = 3; }), "skip_tokens"},
      {refusal_after<Hold>([](Hold& m) { m.pages.pages[0] = -1; }), "a page"},
      {refusal_after<Extend>([](Extend& m) { m.duration *= -1; }), "a duration"},
      {refusal_after<Accept>(
           [](Accept& m) { m.payload = make_payload(std::string(kMaxPayloadBytes + 1, 'x')); }),
       "limit of 1048576"},
      {refusal_after<Ready>([](Ready& m) {
         m.tokens = {INT32_MAX, INT32_MIN};
       }),
       "start of a range"},
      {refusal_after<Grant>([](Grant& m) {
         m.region.pieces = {5, 4};
       }),
       "end of a range"},
      {refusal_after<Grant>([](Grant& m) {
         m.region.tokens = TokenSet(Range{-4, -2});
       }),
       "start of a range"},
      {refusal_after<Ready>([](Ready& m) {
         m.slots = Blocks({INT32_MAX - 1, 0}, 4, 0, 5);
       }),
       "a slot is"},
      {refusal_after<Hello>([](Hello& m) { m.shard.groups[0].parts[0].scales = {-1}; }),
       "a scale of -1"},
      {refusal_after<Landed>([](Landed& m) { m.payload_bytes = INT64_MAX; }), "a byte count"},
      {refusal_after<Hello>([](Hello& m) { m.lease = {}; }), "a duration"},
      {refusal_after<Hello>([](Hello& m) { m.chunk_bytes[Staging::kHost] = 100; }),
       "not a chunk size"},
      {refusal_after<Hello>([](Hello& m) { m.shard.tp_size = 0; }), "tp_size 0"},
      {refusal_after<Hello>([](Hello& m) { m.shard.groups[0].parts[0].total_heads = 0; }),
       "total_heads 0"},
      {refusal_after<Hello>([](Hello& m) { m.shard.groups[0].total_layers = 5; }), "layer 5"},
  };
  for (const auto& [refusal, cause] : cases) EXPECT_TRUE(says(refusal, cause));
}

TEST(Wire, AnyFailureArrivesAsAPrintableOne) {
  const Refusal odd{{ErrorCode{200}, "\n" + std::string(2 * kMaxFailureBytes, 'x')}};
  const Failure arrived = std::get<Refusal>(through_wire(odd)).failure;
  EXPECT_EQ(arrived.code, ErrorCode::kProtocol);
  EXPECT_EQ(arrived.message, "\\x0a" + std::string(kMaxFailureBytes - 1, 'x'));
}

}  // namespace
}  // namespace kvferry::core
