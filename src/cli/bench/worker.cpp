// The process that plays one rank for `kvferry demo` and `kvferry bench`.

#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>
#include <optional>
#include <system_error>
#include <thread>

#include "cli/bench/channel.h"
#include "cli/bench/orders.h"
#include "cli/bench/pool.h"
#include "cli/commands.h"
#include "cli/json.h"
#include "kvferry/kvferry.h"

namespace kvferry::bench {
namespace {

void sleep_until_s(double time_s) { std::this_thread::sleep_for(Seconds(time_s - now_s())); }

class Rank {
 public:
  explicit Rank(const Assignment& assignment)
      : scenario_(assignment.scenario),
        device_scope_(scenario_.device),
        pool_(scenario_.shape, assignment.sends ? scenario_.prefill : scenario_.decode,
              assignment.rank, scenario_.pool_slots, scenario_.device) {
    const Options options{.coordinator = assignment.coordinator,
                          .model = std::string(scenario_.shape.name),
                          .instance = assignment.sends ? "prefill" : "decode",
                          .transport = scenario_.tuning.transport,
                          .staging_bytes = scenario_.tuning.staging_bytes,
                          .max_sms = scenario_.tuning.max_sms};
    const KvCache cache(pool_.layout());
    for (const auto& [layer, plane] : cache.layout().parts.front().planes) layers_.push_back(layer);
    if (assignment.sends) {
      sender_.emplace(cache, options);
    } else {
      receiver_.emplace(cache, options);
    }
  }

  void load(const Batch& batch) {
    first_request_ += slots_.size();
    batch_ = batch;
    slots_ = pool_.place(batch.tokens, 2 * first_request_ + (sender_ ? 1 : 0));
    if (!sender_) return;
    for (size_t i = 0; i < slots_.size(); ++i) pool_.fill(first_request_ + i, slots_[i]);
  }

  /// Each request in flight has a thread that waits for it, so one that ends early is seen at once.
  Reply run(double start_s) {
    Reply reply{.timings = std::vector<Timing>(slots_.size())};
    std::atomic<size_t> next = 0;
    const auto take_turns = [&] {
      const kernels::DeviceScope scope(scenario_.device);
      if (sender_) sleep_until_s(start_s);
      for (size_t index = next++; index < slots_.size(); index = next++) {
        Timing& timing = reply.timings[index];
        timing.called_s = now_s();
        const Transfer transfer = start(index);
        timing.returned_s = now_s();
        transfer.wait();
        timing.done_s = now_s();
        if (index == 0) reply.path = transfer.report().path;
      }
    };
    std::vector<std::future<void>> threads(batch_.in_flight);
    for (auto& thread : threads) thread = std::async(std::launch::async, take_turns);
    for (auto& thread : threads) thread.get();
    return reply;
  }

  void verify() {
    if (!receiver_) return;
    for (size_t i = 0; i < slots_.size(); ++i) pool_.verify(first_request_ + i, slots_[i]);
  }

 private:
  Transfer start(size_t index) {
    const std::string id = std::to_string(first_request_ + index);
    const Seconds timeout(scenario_.tuning.timeout_s);
    const SlotList& slots = slots_[index];
    if (receiver_) return receiver_->receive(id, slots, {.timeout = timeout});
    if (batch_.prefill_s == 0) return sender_.value().send(id, slots, {.timeout = timeout});

    const double start_s = now_s();
    Outgoing outgoing =
        sender_.value().open(id, {.num_tokens = batch_.tokens[index], .timeout = timeout});
    for (const int layer : layers_) {
      sleep_until_s(start_s + batch_.prefill_s * (layer + 1) / scenario_.shape.layers);
      outgoing.push(slots, {.layers = std::vector{layer}});
    }
    return outgoing;
  }

  Scenario scenario_;
  kernels::DeviceScope device_scope_;
  Pool pool_;
  std::vector<int> layers_;
  std::optional<Sender> sender_;
  std::optional<Receiver> receiver_;
  Batch batch_;
  std::vector<SlotList> slots_;
  /// Every rank counts the same batches, so a number names a request and seeds its pattern.
  uint64_t first_request_ = 0;
};

Reply obey(const Order& order, std::optional<Rank>& rank) {
  switch (order.verb) {
    case Order::Verb::kJoin: rank.emplace(order.assignment); break;
    case Order::Verb::kLoad: rank.value().load(order.batch); break;
    case Order::Verb::kRun: return rank.value().run(order.start_s);
    case Order::Verb::kVerify: rank.value().verify(); break;
    case Order::Verb::kLeave: rank.reset(); break;
  }
  return {};
}

}  // namespace
}  // namespace kvferry::bench

namespace kvferry::cli {

void run_worker() {
  // A parent that died before this call has closed the socket, which ends the loop below.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || prctl(PR_SET_NAME, "kvferry worker") != 0) {
    throw std::system_error(errno, std::generic_category(), "prctl");
  }
  bench::Channel parent(STDIN_FILENO);
  std::optional<bench::Rank> rank;
  while (const auto line = parent.read_line()) {
    bench::Reply reply;
    try {
      reply = bench::obey(parse_order(*line), rank);
    } catch (const std::exception& error) {
      reply.error = error.what();
    }
    parent.write_line(to_json(reply));
  }
}

}  // namespace kvferry::cli
