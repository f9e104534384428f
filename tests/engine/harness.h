#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <string>

#include "engine/engine.h"
#include "kvferry/kvferry.h"
#include "support/test_pool.h"

/// What the tests need of an engine, and the public API does not give.
struct kvferry::engine::Access {
  /// Only the half or halves that `role` names may be used.
  static Node node(core::Role role, const CacheGroups& caches, const Options& options,
                   const Tap& tap = {}) {
    return Node(Engine::start(role, caches, options, tap));
  }
};

namespace kvferry::test {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

/// Far longer than anything takes, even under a sanitizer.
inline constexpr Seconds kPatience = 60s;

/// Sixteen chunks of 16 KiB, so that even a small request takes many.
inline constexpr int64_t kSmallStaging = 16 * (20 << 10);

/// 4 KiB a token.
inline Model small_model() { return Model::gqa(4, 4, 128); }

Options options_for(const std::string& coordinator, const std::string& transport = "auto");

testing::AssertionResult is_done(const Transfer& transfer);
/// It ends with that code, and its message has each of `words`.
testing::AssertionResult ends_with(const Transfer& transfer, ErrorCode code,
                                   std::initializer_list<std::string_view> words = {});
/// The call throws, and the message has `words`.
testing::AssertionResult refuses(const std::function<void()>& call, std::string_view words);
/// All of it is as expected, and none of it is claimed.
testing::AssertionResult is_right_and_free(const TestPool& pool);
bool eventually(const std::function<bool()>& condition);

/// A request's slots on both sides.
struct Placed {
  std::string id;
  SlotLists from;
  SlotLists to;
};

struct PairSetup {
  Options sending;
  Options receiving = sending;
  transport::Tap sender_tap = {};
  transport::Tap receiver_tap = {};
  Model model = small_model();
  Memory source = {.num_pages = 128};
  Memory target = source;
};

/// One prefill rank and one decode rank in this process. Both pools are checked when it goes.
class Pair {
 public:
  explicit Pair(const PairSetup& setup);
  ~Pair();
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;

  /// Takes pages on both sides, and fills the sender's.
  Placed place(const std::string& id, int tokens);
  void release(const Placed& request);
  Outgoing send(const Placed& request, Seconds timeout = kPatience);
  Incoming receive(const Placed& request, Seconds timeout = kPatience);
  /// A whole hand-over, which must succeed. Returns the receiver's report.
  Report move(const std::string& id, int tokens);

  TestPool source;
  TestPool target;
  Sender sender;
  Receiver receiver;
};

}  // namespace kvferry::test
