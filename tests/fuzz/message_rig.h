#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "core/protocol/coordinator_machine.h"
#include "core/protocol/node_machine.h"

namespace kvferry::fuzz {

/// An input is a run of these. Each is one byte, whose lowest bit chooses the sender (0) or the
/// receiver (1). The first three are followed by a frame.
enum class Op : uint8_t {
  kFromPeer,  ///< On the latest link. A Hello to the sender makes a new one.
  kFromCoordinator,
  kToCoordinator,
  kStart,
  kPush,
  kCancel,
  kAnswer,  ///< The oldest Copy or Carry.
  kAnswerBadly,
  kDeliver,  ///< The oldest message that a machine has sent.
  kWait,
  kLosePeer,
  kLoseCoordinator,
  kClose,
  kCount,
};

constexpr uint8_t byte_of(Op op, core::Role role) {
  return core::number(op) << 1 | core::number(role);
}

/// Each side starts these in turn.
enum class Kind : uint8_t { kPlain, kEndingEarly, kNamed, kStanding, kCount };

/// Of a side's transfer, counting from 1.
constexpr Kind kind_of(uint64_t number) {
  return static_cast<Kind>((number - 1) % core::number(Kind::kCount));
}

/// The three machines, joined by an input. It aborts if one of them asks for something unsafe,
/// sends something that cannot be read, or is left holding anything.
class MessageRig {
 public:
  MessageRig();

  void run(std::span<const uint8_t> input);
  /// Fails what is pending, answers what is outstanding, and checks that nothing is left.
  void wind_up();

  const core::Hello& hello(core::Role role) const {
    return sides_[core::number(role)].node->hello();
  }
  /// The oldest message that a machine has sent, as the input that would deliver it; or nothing.
  std::vector<uint8_t> take_letter();
  int done_count() const { return done_count_; }

 private:
  struct Side {
    std::unique_ptr<core::NodeMachine> node;
    core::LinkId link{};
    uint64_t started = 0;
    bool closing = false;
    /// Of the latest transfer.
    int32_t pushed_layers = 0;
    std::set<core::ClaimId> pending;
    /// With the claim of a Copy; a Carry has none.
    std::deque<std::pair<core::ChunkKey, std::optional<core::ClaimId>>> outstanding;
  };

  void receive(Op op, Side& side, const core::Message& message);
  void act(Op op, Side& side);
  void start(Side& side);
  static void push(Side& side);
  static void answer(Side& side, bool well);
  void collect();
  bool perform(Side& side);
  static void check(const Side& side, const core::action::Copy& copy);
  void post(Op op, core::Role role, const core::Message& message);

  core::Time now_;
  std::array<Side, 2> sides_;
  core::CoordinatorMachine coordinator_;
  std::deque<std::vector<uint8_t>> letters_;
  int done_count_ = 0;
};

}  // namespace kvferry::fuzz
