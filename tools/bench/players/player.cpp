#include "bench/players/player.h"

#include <thread>

namespace kvferry::bench {

Player::Player(const Assignment& assignment)
    : scenario_(assignment.scenario),
      sends_(assignment.sends),
      device_scope_(device()),
      pool_(scenario_.shape, side(), assignment.rank, scenario_.pool_slots, device()) {
  if (!scenario_.data.empty()) pool_.use_sample(read_sample(scenario_.data));
  allocated_s_ = now_s();
}

void Player::load(const Batch& batch, uint64_t first_request) {
  batch_ = batch;
  first_request_ = first_request;
  slots_ = slots_of(sends_);
  if (!sends_) return;
  for (size_t i = 0; i < slots_.size(); ++i) pool_.fill(first_request_ + i, slots_[i]);
}

void Player::verify() {
  if (sends_) return;
  for (size_t i = 0; i < slots_.size(); ++i) pool_.verify(first_request_ + i, slots_[i]);
}

std::vector<SlotList> Player::slots_of(bool sender) const {
  return pool_.place(batch_.tokens, 2 * first_request_ + (sender ? 1 : 0));
}

void Player::sleep_until_s(double time_s) {
  std::this_thread::sleep_for(std::chrono::duration<double>(time_s - now_s()));
}

}  // namespace kvferry::bench
