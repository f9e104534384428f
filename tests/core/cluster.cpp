#include "core/cluster.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "kernels/copy/copy.h"
#include "support/frames.h"

namespace kvferry::test {
namespace {

/// The first head of a piece in a pool, and that pool's page size.
std::pair<Plane, int64_t> locate(const TestPool& pool, const std::string& group,
                                 const std::string& name, const core::Piece& piece) {
  const CacheLayout& layout = pool.caches().at(group).layout();
  const Part& part = *std::find_if(layout.parts.begin(), layout.parts.end(),
                                   [&](const Part& one) { return one.name == name; });
  const core::Range held = core::heads_of(layout.tp_rank, layout.tp_size, part.total_heads);
  Plane plane = part.planes.at(piece.layer);
  plane.base =
      static_cast<std::byte*>(plane.base) + (piece.heads.begin - held.begin) * plane.head_stride;
  return {plane, part.page_size};
}

}  // namespace

// ---- Member ----

Member::Member(Cluster& cluster, core::Role role, const Model& model, const Place& place,
               core::NodeId id)
    : pool(model, place.rank, place.memory, core::number(id)), cluster_(cluster), place_(place) {
  const bool sender = role == core::Role::kSender;
  if (place_.instance.empty()) place_.instance = sender ? "prefill" : "decode";
  core::NodeConfig config;
  config.hello.node = id;
  config.hello.shard = core::describe(pool.caches(), role, id, "model", place_.instance);
  config.hello.lease = kLease;
  config.hello.chunk_bytes.fill(place.chunk_bytes);
  config.staging_slots.fill(place.staging_slots);
  for (core::GroupShape& group : config.hello.shard.groups) {
    group.on_gpu = place.direct;
    config.page_sizes.push_back(place.memory.page_size);
  }
  staging_.resize(place.staging_slots * place.chunk_bytes);
  if (sender) {
    node_ = std::make_unique<core::SenderMachine>(std::move(config));
  } else {
    node_ = std::make_unique<core::ReceiverMachine>(std::move(config));
  }
}

core::Node& Member::node() {
  node_->set_time(cluster_.now_ + place_.clock_offset);
  return *node_;
}

core::ClaimId Member::begin(const std::string& request) {
  const core::ClaimId claim{transfers_.size() + 1};
  transfers_[claim].claim = latest_[request] = claim;
  return claim;
}

void Member::send(const std::string& request, int64_t tokens) {
  const SlotLists slots = pool.allocate(tokens);
  open({request, kTimeout, std::vector<std::optional<int32_t>>(slots.size(), tokens)});
  transfers_.at(latest_.at(request)).slots = slots;
  for (const auto& [group, list] : slots) push(request, slots, {group});
  finish(request);
}

void Member::receive(const std::string& request, int64_t tokens) {
  reserve(request, pool.allocate(tokens));
}

void Member::open(core::Opening opening) {
  const core::ClaimId claim = begin(opening.request);
  opening.num_tokens.resize(pool.caches().size());
  static_cast<core::SenderMachine&>(node()).open(claim, std::move(opening));
  cluster_.settle();
}

void Member::push(const std::string& request, const SlotLists& slots, const Portion& portion) {
  const core::Shard& shard = node_->hello().shard;
  const core::GroupShape* const group = shard.find(portion.group.value_or("kv"));
  if (group == nullptr) return;
  pool.fill(request, slots, portion);
  const std::vector<int32_t>& list = slots.at(group->name);
  core::Push push{static_cast<int32_t>(group - shard.groups.data()),
                  {},
                  portion.first_token,
                  {list.begin() + portion.first_token,
                   list.begin() + std::min<int64_t>(portion.end_token, std::ssize(list))}};
  for (const int layer :
       pool.held(group->name, portion.layers.value_or(numbers(0, group->total_layers)))) {
    push.layers.add({layer, layer + 1});
  }
  if (!push.layers.empty())
    static_cast<core::SenderMachine&>(node()).push(latest_.at(request), push);
  cluster_.settle();
}

void Member::finish(const std::string& request, const std::optional<std::string>& payload) {
  static_cast<core::SenderMachine&>(node()).finish(
      latest_.at(request), payload ? core::make_payload(*payload) : nullptr);
  cluster_.settle();
}

void Member::reserve(const std::string& request, const SlotLists& slots, core::Duration timeout) {
  const core::ClaimId claim = begin(request);
  transfers_.at(claim).slots = slots;
  std::vector<std::vector<int32_t>> lists;
  for (const auto& [group, list] : slots) lists.push_back(list);
  auto& receiver = static_cast<core::ReceiverMachine&>(node());
  receiver.reserve(claim, request, timeout, std::move(lists));
  receiver.on_writable(claim);
  cluster_.settle();
}

void Member::cancel(const std::string& request) {
  node().cancel(request);
  cluster_.settle();
}

void Member::extend(const std::string& request, core::Duration duration) {
  node().extend(request, duration);
  cluster_.settle();
}

std::string Member::state(const std::string& request) const {
  const auto& end = transfer(request).end;
  if (!end) return "pending";
  return std::string(end->failure ? to_string(end->failure->code) : "done");
}

std::string Member::error(const std::string& request) const {
  const auto& end = transfer(request).end;
  return end && end->failure ? end->failure->message : "";
}

std::byte* Member::staged(core::StagingSlot slot) {
  return &staging_.at(slot.index * place_.chunk_bytes);
}

void Member::copy(const core::action::Copy& copy) {
  const core::Shard& shard = node_->hello().shard;
  const bool gathering = shard.role == core::Role::kSender;
  const bool direct = copy.staging.lane == core::Lane::kDirect;
  std::vector<kernels::PlanePair> pairs;
  int64_t bytes = 0;
  for (const core::Piece& piece : copy.pieces) {
    const core::GroupShape& group = shard.groups.at(piece.group);
    const core::PartShape& part = group.parts.at(piece.part);
    auto to = locate(pool, group.name, part.name, piece);
    auto from =
        direct ? locate(cluster_.member(copy.key.peer).pool, group.name, part.name, piece)
               : std::pair(Plane{staged(copy.staging) + bytes, piece.row_bytes, 0, part.head_bytes},
                           int64_t{1});
    if (gathering) std::swap(from, to);
    pairs.push_back(
        {from.first, to.first, from.second, to.second, part.head_bytes, piece.heads.size()});
    bytes += core::staged_bytes(piece, copy.tokens.count());
  }
  ASSERT_LE(bytes, place_.chunk_bytes);
  ASSERT_LE(copy.tokens.count(), kMaxChunkTokens);
  ASSERT_LE(std::ssize(copy.pieces), kMaxChunkPieces);
  kernels::RowCopy rows{pairs, direct ? copy.peer_slots.data() : nullptr, copy.slots.data(),
                        copy.tokens.count()};
  if (gathering) std::swap(rows.source_slots, rows.destination_slots);
  kernels::copy_on_host(rows);
  node().on_copied(copy.key, {bytes});
}

void Member::on_end(core::action::End end) {
  Transfer& ended = transfers_.at(end.claim);
  EXPECT_FALSE(ended.end) << "a transfer ended twice";
  for (const auto& [request, claim] : latest_) {
    const bool arrived =
        claim == end.claim && !end.failure && node_->hello().shard.role == core::Role::kReceiver;
    if (arrived) pool.expect(request, ended.slots);
  }
  ended.end = std::move(end);
}

// ---- Cluster ----

Member& Cluster::sender(const Model& model, const Place& place) {
  return add(core::Role::kSender, model, place);
}

Member& Cluster::receiver(const Model& model, const Place& place) {
  return add(core::Role::kReceiver, model, place);
}

Member& Cluster::add(core::Role role, const Model& model, const Place& place) {
  Member& added =
      members_.emplace_back(*this, role, model, place, core::NodeId{members_.size() + 1});
  join(added);
  settle();
  return added;
}

core::CoordinatorMachine& Cluster::coordinator() {
  coordinator_->set_time(now_);
  return *coordinator_;
}

void Cluster::join(Member& member) {
  member.link_ = core::LinkId{++links_made_};
  member.welcomed_ = false;
  if (coordinator_) to_coordinator(member, member.node().hello());
}

void Cluster::to_coordinator(Member& from, const core::Message& message) {
  steps_.push_back(
      {Step::Kind::kMessage, &from, nullptr, message, [this, &from, link = from.link_, message] {
         if (!coordinator_ || link != from.link_) return;
         coordinator().on_message(link, through_wire(message));
       }});
}

void Cluster::deliver() {
  if (!coordinator_) return;
  for (core::Delivery& delivery : coordinator_->take_deliveries()) {
    const auto to = std::find_if(members_.begin(), members_.end(),
                                 [&](const Member& one) { return one.link_ == delivery.link; });
    if (to == members_.end() || !delivery.message) continue;
    steps_.push_back(
        {Step::Kind::kMessage, nullptr, &*to, *delivery.message, [&member = *to, delivery] {
           if (member.link_ != delivery.link) return;
           if (!std::exchange(member.welcomed_, true)) member.node().on_coordinator_up();
           member.node().on_coordinator_message(through_wire(*delivery.message));
         }});
  }
}

void Cluster::stop_coordinator() {
  coordinator_.reset();
  for (Member& one : members_) {
    one.link_ = {};
    one.node().on_coordinator_down("the connection closed");
  }
}

void Cluster::start_coordinator() {
  coordinator_ = std::make_unique<core::CoordinatorMachine>();
  for (Member& one : members_) {
    if (one.alive_) join(one);
  }
  settle();
}

void Cluster::dial(Member& receiver, Member& sender) {
  if (!sender.alive_ || sender.frozen_) {
    return receiver.node().on_peer_down(sender.id(), {ErrorCode::kPeerLost, "no answer"});
  }
  const core::Paths paths{{"staged", "", "direct"}};
  for (const auto& [one, other] : {std::pair(&sender, &receiver), std::pair(&receiver, &sender)}) {
    one->peers_.insert(other->id());
    one->node().on_peer_up(other->node().hello(), paths);
  }
}

void Cluster::carry(Member& sender, core::ChunkKey key) {
  const auto sent = sender.carries_.extract(key);
  if (sent.empty()) return;
  Member& receiver = member(key.peer);
  if (const auto taken = receiver.carries_.extract({sender.id(), key.chunk})) {
    ASSERT_EQ(sent.mapped().bytes, taken.mapped().bytes);
    std::memcpy(receiver.staged(taken.mapped().staging), sender.staged(sent.mapped().staging),
                sent.mapped().bytes);
    receiver.node().on_carried(taken.key(), true);
  }
  sender.node().on_carried(key, true);
}

void Cluster::cut(Member& a, Member& b) {
  for (const auto& [one, other] : {std::pair(&a, b.id()), std::pair(&b, a.id())}) {
    if (one->peers_.erase(other) == 0) continue;
    one->node().on_peer_down(other, {ErrorCode::kPeerLost, "the connection closed"});
    for (const auto& [key, unanswered] : std::map(one->carries_)) {
      if (key.peer != other) continue;
      one->carries_.erase(key);
      one->node().on_carried(key, false);
    }
  }
}

void Cluster::kill(Member& member) {
  member.alive_ = false;
  if (coordinator_) coordinator().on_link_down(member.link_, "the connection closed");
  for (Member& other : members_) cut(member, other);
  settle();
}

void Cluster::perform(Member& one, core::Action action) {
  namespace act = core::action;
  const bool sending = one.node_->hello().shard.role == core::Role::kSender;
  std::visit(
      core::Overloaded{
          [&](act::ToCoordinator& a) { to_coordinator(one, a.message); },
          [&](act::Reconnect&) { join(one); },
          [&](act::ToPeer& a) {
            Member& to = member(a.peer);
            steps_.push_back(
                {Step::Kind::kMessage, &one, &to, a.message, [&one, &to, message = a.message] {
                   to.node().on_peer_message(one.id(), through_wire(message));
                 }});
          },
          [&](act::Dial& a) { dial(one, member(a.peer)); },
          [&](act::HangUp& a) { cut(one, member(a.peer)); },
          [&](act::Copy& a) {
            steps_.push_back(
                {sending ? Step::Kind::kGather : Step::Kind::kScatter, &one, &one, {}, [&one, a] {
                   one.copy(a);
                 }});
          },
          [&](act::Carry& a) {
            if (!one.peers_.contains(a.key.peer)) return one.node().on_carried(a.key, false);
            one.carries_.emplace(a.key, a);
            if (!sending) return;
            steps_.push_back(
                {Step::Kind::kWire, &one, &member(a.key.peer), {}, [this, &one, key = a.key] {
                   carry(one, key);
                 }});
          },
          [&](act::Withdraw& a) {
            const bool begun = member(a.key.peer).carries_.contains({one.id(), a.key.chunk});
            if (!begun && one.carries_.erase(a.key) == 1) one.node().on_carried(a.key, false);
          },
          [&](act::Reserved& a) { one.transfers_.at(a.claim).skip_tokens = a.skip_tokens; },
          [&](act::LayersArrived& a) {
            auto& arrived = one.transfers_.at(a.claim).arrived_layers;
            for (const core::Range layers : a.layers) {
              for (int layer = layers.begin; layer < layers.end; ++layer) arrived.push_back(layer);
            }
          },
          [&](act::End& a) { one.on_end(std::move(a)); },
      },
      action);
}

void Cluster::settle() {
  for (bool busy = true; busy;) {
    busy = false;
    for (Member& one : members_) {
      if (!one.alive_ || one.frozen_) continue;
      for (core::Action& action : one.node().take_actions()) {
        perform(one, std::move(action));
        busy = true;
      }
    }
    deliver();
    for (Step& step : std::exchange(steps_, {})) {
      busy = true;
      if (step.to != nullptr && (!step.to->alive_ || step.to->frozen_)) continue;
      if (hold && hold(step)) {
        held.push_back(std::move(step));
      } else {
        step.run();
      }
    }
  }
}

void Cluster::run(const Step& step) {
  Step(step).run();  // `step` may be in `held`, which can grow meanwhile
  settle();
}

void Cluster::release() {
  hold = nullptr;
  for (const Step& step : std::exchange(held, {})) run(step);
}

void Cluster::advance(core::Duration duration) {
  for (const core::Time end = now_ + duration; now_ < end;) {
    now_ = std::min(end, now_ + kLease / 10);
    for (Member& one : members_) {
      if (one.alive_ && !one.frozen_) one.node().on_timer();
    }
    if (coordinator_) coordinator().on_timer();
    settle();
  }
}

}  // namespace kvferry::test
