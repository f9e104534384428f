// A rank that uses kvferry, through its public API alone.

#include <atomic>
#include <future>

#include "bench/decode_step.h"
#include "bench/players/player.h"
#include "kvferry/kvferry.h"

namespace kvferry::bench {
namespace {

constexpr const char* kPrefillInstance = "prefill";

class EnginePlayer final : public Player {
 public:
  explicit EnginePlayer(const Assignment& assignment) : Player(assignment) {
    const Tuning& tuning = scenario().tuning;
    const Options options{.coordinator = assignment.coordinator,
                          .model = "benchmark",
                          .instance = sends() ? kPrefillInstance : "decode",
                          .transport = tuning.transport,
                          .staging_bytes = tuning.staging_bytes,
                          .max_sms = tuning.max_sms,
                          .checksum = tuning.checksum,
                          .compression = tuning.compression,
                          .token = assignment.token,
                          .encrypt = tuning.tls,
                          .convert = side().values == Values::kFp8};
    const KvCache cache(pool().layout());
    for (const auto& [layer, plane] : cache.layout().parts.front().planes) layers_.push_back(layer);
    if (sends()) {
      sender_.emplace(cache, options);
    } else {
      receiver_.emplace(cache, options);
    }
  }

  void load(const Batch& next, uint64_t first) override {
    Player::load(next, first);
    tables_.clear();
    // A rank that holds only some tokens of each page has no block table to give.
    if (side().page_size > 1 && side().cp == 1) {
      for (const SlotList& list : slots()) tables_.push_back(block_table(list, side().page_size));
    }
    if (sends() || next.decode_s == 0) return;
    if (!decode_step_ || decode_step_->kind() != next.step)
      decode_step_.emplace(device(), next.step);
    decode_step_->run();
  }

  /// Each request in flight has a thread that waits for it, so one that ends early is seen at once.
  Reply run(double start_s) override {
    Reply reply{.timings = std::vector<Timing>(slots().size())};
    std::atomic<size_t> next = 0;
    std::atomic<int64_t> wire_bytes = 0;
    const auto take_turns = [&] {
      const gpu::DeviceScope scope(device());
      for (size_t index = next++; index < slots().size(); index = next++) {
        double due_s = batch().late_s + static_cast<double>(index) * batch().interval_s;
        if (index + 1 == slots().size()) due_s += batch().last_late_s;
        if (sends()) sleep_until_s(start_s + due_s);
        Timing& timing = reply.timings[index];
        timing.called_s = now_s();
        const Transfer transfer = start(index);
        timing.returned_s = now_s();
        transfer.wait();
        timing.done_s = now_s();
        const Report report = transfer.report();
        wire_bytes += report.wire_bytes;
        if (index == 0) reply.path = report.path;
      }
    };
    std::vector<std::future<void>> threads(batch().in_flight);
    for (auto& thread : threads) thread = std::async(std::launch::async, take_turns);
    if (decode_step_ && batch().decode_s > 0) {
      sleep_until_s(start_s);
      const double end_s = now_s() + batch().decode_s;
      do {
        reply.decode_step_s.push_back(decode_step_->run());
      } while (now_s() < end_s);
    }
    for (auto& thread : threads) thread.get();
    reply.wire_bytes = wire_bytes;
    return reply;
  }

 private:
  Transfer start(size_t index) {
    const std::string id = std::to_string(first_request() + index);
    const Seconds timeout(scenario().tuning.timeout_s);
    const Slots list = tables_.empty() ? Slots(slots()[index])
                                       : Slots(Pages(tables_[index], batch().tokens[index]));
    if (receiver_) {
      const char* const sender = batch().names_sender ? kPrefillInstance : "";
      return receiver_->receive(id, list, {.timeout = timeout, .sender = sender});
    }
    if (batch().prefill_s == 0) return sender_.value().send(id, list, {.timeout = timeout});

    const double start_s = now_s();
    Outgoing outgoing =
        sender_.value().open(id, {.num_tokens = batch().tokens[index], .timeout = timeout});
    for (const int layer : layers_) {
      sleep_until_s(start_s + batch().prefill_s * (layer + 1) / scenario().shape.layers);
      outgoing.push(list, {.layers = std::vector{layer}});
    }
    return outgoing;
  }

  std::vector<int> layers_;
  /// One for each request of the batch, or none.
  std::vector<std::vector<int32_t>> tables_;
  std::optional<Sender> sender_;
  std::optional<Receiver> receiver_;
  std::optional<DecodeStep> decode_step_;
};

}  // namespace

std::unique_ptr<Player> make_engine_player(const Assignment& assignment) {
  return std::make_unique<EnginePlayer>(assignment);
}

}  // namespace kvferry::bench
