// The copies and the data path of a simulated rank. Every read and write takes effect at its very
// end, as late as it can.

#include <fmt/core.h>

#include "sim/process.h"
#include "sim/world.h"

namespace kvferry::sim {

Duration Process::work_time() {
  return up_to(random_, random_.percent(scenario_.weather.slow) ? kSlowWork : kStep);
}

// ---- Copies ----

void Process::perform(core::action::Copy& copy) {
  int64_t bytes = 0;
  for (const core::Piece& piece : copy.pieces)
    bytes += core::staged_bytes(piece, copy.tokens.count());
  KVFERRY_INSIST(bytes <= node_->hello().chunk_bytes[copy.staging.lane],
                 "{} overfilled a staging slot", name);
  network_.after(work_time(), this, [this, bytes, copy = std::move(copy)] {
    move_cells(copy);
    core::Copied copied{bytes};
    if (random_.percent(scenario_.weather.failed_copy))
      copied.failure = {ErrorCode::kTransport, "a copy failed"};
    node().on_copied(copy.key, copied);
    act();
  });
}

void Process::move_cells(const core::action::Copy& copy) {
  const bool gathering = station_.role() == Role::kSender;
  for (const int32_t slot : copy.slots) {
    KVFERRY_INSIST(pages_.owned_by(slot, copy.claim), "{} {} a page after its release", name,
                   gathering ? "read" : "wrote");
  }
  KVFERRY_INSIST(gathering || transfer(copy.claim).writable,
                 "{} wrote a page ahead of its caller's stream", name);

  Pages* const theirs =
      copy.staging.lane == core::Lane::kDirect ? &mapped_.at(copy.key.peer)->pages_ : nullptr;
  std::vector<Stamp>& staging = staged(copy.staging);
  if (gathering) staging.clear();
  size_t position = 0;
  for (const core::Piece& piece : copy.pieces) {
    for (size_t row = 0; row < copy.slots.size(); ++row) {
      for (int head = piece.heads.begin; head < piece.heads.end; ++head, ++position) {
        Stamp& cell = pages_.at(copy.slots[row], piece.layer, piece.part, head);
        if (gathering) {
          staging.push_back(cell);
          continue;
        }
        KVFERRY_INSIST(cell == kBlank, "{} wrote a head twice", name);
        if (theirs != nullptr) {
          cell = theirs->at(copy.peer_slots.at(row), piece.layer, piece.part, head);
        } else {
          cell = position < staging.size() ? staging[position] : kForeign;
        }
      }
    }
  }
}

// ---- The data path ----

void Process::perform(const core::action::Carry& carry) {
  const uint64_t serial = ++carries_begun_;
  const auto [entry, fresh] = carries_.try_emplace(carry.key, Carrying{serial, carry.staging});
  KVFERRY_INSIST(fresh, "{} carried one chunk twice at once", name);
  if (!links_.contains(carry.key.peer)) return doom(carry.key, entry->second);
  if (station_.role() == Role::kReceiver) return world_.haunt(index_);
  if (random_.percent(scenario_.weather.stuck)) return;

  const Parcel parcel{this, carry.key.peer, carry.key.chunk, serial, carry.staging};
  Process& other = *mapped_.at(carry.key.peer);
  if (random_.percent(scenario_.weather.stray)) {
    world_.stray(other, [parcel](Process& there) { there.on_parcel(parcel); });
  } else {
    network_.across(up_to(random_, kStep), *this, other,
                    [&other, parcel] { other.on_parcel(parcel); });
  }
  if (random_.percent(scenario_.weather.given_up)) doom(carry.key, entry->second);
}

void Process::on_parcel(const Parcel& parcel) {
  const core::ChunkKey key{parcel.sender->id(), parcel.chunk};
  const auto entry = carries_.find(key);
  if (parcel.receiver != id() || entry == carries_.end() || entry->second.begun ||
      entry->second.doomed) {
    return acknowledge(parcel);
  }
  entry->second.begun = true;
  if (random_.percent(scenario_.weather.stuck)) return;
  network_.across(work_time(), *parcel.sender, *this,
                  [this, parcel, key, serial = entry->second.serial] {
                    const auto reading = carries_.find(key);
                    if (reading == carries_.end() || reading->second.serial != serial) return;
                    staged(reading->second.staging) = parcel.sender->staged(parcel.staging);
                    acknowledge(parcel);
                    answer(key, serial, true);
                  });
}

void Process::acknowledge(const Parcel& parcel) {
  network_.across(up_to(random_, kStep), *this, *parcel.sender, [parcel] {
    parcel.sender->answer({parcel.receiver, parcel.chunk}, parcel.serial, true);
  });
}

void Process::answer(core::ChunkKey key, uint64_t serial, bool whole) {
  const auto entry = carries_.find(key);
  if (entry == carries_.end() || entry->second.serial != serial) return;
  // From here on the slot is free, as far as a peer that still reads it can tell.
  if (station_.role() == Role::kSender) staged(entry->second.staging).clear();
  carries_.erase(entry);
  node().on_carried(key, whole);
  act();
}

void Process::doom(core::ChunkKey key, Carrying& carrying) {
  if (std::exchange(carrying.doomed, true)) return;
  network_.after(up_to(random_, kStep), this,
                 [this, key, serial = carrying.serial] { answer(key, serial, false); });
}

void Process::perform(const core::action::Withdraw& withdraw) {
  const auto entry = carries_.find(withdraw.key);
  if (entry != carries_.end() && !entry->second.begun) doom(withdraw.key, entry->second);
}

}  // namespace kvferry::sim
