#include "engine/harness.h"

#include <thread>

namespace kvferry::test {

Options options_for(const std::string& coordinator, const std::string& transport) {
  return {.coordinator = coordinator,
          .model = "test",
          .transport = transport,
          .lease = kPatience,
          .staging_bytes = kSmallStaging};
}

testing::AssertionResult is_done(const Transfer& transfer) {
  try {
    transfer.wait(kPatience);
    return testing::AssertionSuccess();
  } catch (const std::runtime_error& error) {
    return testing::AssertionFailure() << error.what();
  }
}

testing::AssertionResult ends_with(const Transfer& transfer, ErrorCode code,
                                   std::initializer_list<std::string_view> words) {
  try {
    transfer.wait(kPatience);
    return testing::AssertionFailure() << transfer.request_id() << " is done";
  } catch (const TimeoutError& error) {
    return testing::AssertionFailure() << error.what();
  } catch (const TransferError& error) {
    const std::string_view message = error.what();
    bool right =
        error.code() == code &&
        transfer.state() == (code == ErrorCode::kCancelled ? State::kCancelled : State::kFailed);
    for (const std::string_view word : words) right &= message.find(word) != std::string_view::npos;
    return testing::AssertionResult(right) << to_string(error.code()) << ": " << message;
  }
}

testing::AssertionResult refuses(const std::function<void()>& call, std::string_view words) {
  try {
    call();
    return testing::AssertionFailure() << "nothing was thrown";
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    return testing::AssertionResult(message.find(words) != std::string_view::npos) << message;
  }
}

testing::AssertionResult is_right_and_free(const TestPool& pool) {
  const std::string difference = pool.first_difference();
  if (!difference.empty()) return testing::AssertionFailure() << difference;
  return testing::AssertionResult(pool.claimed_slots() == 0)
         << pool.claimed_slots() << " slots are claimed";
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

Pair::Pair(const PairSetup& setup)
    : source(setup.model, {}, setup.source, 1),
      target(setup.model, {}, setup.target, 2),
      sender(engine::Access::node(core::Role::kSender, source.caches(), setup.sending,
                                  setup.sender_tap)),
      receiver(engine::Access::node(core::Role::kReceiver, target.caches(), setup.receiving,
                                    setup.receiver_tap)) {}

Pair::~Pair() {
  receiver.close();
  sender.close();
  EXPECT_TRUE(is_right_and_free(source));
  EXPECT_TRUE(is_right_and_free(target));
}

Placed Pair::place(const std::string& id, int tokens) {
  Placed request{id, source.allocate(tokens), target.allocate(tokens)};
  source.fill(id, request.from);
  return request;
}

void Pair::release(const Placed& request) {
  source.release(request.from);
  target.release(request.to);
}

Outgoing Pair::send(const Placed& request, Seconds timeout) {
  return sender.send(request.id, views_of(request.from), {.timeout = timeout});
}

Incoming Pair::receive(const Placed& request, Seconds timeout) {
  return receiver.receive(request.id, views_of(request.to), {.timeout = timeout});
}

Report Pair::move(const std::string& id, int tokens) {
  const Placed request = place(id, tokens);
  const Outgoing outgoing = send(request);
  const Incoming incoming = receive(request);
  EXPECT_TRUE(is_done(incoming));
  EXPECT_TRUE(is_done(outgoing));
  target.expect(id, request.to);
  EXPECT_EQ(target.first_difference(request.to), "");
  release(request);
  return incoming.report();
}

}  // namespace kvferry::test
