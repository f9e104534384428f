#include "engine/valve.h"

#include <deque>
#include <set>
#include <thread>
#include <utility>

namespace kvferry::test {

using transport::Activity;

class Valve::Channel final : public transport::Channel {
 public:
  using Open = std::function<std::unique_ptr<transport::Channel>(transport::Outbox&)>;

  Channel(Valve& valve, transport::Outbox& outbox, const Open& open)
      : valve_(valve), outbox_(outbox), real_(open(inbox_)) {}

  void on_signal(std::string_view bytes) override { real_->on_signal(bytes); }
  std::shared_ptr<const transport::MappedPools> pools() const override { return real_->pools(); }
  void carry(const transport::Chunk& chunk) override { real_->carry(chunk); }
  void withdraw(core::ChunkId id) override {
    withdrawn_.insert(id);
    real_->withdraw(id);
  }
  void consumed(core::ChunkId id) override { real_->consumed(id); }
  bool closed() const override {
    return real_->closed() && inbox_.carried.empty() && held_.empty();
  }

  void close() override {
    closing_ = true;
    real_->close();
  }

  Activity poll() override {
    const Activity activity = real_->poll();
    transport::Outbox news = std::exchange(inbox_, {});
    for (std::string& signal : news.signals) {
      if (valve_.rewrite_) valve_.rewrite_(signal);
      outbox_.signals.push_back(std::move(signal));
    }
    if (news.paths) outbox_.paths = news.paths;
    if (news.fault) outbox_.fault = news.fault;
    if (!closing_ && valve_.breaks_.exchange(false)) outbox_.fault = "the valve has broken it";
    for (core::Carried& carried : news.carried) {
      const bool greeting = core::number(carried.id) > INT64_MAX;
      if (carried.whole && !greeting) {
        held_.push_back(std::move(carried));
        ++valve_.held_;
      } else {
        outbox_.carried.push_back(std::move(carried));
      }
    }
    // An end waits for the answer to these, which a real channel gives at once.
    std::erase_if(held_, [&](const core::Carried& carried) {
      if (!carried.in_pages || !withdrawn_.contains(carried.id)) return false;
      outbox_.carried.push_back(carried);
      --valve_.held_;
      return true;
    });
    while (!held_.empty() && (closing_ || valve_.passed_ + 1 < valve_.hold_from_)) pass_first();
    return held_.empty() ? activity : std::max(activity, Activity::kWaiting);
  }

 private:
  void pass_first() {
    const int number = ++valve_.passed_;
    while ((valve_.frozen_ = number >= valve_.freeze_at_)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (valve_.meddle_) valve_.meddle_(number, held_.front());
    outbox_.carried.push_back(std::move(held_.front()));
    held_.pop_front();
    --valve_.held_;
  }

  Valve& valve_;
  transport::Outbox& outbox_;
  transport::Outbox inbox_;
  std::unique_ptr<transport::Channel> real_;
  std::deque<core::Carried> held_;
  std::set<core::ChunkId> withdrawn_;
  bool closing_ = false;
};

class Valve::Transport final : public transport::Transport {
 public:
  Transport(Valve& valve, std::unique_ptr<transport::Transport> real)
      : valve_(valve), real_(std::move(real)) {}

  std::unique_ptr<transport::Channel> open(const transport::ChannelSetup& setup,
                                           transport::Outbox& outbox) override {
    return std::make_unique<Channel>(
        valve_, outbox, [&](transport::Outbox& inbox) { return real_->open(setup, inbox); });
  }

 private:
  Valve& valve_;
  std::unique_ptr<transport::Transport> real_;
};

transport::Tap Valve::tap() {
  return [this](transport::Transports& transports) {
    for (auto& [name, real] : transports.usable) {
      real = std::make_unique<Transport>(*this, std::move(real));
    }
  };
}

}  // namespace kvferry::test
