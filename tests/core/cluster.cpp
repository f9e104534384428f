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
  config.hello.address = std::to_string(core::number(id));
  config.hello.transports = place.transports;
  config.hello.chunk_bytes = {{place.chunk_bytes, 0, place.chunk_bytes}};
  config.buffers.fill(place.buffers);
  for (core::GroupShape& group : config.hello.shard.groups) {
    group.on_gpu = place.direct;
    config.page_sizes.push_back(place.memory.page_size);
  }
  staging_.resize(place.buffers * place.chunk_bytes);
  node_ = std::make_unique<core::NodeMachine>(std::move(config));
}

core::NodeMachine& Member::node() {
  node_->set_time(cluster_.now_ + place_.clock_offset);
  return *node_;
}

core::ClaimId Member::begin(const std::string& request, core::Role role) {
  const core::ClaimId claim{transfers_.size() + 1};
  transfers_[claim] = {latest_[request] = claim, role};
  return claim;
}

core::LinkId Member::link_to(const Member& other) const {
  return std::find_if(links_.rbegin(), links_.rend(),
                      [&](const auto& link) { return link.second.first == &other; })
      ->first;
}

void Member::send(const std::string& request, int64_t tokens) {
  const SlotLists slots = pool.allocate(tokens);
  open({.request = request,
        .timeout = kTimeout,
        .num_tokens = std::vector<std::optional<int32_t>>(slots.size(), tokens),
        .standing = publishes});
  transfers_.at(latest_.at(request)).slots = slots;
  for (const auto& [group, list] : slots) push(request, slots, {group});
  finish(request);
}

void Member::receive(const std::string& request, int64_t tokens) {
  reserve(request, pool.allocate(tokens));
}

void Member::open(core::Opening opening) {
  const core::ClaimId claim = begin(opening.request, core::Role::kSender);
  opening.num_tokens.resize(pool.caches().size());
  node().sending().open(claim, std::move(opening));
  cluster_.settle();
}

void Member::push(const std::string& request, const SlotLists& slots, const Portion& portion) {
  const core::Shard& shard = node_->hello().shard;
  const core::GroupShape* const group = shard.find(portion.group.value_or("kv"));
  if (group == nullptr) return;
  pool.fill(request, slots, portion);
  const std::vector<int32_t>& list = slots.at(group->name);
  core::Push push{
      static_cast<int32_t>(group - shard.groups.data()),
      {},
      portion.first_token,
      std::vector(list.begin() + portion.first_token,
                  list.begin() + std::min<int64_t>(portion.end_token, std::ssize(list)))};
  for (const int layer :
       pool.held(group->name, portion.layers.value_or(numbers(0, group->total_layers)))) {
    push.layers.add({layer, layer + 1});
  }
  if (!push.layers.empty()) node().sending().push(latest_.at(request), push);
  cluster_.settle();
}

void Member::finish(const std::string& request, const std::optional<std::string>& payload) {
  node().sending().finish(latest_.at(request), payload ? core::make_payload(*payload) : nullptr);
  cluster_.settle();
}

void Member::reserve(const std::string& request, const SlotLists& slots, core::Duration timeout) {
  const core::ClaimId claim = begin(request, core::Role::kReceiver);
  transfers_.at(claim).slots = slots;
  core::Reservation reservation{request, timeout, {}, {}, sender_name, fetches};
  for (const auto& [group, list] : slots) reservation.slots.emplace_back(0, list);
  auto& receiver = node().receiving();
  receiver.reserve(claim, std::move(reservation));
  receiver.on_writable(claim);
  cluster_.settle();
}

void Member::cancel(const std::string& request) {
  node().claims().cancel(request);
  cluster_.settle();
}

void Member::extend(const std::string& request, core::Duration duration) {
  node().claims().extend(request, duration);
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

std::byte* Member::staged(core::BufferId slot) {
  return &staging_.at(slot.index * place_.chunk_bytes);
}

void Member::copy(const core::action::Copy& copy) {
  const core::Shard& shard = node_->hello().shard;
  const bool gathering = copy.key.channel.role == core::Role::kSender;
  const bool direct = copy.buffer.staging == core::Staging::kNone;
  std::vector<kernels::PlanePair> pairs;
  int64_t bytes = 0;
  for (const core::Piece& piece : copy.pieces) {
    const core::GroupShape& group = shard.groups.at(piece.group);
    const core::PartShape& part = group.parts.at(piece.part);
    auto to = locate(pool, group.name, part.name, piece);
    auto from =
        direct ? locate(links_.at(copy.key.channel.link).first->pool, group.name, part.name, piece)
               : std::pair(Plane{staged(copy.buffer) + bytes, piece.row_bytes, 0, part.head_bytes},
                           int64_t{1});
    if (gathering) std::swap(from, to);
    pairs.push_back(
        {from.first, to.first, from.second, to.second, part.head_bytes, piece.heads.size()});
    bytes += core::staged_bytes(piece, copy.tokens.count());
  }
  ASSERT_LE(bytes, place_.chunk_bytes);
  ASSERT_LE(copy.tokens.count(), kMaxChunkTokens);
  ASSERT_LE(std::ssize(copy.pieces), kMaxChunkPieces);
  const std::vector<int32_t> own = copy.slots.expanded();
  const std::vector<int32_t> theirs = copy.peer_slots.expanded();
  kernels::RowCopy rows{pairs, direct ? theirs.data() : nullptr, own.data(), copy.tokens.count()};
  if (gathering) std::swap(rows.source_slots, rows.destination_slots);
  kernels::copy_on_host(rows);
  node().on_copied(copy.key, {bytes});
}

void Member::on_end(core::action::End end) {
  Transfer& ended = transfers_.at(end.claim);
  EXPECT_FALSE(ended.end) << "a transfer ended twice";
  for (const auto& [request, claim] : latest_) {
    const bool arrived = claim == end.claim && !end.failure && ended.role == core::Role::kReceiver;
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

Member& Cluster::node(const Model& model, const Place& place) {
  return add(core::Role::kBoth, model, place);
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
           if (!std::exchange(member.welcomed_, true)) member.node().claims().on_coordinator_up();
           member.node().claims().on_coordinator_message(through_wire(*delivery.message));
         }});
  }
}

void Cluster::stop_coordinator() {
  coordinator_.reset();
  for (Member& one : members_) {
    one.link_ = {};
    one.node().claims().on_coordinator_down("the connection closed");
  }
}

void Cluster::start_coordinator() {
  coordinator_ = std::make_unique<core::CoordinatorMachine>();
  for (Member& one : members_) {
    if (one.alive_) join(one);
  }
  settle();
}

void Cluster::dial(Member& receiver, const core::action::Dial& request) {
  Member& sender = members_.at(std::stoi(request.address) - 1);
  if (!sender.alive_ || sender.frozen_) {
    return receiver.node().links().on_down(request.link, {ErrorCode::kPeerLost, "no answer"});
  }
  const core::LinkId accepted = sender.node().links().accept();
  receiver.links_[request.link] = {&sender, accepted};
  sender.links_[accepted] = {&receiver, request.link};
}

void Cluster::start_carry(Member& one, const core::action::Carry& request) {
  one.carries_.emplace(request.key, request);
  if (request.key.channel.role != core::Role::kSender) return;
  Member& receiver = *one.links_.at(request.key.channel.link).first;
  if (receiver.deaf_to.contains(one.transports_.at(request.key.channel))) return;
  if (request.buffer.index == core::action::kGreetingBuffer) return carry(one, request.key);
  steps_.push_back(
      {Step::Kind::kWire, &one, &receiver, {}, [&one, key = request.key] { carry(one, key); }});
}

void Cluster::carry(Member& sender, core::ChunkKey key) {
  const auto sent = sender.carries_.extract(key);
  if (sent.empty()) return;
  const auto [receiver, link] = sender.links_.at(key.channel.link);
  if (const auto taken =
          receiver->carries_.extract({{link, core::Role::kReceiver, key.channel.id}, key.id})) {
    ASSERT_EQ(sent.mapped().bytes, taken.mapped().bytes);
    std::span<std::byte> bytes;
    if (taken.mapped().buffer.index != core::action::kGreetingBuffer) {
      bytes = std::span(receiver->staged(taken.mapped().buffer), sent.mapped().bytes);
      std::memcpy(bytes.data(), sender.staged(sent.mapped().buffer), bytes.size());
    }
    receiver->node().channels().on_carried(taken.key().channel, {key.id, true, bytes});
  }
  sender.node().channels().on_carried(key.channel, {key.id, true});
}

void Cluster::kill(Member& member) {
  member.alive_ = false;
  if (coordinator_) coordinator().on_link_down(member.link_, "the connection closed");
  for (const auto& [own, theirs] : member.links_) {
    theirs.first->node().links().on_down(theirs.second,
                                         {ErrorCode::kPeerLost, "the connection closed"});
  }
  settle();
}

void Cluster::thaw(Member& member) {
  member.frozen_ = false;
  for (Step& step : std::exchange(frozen_steps_, {})) steps_.push_back(std::move(step));
  settle();
}

void Cluster::perform(Member& one, core::Action action) {
  namespace act = core::action;
  core::Channels& channels = one.node().channels();
  const auto tell = [&](core::LinkId own, const core::Message& message, const auto& event) {
    if (!one.links_.contains(own)) return;
    const auto [to, link] = one.links_.at(own);
    steps_.push_back({Step::Kind::kMessage, &one, to, message,
                      [event, to = to, link = link] { event(to->node().links(), link); }});
  };
  std::visit(
      core::Overloaded{
          [&](act::ToCoordinator& a) { to_coordinator(one, a.message); },
          [&](act::Reconnect&) { join(one); },
          [&](act::Dial& a) { dial(one, a); },
          [&](act::ToPeer& a) {
            tell(a.link, a.message, [message = a.message](core::Links& links, core::LinkId link) {
              links.on_message(link, through_wire(message));
            });
          },
          [&](act::CloseLink& a) {
            tell(a.link, {}, [](core::Links& links, core::LinkId link) {
              links.on_down(link, {ErrorCode::kPeerLost, "the connection closed"});
            });
          },
          [&](act::OpenChannel& a) {
            one.transports_[one.channel = a.key] = a.transport;
            channels.on_opened(a.key, {{a.transport}, {"direct", core::Staging::kNone}});
          },
          [&](act::CloseChannel& a) {
            for (const auto& [key, unanswered] : std::map(one.carries_)) {
              if (key.channel == a.key && one.carries_.erase(key) == 1)
                channels.on_carried(a.key, {key.id});
            }
            channels.on_closed(a.key);
          },
          [&](act::Copy& a) {
            const bool gathers = a.key.channel.role == core::Role::kSender;
            steps_.push_back(
                {gathers ? Step::Kind::kGather : Step::Kind::kScatter, &one, &one, {}, [&one, a] {
                   one.copy(a);
                 }});
          },
          [&](act::Carry& a) { start_carry(one, a); },
          [&](act::Withdraw& a) {
            const auto [sender, link] = one.links_.at(a.key.channel.link);
            const bool begun = sender->carries_.contains(
                {{link, core::Role::kSender, a.key.channel.id}, a.key.id});
            if (!begun && one.carries_.erase(a.key) == 1)
              channels.on_carried(a.key.channel, {a.key.id});
          },
          [&](act::Note& a) {
            if (a.kind != act::Note::Kind::kInfo) one.warnings.push_back(a.text);
          },
          [](auto&) {},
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
      if (step.to != nullptr && !step.to->alive_) continue;
      if (step.to != nullptr && step.to->frozen_) {
        frozen_steps_.push_back(std::move(step));
      } else if (hold && hold(step)) {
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
