// The copies and the channels of a simulated rank. Every read and write takes effect at its very
// end, as late as it can.

#include <fmt/core.h>

#include <algorithm>

#include "sim/process.h"
#include "sim/world.h"

namespace kvferry::sim {
namespace {

using core::Staging;

/// Only the length of what has arrived is ever looked at.
std::span<std::byte> any_bytes(int64_t count) {
  static std::array<std::byte, 1 << 16> bytes;
  return std::span(bytes).first(count);
}

}  // namespace

Duration Process::work_time() {
  return up_to(random_, random_.percent(scenario_.weather.slow) ? kSlowWork : kStep);
}

// ---- Copies ----

void Process::perform(core::action::Copy& copy) {
  int64_t bytes = 0;
  for (const core::Piece& piece : copy.pieces)
    bytes += core::staged_bytes(piece, copy.tokens.count());
  KVFERRY_INSIST(bytes <= node_->hello().chunk_bytes[copy.buffer.staging], "{} overfilled a buffer",
                 name);
  Process* lender = nullptr;
  if (copy.buffer.staging == Staging::kNone) {
    Channel& channel = channels_.at(copy.key.channel);
    ++channel.readers;
    lender = channel.peer;
  }
  KVFERRY_INSIST(
      !std::ranges::find(scenario_.transports, copy.path.name.substr(0, copy.path.name.find('/')),
                         &Transport::name)
           ->dead[copy.path.staging],
      "{} used a path that nothing crosses", name);
  network_.after(work_time(), this, [this, bytes, key = copy.key, lender] {
    if (!copies_.contains(key)) return;
    core::Copied copied{bytes};
    if (!move_cells(copies_.at(key), lender) && scenario_.checksum)
      copied.damage = "failed its checksum";
    if (random_.percent(scenario_.weather.failed_copy))
      copied.failure = {ErrorCode::kTransport, "a copy failed"};
    finish_copy(key, copied);
    act();
  });
  copies_.emplace(core::ChunkKey(copy.key), std::move(copy));
}

void Process::finish_copy(core::ChunkKey key, const core::Copied& copied) {
  const bool read_pool = copies_.extract(key).mapped().buffer.staging == Staging::kNone;
  node().on_copied(key, copied);
  if (!read_pool) return;
  --channels_.at(key.channel).readers;
  finish_closing(key.channel);
}

/// Some have begun, and some have not.
void Process::perform(const core::action::Recall& recall) {
  for (auto it = copies_.begin(); it != copies_.end();) {
    const auto& [key, copy] = *it++;
    if (copy.claim == recall.claim && random_.percent(50)) finish_copy(key, {});
  }
}

/// Returns whether a scatter has written what was meant.
bool Process::move_cells(const core::action::Copy& copy, Process* lender) {
  const bool gathering = copy.key.channel.role == Role::kSender;
  for (const int32_t slot : copy.slots.expanded()) {
    KVFERRY_INSIST(pages_.owned_by(slot, copy.claim), "{} {} a page after its release", name,
                   gathering ? "read" : "wrote");
  }
  const Transfer& owner = transfer(copy.claim);
  KVFERRY_INSIST(gathering || owner.writable, "{} wrote a page ahead of its caller's stream", name);
  KVFERRY_INSIST(lender == nullptr || !lender->pool_freed_, "{} read a pool that had been freed",
                 name);

  std::vector<Stamp>& staging = staged(copy.buffer);
  if (gathering) staging.clear();
  size_t position = 0;
  bool right = true;
  for (const core::Piece& piece : copy.pieces) {
    KVFERRY_INSIST(gathering || (owner.arrived_layers >> piece.layer & 1) == 0,
                   "{} wrote to a layer that had arrived", name);
    for (int32_t row = 0; row < copy.slots.size(); ++row) {
      const std::vector<int32_t>& slots = owner.slots[piece.group];
      const auto token =
          static_cast<int>(std::ranges::find(slots, copy.slots[row]) - slots.begin());
      for (int head = piece.heads.begin; head < piece.heads.end; ++head, ++position) {
        Stamp& cell = pages_.at(copy.slots[row], piece.layer, piece.part, head);
        if (gathering) {
          staging.push_back(cell);
        } else if (lender != nullptr) {
          cell = lender->pages_.at(copy.peer_slots[row], piece.layer, piece.part, head);
        } else {
          cell = position < staging.size() ? staging[position] : kForeign;
        }
        right &= cell == stamp_of(owner.request, station_.groups[piece.group], piece.layer,
                                  piece.part, head, token);
      }
    }
  }
  return right;
}

// ---- Channels ----

void Process::perform(const core::action::OpenChannel& open) {
  const Transport& transport =
      *std::ranges::find(scenario_.transports, open.transport, &Transport::name);
  channels_[open.key] = {&transport,
                         &static_cast<Process&>(links_.at(open.key.link)->other(*this))};
  world_.haunt(index_);
  network_.after(up_to(random_, kStep), this, [this, &transport, key = open.key] {
    std::vector<core::Path> paths;
    for (const Staging staging : core::kEveryStaging) {
      const char* const kind = std::array{"/host", "/gpu", "/pool"}[core::number(staging)];
      if (transport.offers[staging])
        paths.push_back(
            {.name = transport.name + kind,
             .staging = staging,
             .least_run_bytes = transport.takes_pages && staging == Staging::kHost ? 2048 : 0,
             .deep = transport.takes_pages});
    }
    if (!channels_.contains(key)) return;
    if (!breaks(key)) node().channels().on_opened(key, paths);
    act();
  });
}

bool Process::breaks(core::ChannelKey key) {
  const bool fails = channels_.at(key).transport != &scenario_.transports.back() &&
                     random_.percent(scenario_.weather.faulty);
  if (fails) node().channels().on_fault(key, "it broke");
  return fails;
}

void Process::perform(const core::action::CloseChannel& close) {
  channels_.at(close.key).closing = true;
  for (auto& [key, carrying] : carries_) {
    if (key.channel == close.key) doom(carrying);
  }
  finish_closing(close.key);
}

void Process::finish_closing(core::ChannelKey key) {
  const Channel& channel = channels_.at(key);
  if (!channel.closing || channel.readers > 0) return;
  if (std::ranges::any_of(carries_, [&](const auto& one) { return one.first.channel == key; }))
    return;
  channels_.erase(key);
  node().channels().on_closed(key);
}

void Process::perform(const core::action::Carry& carry) {
  const auto [entry, fresh] = carries_.try_emplace(carry.key, Carrying{++carries_begun_, carry});
  KVFERRY_INSIST(fresh, "{} carried one chunk twice at once", name);
  const Channel& channel = channels_.at(carry.key.channel);
  if (breaks(carry.key.channel) || channel.transport->dead[carry.buffer.staging]) return;
  if (carry.key.channel.role == Role::kReceiver) return world_.haunt(index_);
  if (random_.percent(scenario_.weather.stuck)) return;

  if (carry.pages) move_cells(*carry.pages, nullptr);
  Process& other = *channel.peer;
  const Parcel parcel{this, other.id(), entry->second};
  if (random_.percent(scenario_.weather.stray)) {
    world_.stray(other, [parcel](Process& there) { there.on_parcel(parcel); });
  } else {
    network_.across(up_to(random_, kStep), *this, other,
                    [&other, parcel] { other.on_parcel(parcel); });
  }
  if (random_.percent(scenario_.weather.given_up)) doom(entry->second);
}

void Process::on_parcel(const Parcel& parcel) {
  const core::ChunkKey sent = parcel.carrying.request.key;
  const auto entry = std::ranges::find_if(carries_, [&](const auto& one) {
    const core::ChunkKey key = one.first;
    return key.channel.role == Role::kReceiver && key.channel.id == sent.channel.id &&
           key.id == sent.id && channels_.at(key.channel).peer->id() == parcel.sender->id();
  });
  if (parcel.receiver != id() || entry == carries_.end() || entry->second.begun ||
      entry->second.doomed) {
    return acknowledge(parcel);
  }
  entry->second.begun = true;
  if (random_.percent(scenario_.weather.stuck)) return;
  network_.across(work_time(), *parcel.sender, *this,
                  [this, parcel, key = entry->first, serial = entry->second.serial] {
                    const auto reading = carries_.find(key);
                    if (reading == carries_.end() || reading->second.serial != serial) return;
                    staged(reading->second.request.buffer) =
                        parcel.sender->staged(parcel.carrying.request.buffer);
                    if (const auto& pages = reading->second.request.pages)
                      move_cells(*pages, nullptr);
                    acknowledge(parcel);
                    answer(key, serial, &parcel);
                  });
}

void Process::acknowledge(const Parcel& parcel) {
  network_.across(up_to(random_, kStep), *this, *parcel.sender, [parcel] {
    parcel.sender->answer(parcel.carrying.request.key, parcel.carrying.serial, &parcel);
  });
}

/// `arrived` is null unless the chunk is whole.
void Process::answer(core::ChunkKey key, uint64_t serial, const Parcel* arrived) {
  const auto entry = carries_.find(key);
  if (entry == carries_.end() || entry->second.serial != serial) return;
  // From here on the buffer is free, as far as a peer that still reads it can tell.
  if (key.channel.role == Role::kSender) staged(entry->second.request.buffer).clear();
  const bool in_pages = entry->second.request.pages != nullptr;
  world_.tally().carried_in_pages += in_pages ? 1 : 0;
  carries_.erase(entry);
  core::Carried carried{key.id};
  if (arrived != nullptr) {
    const core::action::Carry& sent = arrived->carrying.request;
    carried = {key.id, true, any_bytes(sent.bytes), sent.packed, nullptr, in_pages};
  }
  node().channels().on_carried(key.channel, carried);
  finish_closing(key.channel);
  act();
}

void Process::doom(Carrying& carrying) {
  if (std::exchange(carrying.doomed, true)) return;
  network_.after(up_to(random_, kStep), this,
                 [this, key = carrying.request.key, serial = carrying.serial] {
                   answer(key, serial, nullptr);
                 });
}

void Process::perform(const core::action::Withdraw& withdraw) {
  const auto entry = carries_.find(withdraw.key);
  if (entry != carries_.end() && (!entry->second.begun || entry->second.request.pages))
    doom(entry->second);
}

}  // namespace kvferry::sim
