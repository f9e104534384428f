#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "core/protocol/receive_pipeline.h"
#include "core/protocol/send_pipeline.h"
#include "engine/fence.h"
#include "engine/transfer_state.h"
#include "net/event_loop.h"

namespace kvferry::engine {

/// What callers ask of a node's thread. All of it has been checked.
namespace command {

struct Open {
  std::shared_ptr<TransferState> transfer;
  core::Opening opening;
};

struct Push {
  core::ClaimId claim{};
  core::Push push;
  Fence fence;
};

struct Finish {
  core::ClaimId claim{};
  core::Payload payload;
  std::vector<std::optional<int32_t>> num_tokens = {};
};

struct Reserve {
  std::shared_ptr<TransferState> transfer;
  core::Reservation reservation;
  Fence fence;
};

struct CancelClaim {
  core::ClaimId claim{};
};

struct CancelRequest {
  std::string request;
};

struct Extend {
  std::string request;
  core::Duration duration{};
};

struct Drain {};

struct Close {
  core::Duration drain{};
};

}  // namespace command

using Command = std::variant<command::Open, command::Push, command::Finish, command::Reserve,
                             command::CancelClaim, command::CancelRequest, command::Extend,
                             command::Drain, command::Close>;

/// Takes commands from any thread to the node's, in order.
class Mailbox {
 public:
  /// Commands that come while there is no loop are dropped.
  void attach(net::EventLoop* loop) {
    const std::lock_guard lock(mutex_);
    loop_ = loop;
    commands_.clear();
  }

  void post(std::vector<Command> commands) {
    const std::lock_guard lock(mutex_);
    if (loop_ == nullptr) return;
    for (Command& command : commands) commands_.push_back(std::move(command));
    loop_->wake();
  }

  void post(Command command) {
    std::vector<Command> one;
    one.push_back(std::move(command));
    post(std::move(one));
  }

  std::vector<Command> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(commands_, {});
  }

 private:
  std::mutex mutex_;
  net::EventLoop* loop_ = nullptr;
  std::vector<Command> commands_;
};

}  // namespace kvferry::engine
