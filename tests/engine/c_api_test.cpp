// kvferry/c.h. examples/hand_over.c shows that it is C.

#include <array>
#include <atomic>
#include <numeric>

#include "engine/harness.h"
#include "kvferry/c.h"

namespace kvferry::test {
namespace {

/// Two groups, given against the order of their names: "tokens" has two layers of 8 pages of 4
/// numbers, and "state" a third layer of the same shape.
class CRank {
 public:
  using Layer = std::array<int32_t, 32>;

  CRank(kvferry_role role, const char* instance, const kvferry_coordinator* coordinator) {
    const std::array caches{make_cache(0, 2), make_cache(2, 1)};
    const std::array<kvferry_group, 2> groups{{{"tokens", caches[0]}, {"state", caches[1]}}};
    const kvferry_node_options options{.size = sizeof options,
                                       .coordinator = kvferry_coordinator_address(coordinator),
                                       .model = "test",
                                       .instance = instance,
                                       .lease_s = 60,
                                       .staging_bytes = kSmallStaging};
    kvferry_error error;
    EXPECT_EQ(kvferry_node_create(role, groups.data(), 2, &options, &node, &error), KVFERRY_OK)
        << error.message;
    for (kvferry_cache* const cache : caches) kvferry_cache_destroy(cache);
  }
  ~CRank() {
    EXPECT_EQ(released_, 0);
    kvferry_node_destroy(node);
    EXPECT_EQ(released_, 2);
  }
  CRank(const CRank&) = delete;
  CRank& operator=(const CRank&) = delete;

  std::array<Layer, 3> layers{};
  kvferry_node* node = nullptr;

 private:
  kvferry_cache* make_cache(int first_layer, size_t count) {
    std::vector<kvferry_plane> planes;
    for (int layer = first_layer; planes.size() < count; ++layer)
      planes.push_back({layer, layers[layer].data(), 16, 4});
    const kvferry_part part{.name = "latent",
                            .dtype = "int32",
                            .head_bytes = 4,
                            .page_size = 4,
                            .num_pages = 8,
                            .planes = planes.data(),
                            .num_planes = count};
    const kvferry_layout layout{.size = sizeof layout,
                                .parts = &part,
                                .num_parts = 1,
                                .total_layers = 3,
                                .release = [](void* released) { ++*static_cast<int*>(released); },
                                .release_context = &released_};
    kvferry_cache* cache = nullptr;
    kvferry_error error;
    EXPECT_EQ(kvferry_cache_create(&layout, &cache, &error), KVFERRY_OK) << error.message;
    return cache;
  }

  int released_ = 0;
};

class CApi : public testing::Test {
 protected:
  CApi() {
    for (int layer = 0; layer < 3; ++layer)
      std::iota(prefill.layers[layer].begin(), prefill.layers[layer].end(), 100 * (layer + 1));
  }
  void TearDown() override {
    kvferry_transfer_destroy(outgoing);
    kvferry_transfer_destroy(incoming);
    kvferry_coordinator_destroy(coordinator);
  }

  static kvferry_coordinator* make_coordinator() {
    kvferry_coordinator* made = nullptr;
    EXPECT_EQ(kvferry_coordinator_create(nullptr, &made, nullptr), KVFERRY_OK);
    return made;
  }

  testing::AssertionResult gives(kvferry_status status, kvferry_status expected = KVFERRY_OK,
                                 std::string_view words = "") const {
    const std::string_view message = error.message;
    return testing::AssertionResult(status == expected &&
                                    message.find(words) != std::string_view::npos)
           << kvferry_status_name(status) << ": " << message;
  }

  static constexpr std::array<int64_t, 2> kPages{5, 1};
  static constexpr std::array<int32_t, 1> kState{9};
  /// Eight tokens, and a state.
  const std::array<kvferry_slots, 2> slots{{{kPages.data(), 2, true, true, 8}, {kState.data(), 1}}};

  kvferry_error error{};
  kvferry_coordinator* coordinator = make_coordinator();
  CRank prefill{KVFERRY_BOTH, "prefill", coordinator};
  CRank decode{KVFERRY_RECEIVER, "decode", coordinator};
  kvferry_transfer* outgoing = nullptr;
  kvferry_transfer* incoming = nullptr;
};

TEST_F(CApi, AStreamOfTwoGroupsThatEndsEarlyArrivesWithAllThatIsSaidOfIt) {
  const std::array<int64_t, 2> skip{2, -1};
  const std::array<int64_t, 2> least{4, -1};
  const kvferry_receive_options receiving{.size = sizeof receiving,
                                          .skip_tokens = skip.data(),
                                          .min_tokens = least.data(),
                                          .sender = "prefill"};
  ASSERT_TRUE(
      gives(kvferry_receive(decode.node, "r", slots.data(), &receiving, &incoming, &error)));
  std::atomic<int> calls = 0;
  ASSERT_TRUE(gives(kvferry_transfer_on_end(
      incoming, [](void* count) { ++*static_cast<std::atomic<int>*>(count); }, &calls, &error)));
  const kvferry_open_options opening{.size = sizeof opening, .payload_later = true};
  ASSERT_TRUE(gives(kvferry_open(prefill.node, "r", &opening, &outgoing, &error)));

  const std::array<int32_t, 6> from{0, 1, 2, 3, 4, 5};
  const kvferry_slots six{from.data(), 6};
  for (const int32_t layer : {1, 0}) {
    const kvferry_push_options push{.size = sizeof push, .layers = &layer, .num_layers = 1};
    ASSERT_TRUE(gives(kvferry_transfer_push(outgoing, &six, &push, &error)));
  }
  const kvferry_push_options state{.size = sizeof state, .group = 1};
  ASSERT_TRUE(gives(kvferry_transfer_push(outgoing, &slots[1], &state, &error)));
  EXPECT_TRUE(gives(kvferry_transfer_wait_layer(incoming, 2, 60, &error)));
  EXPECT_TRUE(gives(kvferry_transfer_wait(incoming, 0, &error), KVFERRY_STILL_PENDING));
  EXPECT_TRUE(gives(kvferry_node_drain(decode.node, 0, &error), KVFERRY_STILL_PENDING));
  std::array<int64_t, 2> counts{};
  EXPECT_TRUE(gives(kvferry_transfer_skip_tokens(outgoing, counts.data(), &error)));
  EXPECT_EQ(counts, (std::array<int64_t, 2>{2, 0}));
  EXPECT_TRUE(gives(kvferry_transfer_num_tokens(incoming, counts.data(), &error)));
  EXPECT_EQ(counts, (std::array<int64_t, 2>{-1, -1}));

  const std::array<int64_t, 2> length{6, 1};
  const kvferry_finish_options finish{
      .size = sizeof finish, .payload = {"a\0b", 3}, .num_tokens = length.data()};
  ASSERT_TRUE(gives(kvferry_transfer_finish(outgoing, &finish, &error)));
  ASSERT_TRUE(gives(kvferry_transfer_wait(incoming, KVFERRY_FOREVER, &error)));
  EXPECT_TRUE(gives(kvferry_node_close(decode.node, 0, &error)));
  EXPECT_EQ(calls, 1);

  std::array<CRank::Layer, 3> expected{};
  for (int token = 2; token < 6; ++token) {
    for (const int layer : {0, 1})
      expected[layer][kPages[token / 4] * 4 + token % 4] = 100 * (layer + 1) + token;
  }
  expected[2][9] = 309;
  EXPECT_EQ(decode.layers, expected);
  kvferry_bytes payload{};
  EXPECT_TRUE(gives(kvferry_transfer_payload(incoming, &payload, &error)));
  EXPECT_EQ(std::string(static_cast<const char*>(payload.data), payload.count),
            std::string("a\0b", 3));
  EXPECT_TRUE(gives(kvferry_transfer_num_tokens(incoming, counts.data(), &error)));
  EXPECT_EQ(counts, length);
  kvferry_report report{.size = sizeof report};
  EXPECT_TRUE(gives(kvferry_transfer_report(incoming, &report, &error)));
  EXPECT_EQ(report.payload_bytes, 9 * 4);
  EXPECT_STREQ(report.peer, "prefill");
}

TEST_F(CApi, AStandingOfferIsFetchedAndItsEndIsPolled) {
  ASSERT_TRUE(
      gives(kvferry_publish(prefill.node, "doc", slots.data(), nullptr, &outgoing, &error)));
  ASSERT_TRUE(gives(kvferry_node_extend(prefill.node, "doc", 1000, &error)));
  ASSERT_TRUE(gives(kvferry_fetch(decode.node, "doc", slots.data(), nullptr, &incoming, &error)));
  EXPECT_TRUE(gives(kvferry_transfer_wait(incoming, 60, &error)));
  EXPECT_EQ(decode.layers[1][7], 207);

  EXPECT_TRUE(gives(kvferry_node_cancel(prefill.node, "doc", &error)));
  EXPECT_TRUE(gives(kvferry_node_drain(prefill.node, KVFERRY_FOREVER, &error)));
  kvferry_transfer** ended = nullptr;
  size_t count = 0;
  EXPECT_TRUE(gives(kvferry_node_poll(prefill.node, &ended, &count, &error)));
  ASSERT_EQ(count, 1);
  kvferry_state state{};
  EXPECT_TRUE(gives(kvferry_transfer_state(ended[0], &state, &error)));
  EXPECT_EQ(state, KVFERRY_STATE_CANCELLED);
  EXPECT_TRUE(gives(kvferry_transfer_wait(ended[0], 0, &error), KVFERRY_CANCELLED, "by prefill"));
  kvferry_transfer_destroy(ended[0]);
  kvferry_free(ended);
}

TEST_F(CApi, MisuseIsACodeWithItsCause) {
  const auto refused = [&](kvferry_status status, std::string_view words) {
    return gives(status, KVFERRY_INVALID_ARGUMENT, words);
  };
  const auto send = [&](kvferry_node* node, const char* id, const kvferry_slots* lists,
                        const void* options = nullptr) {
    return kvferry_send(node, id, lists, static_cast<const kvferry_send_options*>(options),
                        &outgoing, &error);
  };
  EXPECT_TRUE(refused(send(nullptr, "r", slots.data()), "node is NULL"));
  EXPECT_TRUE(refused(send(prefill.node, nullptr, slots.data()), "request_id is NULL"));
  EXPECT_TRUE(refused(send(prefill.node, "r", nullptr), "slots is NULL"));
  EXPECT_TRUE(refused(send(decode.node, "r", slots.data()), "only receives"));
  EXPECT_EQ(kvferry_send(prefill.node, "r", slots.data(), nullptr, nullptr, nullptr),
            KVFERRY_INVALID_ARGUMENT);
  const kvferry_send_options unsized{};
  EXPECT_TRUE(refused(send(prefill.node, "r", slots.data(), &unsized), "sizeof"));
  struct {
    kvferry_send_options known;
    int64_t added;
  } later{{.size = sizeof later, .timeout_s = 0.01}, 1};
  EXPECT_TRUE(refused(send(prefill.node, "r", slots.data(), &later), "this version"));
  EXPECT_EQ(outgoing, nullptr);

  // Its message is too long to fit, and is cut between two characters.
  std::string id;
  while (id.size() < 1020) id += "\xe8\xaf\xb7";
  later.added = 0;
  ASSERT_TRUE(gives(send(prefill.node, ("x" + id).c_str(), slots.data(), &later)));
  const kvferry_status end = kvferry_transfer_wait(outgoing, 60, &error);
  EXPECT_TRUE(end == KVFERRY_TIMEOUT || end == KVFERRY_UNREACHABLE);
  EXPECT_EQ(error.message, "request \"x" + id.substr(0, 1011));
  EXPECT_TRUE(refused(kvferry_transfer_wait_layer(outgoing, 0, 0, &error), "is an outgoing one"));
  const kvferry_push_options push{.size = sizeof push, .group = 2};
  EXPECT_TRUE(refused(kvferry_transfer_push(outgoing, slots.data(), &push, &error), "group is 2"));

  const kvferry_coordinator_options taken{.size = sizeof taken,
                                          .listen = kvferry_coordinator_address(coordinator)};
  kvferry_coordinator* second = coordinator;
  EXPECT_TRUE(
      gives(kvferry_coordinator_create(&taken, &second, &error), KVFERRY_RUNTIME_ERROR, "in use"));
  EXPECT_EQ(second, nullptr);
  const kvferry_layout empty{.size = sizeof empty, .release = [](void*) { ADD_FAILURE(); }};
  kvferry_cache* cache = nullptr;
  EXPECT_TRUE(refused(kvferry_cache_create(&empty, &cache, &error), "part"));
}

}  // namespace
}  // namespace kvferry::test
