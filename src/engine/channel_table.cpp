#include "engine/channel_table.h"

#include <algorithm>
#include <utility>

#include "core/cache/pool.h"
#include "engine/copy_job.h"
#include "engine/resources.h"

namespace kvferry::engine {

using transport::Activity;
using transport::Channel;

ChannelTable::Entry& ChannelTable::schedule(core::ChannelKey key) {
  Entry& entry = entries_.at(key);
  if (!std::exchange(entry.due, true)) due_.push_back(key);
  return entry;
}

template <typename Call>
void ChannelTable::call(core::ChannelKey key, Call method) {
  Entry& entry = schedule(key);
  try {
    if (entry.channel) method(*entry.channel);
  } catch (const std::runtime_error& error) {
    entry.outbox.fault = error.what();
  }
}

void ChannelTable::open(const core::action::OpenChannel& request, const net::Way& way) {
  entries_.emplace(request.key, Entry{request, way});
  unopened_.push_back(request.key);
}

void ChannelTable::accept(net::Socket& socket) {
  for (const auto& [name, transport] : transports_.usable) transport->accept(socket);
}

/// Opening can take tens of milliseconds, in which the node sends no heartbeat. So one opens a
/// turn.
void ChannelTable::open_next() {
  const core::ChannelKey key = unopened_.front();
  unopened_.pop_front();
  Entry& entry = schedule(key);
  const std::string& name = entry.request.transport;
  try {
    if (!transports_.usable.contains(name)) throw std::runtime_error(transports_.reasons.at(name));
    const net::Interface interface =
        node_.interface ? *node_.interface : entry.way.local.interface().value();
    entry.channel = transports_.usable.at(name)->open(
        {loop_, entry.request.peer, interface, entry.way, [this, key] { schedule(key); }},
        entry.outbox);
    for (const std::string& signal : std::exchange(entry.early_signals, {}))
      entry.channel->on_signal(signal);
  } catch (const std::exception& error) {
    entry.outbox.fault = error.what();
  }
}

void ChannelTable::perform(core::action::ToChannel& signal) {
  Entry& entry = entries_.at(signal.key);
  if (!entry.channel) return entry.early_signals.push_back(std::move(signal.signal));
  call(signal.key, [&](Channel& channel) { channel.on_signal(signal.signal); });
}

void ChannelTable::perform(const core::action::Carry& carry) {
  transport::Chunk chunk{carry.key.id, carry.buffer.staging, memory_of(node_, carry.buffer),
                         carry.packed};
  if (carry.key.channel.role == core::Role::kSender) chunk.bytes = chunk.bytes.first(carry.bytes);
  if (carry.pages) {
    const core::GroupShape& shape = node_.hello.shard.groups[carry.pages->pieces.front().group];
    const core::Pool& pool = core::Pool::of(node_.caches.at(shape.name));
    chunk.pages = runs_of(*carry.pages, shape, pool.layout(), chunk.bytes);
    chunk.check_pages = [&pool] { pool.check_unmoved(); };
    metrics_.chunks += 1;
  }
  if (carry.buffer.index != core::action::kGreetingBuffer) {
    entries_.at(carry.key.channel).wire_timers.try_emplace(chunk.id, metrics_, Stage::kWire);
  }
  call(carry.key.channel, [&](Channel& channel) { channel.carry(chunk); });
}

void ChannelTable::perform(const core::action::Withdraw& withdraw) {
  call(withdraw.key.channel, [&](Channel& channel) { channel.withdraw(withdraw.key.id); });
}

void ChannelTable::perform(const core::action::Consumed& consumed) {
  call(consumed.key.channel, [&](Channel& channel) { channel.consumed(consumed.key.id); });
}

void ChannelTable::perform(const core::action::CloseChannel& close) {
  entries_.at(close.key).closing = true;
  std::erase(unopened_, close.key);
  call(close.key, [](Channel& channel) { channel.close(); });
}

Activity ChannelTable::poll() {
  Activity most = unopened_.empty() ? Activity::kIdle : Activity::kBusy;
  if (!unopened_.empty()) open_next();
  polling_.clear();
  polling_.swap(due_);
  for (const core::ChannelKey key : polling_) {
    Entry& entry = entries_.at(key);
    Activity activity = Activity::kWaiting;
    call(key, [&](Channel& channel) { activity = channel.poll(); });
    entry.due = false;
    if (!entry.channel) activity = Activity::kIdle;
    const bool reported = report(key, entry);
    most = std::max(most, reported ? Activity::kBusy : activity);
    if (entry.closing && !entry.outbox.fault && (!entry.channel || entry.channel->closed())) {
      entries_.erase(key);
      machine_.on_closed(key);
      most = Activity::kBusy;
    } else if (activity != Activity::kIdle || entry.outbox.fault) {
      schedule(key);
    }
  }
  return most;
}

bool ChannelTable::report(core::ChannelKey key, Entry& entry) {
  const transport::Outbox& waiting = entry.outbox;
  if (!waiting.paths && waiting.signals.empty() && waiting.carried.empty() && !waiting.fault)
    return false;
  // A peer that closes in good order has sent its last messages first: give the link a turn.
  if (waiting.fault && !std::exchange(entry.fault_deferred, true)) return true;
  transport::Outbox outbox = std::exchange(entry.outbox, {});
  for (std::string& signal : outbox.signals) machine_.on_signal(key, std::move(signal));
  // The cause goes before the chunks that it has cost.
  if (outbox.fault) machine_.on_fault(key, *outbox.fault);
  if (outbox.paths) machine_.on_opened(key, *std::move(outbox.paths), outbox.shortfall);
  for (const core::Carried& carried : outbox.carried) {
    entry.wire_timers.erase(carried.id);
    machine_.on_carried(key, carried);
  }
  return true;
}

}  // namespace kvferry::engine
