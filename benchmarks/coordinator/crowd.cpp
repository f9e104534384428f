#include "crowd.h"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "support/shards.h"

namespace kvferry::bench {
namespace {

constexpr core::Duration kLease = std::chrono::seconds(5);
constexpr core::Duration kTimeout = std::chrono::seconds(30);

core::Time now() { return core::Time::clock::now(); }

}  // namespace

Crowd::Crowd(const std::string& coordinator, const std::string& token, int nodes) {
  const net::Address address = net::Address::parse(coordinator, "coordinator");
  const net::Key key = net::find_key(token, true);
  const test::Model model = test::Model::gqa(32, 8, 256);
  for (int index = 0; index < nodes; ++index) {
    const core::Role role = index % 2 == 0 ? core::Role::kSender : core::Role::kReceiver;
    Node& node = nodes_.emplace_back();
    node.hello = {.node = core::NodeId{random_.next()},
                  .shard = test::shard_of(model, {}, role, fmt::format("node-{}", index)),
                  .lease = kLease,
                  .address = fmt::format("node-{}.invalid:7000", index),
                  .transports = {"mapped", "ucx"}};
    node.hello.chunk_bytes[core::Staging::kHost] = 2 << 20;
    node.link.emplace(net::Link::dial(
        loop_, address, key,
        {[this, &node](const core::Message& message) { on_message(node, message); },
         [](const core::Failure& failure) {
           throw std::runtime_error("a node lost the coordinator: " + failure.message);
         }}));
    send(node, node.hello);
    beat();
    loop_.poll();
  }
  while (std::ranges::any_of(nodes_, [](const Node& node) { return !node.welcomed; })) turn();
}

std::vector<Seconds> Crowd::run(Seconds duration, size_t in_flight) {
  const core::Time end = now() + std::chrono::duration_cast<core::Duration>(duration);
  while (now() < end) {
    while (pending_.size() < in_flight) start();
    turn();
  }
  while (!pending_.empty()) turn();
  loop_.flush();
  return std::exchange(delays_, {});
}

void Crowd::start() {
  const int last_pair = static_cast<int>(nodes_.size()) / 2 - 1;
  const core::ClaimId claim{++started_};
  const HandOver hand_over{&nodes_[size_t{2} * random_.between(0, last_pair)],
                           &nodes_[size_t{2} * random_.between(0, last_pair) + 1], now()};
  pending_.emplace(claim, hand_over);

  const std::string request = fmt::format("cmpl-{:016x}{:016x}", random_.next(), started_);
  core::PageList pages{"kv", std::vector<int32_t>(kTokens / kPageSize)};
  for (int32_t& page : pages.pages) page = random_.between(0, 1 << 16);
  send(*hand_over.sender, core::Claim{claim, request, {}, kTimeout});
  send(*hand_over.sender, core::Hold{claim, pages});
  send(*hand_over.receiver,
       core::Claim{claim, request, {{"kv", kTokens, 0}}, kTimeout, core::Role::kReceiver});
  send(*hand_over.receiver, core::Hold{claim, std::move(pages)});
}

void Crowd::on_message(Node& node, const core::Message& message) {
  node.welcomed = true;
  if (std::holds_alternative<core::Heartbeat>(message)) return;
  const auto* const pair = std::get_if<core::Pair>(&message);
  const auto found = pair != nullptr ? pending_.find(pair->claim) : pending_.end();
  if (found == pending_.end() || found->second.receiver != &node ||
      found->second.sender->hello.node != pair->sender.node || pair->sender.claim != pair->claim ||
      found->second.sender->hello.address != pair->address) {
    throw std::runtime_error("the coordinator sent something other than the right pairing");
  }
  delays_.emplace_back(now() - found->second.offered);
  send(*found->second.sender, core::Outcome{pair->claim, {}});
  send(node, core::Outcome{pair->claim, {}});
  pending_.erase(found);
}

void Crowd::send(Node& node, const core::Message& message) {
  node.link->send(message);
  node.spoke = true;
}

void Crowd::beat() {
  if (now() < next_heartbeats_) return;
  for (Node& node : nodes_) {
    if (!std::exchange(node.spoke, false)) node.link->send(core::Heartbeat{});
  }
  loop_.flush();
  next_heartbeats_ = now() + kLease / 4;
}

void Crowd::turn() {
  beat();
  loop_.wait_until(next_heartbeats_);
  loop_.poll();
}

}  // namespace kvferry::bench
