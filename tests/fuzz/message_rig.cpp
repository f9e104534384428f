#include "fuzz/message_rig.h"

#include <algorithm>
#include <stdexcept>

#include "fuzz/promise.h"
#include "support/frames.h"
#include "support/shards.h"

namespace kvferry::fuzz {
namespace {

using namespace std::chrono_literals;
using core::Role;

constexpr int32_t kLayers = 2;
constexpr int32_t kTokens = 6;
constexpr int64_t kChunkBytes = 4096;

core::NodeConfig config_of(Role role) {
  test::Model model = test::Model::gqa(kLayers, 2, 256);
  model.groups.push_back({"state", {{"ssm", "float32", 512, 1, {1}}}});
  core::NodeConfig config{{}, {{4, 4, 4}}, {2, 1}};
  config.hello.node = core::NodeId{core::number(role) + 1U};
  config.hello.shard =
      test::shard_of(model, {}, role, role == Role::kSender ? "prefill" : "decode");
  config.hello.shard.groups[0].on_gpu = true;
  config.hello.lease = 1s;
  config.hello.transports = {"first", "second"};
  config.hello.chunk_bytes.fill(kChunkBytes);
  return config;
}

/// Each claim has slots of its own, and one token that it leaves out.
std::vector<int32_t> slots_of(core::ClaimId claim) {
  const int first = static_cast<int>(claim) * kTokens;
  std::vector<int32_t> slots = test::numbers(first, first + kTokens);
  slots[1] = -1;
  return slots;
}

core::LinkId link_of(const core::NodeMachine& node) {
  return core::LinkId{core::number(node.hello().shard.role)};
}

}  // namespace

MessageRig::MessageRig() {
  sides_[0].node = std::make_unique<core::NodeMachine>(config_of(Role::kSender));
  sides_[1].node = std::make_unique<core::NodeMachine>(config_of(Role::kReceiver));
}

void MessageRig::run(std::span<const uint8_t> input) {
  while (!input.empty()) {
    Side& side = sides_[input[0] & 1];
    const auto op = static_cast<Op>((input[0] >> 1) % core::number(Op::kCount));
    input = input.subspan(1);
    if (op > Op::kToCoordinator) {
      act(op, side);
    } else if (input.size() >= core::kFrameHeaderBytes) {
      const size_t bytes =
          std::min(input.size(), core::frame_bytes(input.first<core::kFrameHeaderBytes>()));
      const std::vector<uint8_t> aligned(input.data(), input.data() + bytes);
      input = input.subspan(bytes);
      std::optional<core::Message> message;
      try {
        message = core::decode_frame(aligned);
      } catch (const std::invalid_argument&) {
        continue;
      }
      receive(op, side, *message);
    }
    collect();
  }
}

void MessageRig::receive(Op op, Side& side, const core::Message& message) {
  if (op == Op::kToCoordinator) return coordinator_.on_message(link_of(*side.node), message);
  if (op == Op::kFromCoordinator) {
    if (std::holds_alternative<core::Heartbeat>(message)) side.node->claims().on_coordinator_up();
    return side.node->claims().on_coordinator_message(message);
  }
  if (std::holds_alternative<core::Hello>(message) && &side == sides_.data()) {
    side.link = side.node->links().accept();
  }
  side.node->links().on_message(side.link, message);
}

void MessageRig::act(Op op, Side& side) {
  switch (op) {
    case Op::kStart: return start(side);
    case Op::kPush: return push(side);
    case Op::kCancel: return side.node->claims().cancel(std::to_string(side.started));
    case Op::kAnswer: return answer(side, true);
    case Op::kAnswerBadly: return answer(side, false);
    case Op::kDeliver: return run(take_letter());
    case Op::kLosePeer:
      return side.node->links().on_down(side.link, {ErrorCode::kPeerLost, "lost"});
    case Op::kLoseCoordinator:
      side.node->claims().on_coordinator_down("lost");
      return coordinator_.on_link_down(link_of(*side.node), "lost");
    case Op::kClose:
      if (!std::exchange(side.closing, true)) side.node->close(1s);
      return;
    default:
      now_ += 400ms;
      for (const Side& each : sides_) {
        each.node->set_time(now_);
        each.node->on_timer();
        insist(each.node->next_timer() > now_, "a node sleeps after its timer");
      }
      coordinator_.set_time(now_);
      coordinator_.on_timer();
      insist(coordinator_.next_timer() > now_, "the coordinator sleeps after its timer");
  }
}

void MessageRig::start(Side& side) {
  if (side.closing) return;
  const core::ClaimId claim{++side.started};
  const std::string request = std::to_string(side.started);
  const Kind kind = kind_of(side.started);
  side.pending.insert(claim);
  side.pushed_layers = 0;
  const bool ends_early = kind == Kind::kEndingEarly;
  if (&side == sides_.data()) {
    const auto count = ends_early ? std::nullopt : std::optional(kTokens);
    side.node->sending().open(claim, {request,
                                      2s,
                                      {count, count},
                                      core::make_payload("payload"),
                                      ends_early,
                                      kind == Kind::kStanding});
  } else {
    side.node->receiving().reserve(claim, {request,
                                           2s,
                                           {{0, slots_of(claim)}, {0, slots_of(claim)}},
                                           {ends_early ? std::optional(1) : std::nullopt, {}},
                                           kind == Kind::kNamed ? "prefill" : "",
                                           kind == Kind::kStanding});
  }
}

/// The caller's next step: a layer and then `finish`, or the end of a receiver's earlier work.
void MessageRig::push(Side& side) {
  const core::ClaimId claim{side.started};
  core::SendPipeline* const sender = &side.node->sending();
  if (side.node->hello().shard.role == Role::kReceiver)
    return side.node->receiving().on_writable(claim);
  const int32_t layer = side.pushed_layers++;
  if (layer >= kLayers) return sender->finish(claim, core::make_payload("payload"));
  for (int32_t group = 0; group <= layer; ++group) {
    sender->push(claim, {group, core::RangeSet({layer, layer + 1}), 0, slots_of(claim)});
  }
}

void MessageRig::answer(Side& side, bool well) {
  if (side.outstanding.empty()) return;
  const auto [key, copy] = side.outstanding.front();
  side.outstanding.pop_front();
  if (!copy) return side.node->channels().on_carried(key.channel, {key.id, well, {}, true});
  side.node->on_copied(
      key, {kChunkBytes,
            well ? std::nullopt : std::optional(core::Failure{ErrorCode::kCorrupt, "bad"})});
}

void MessageRig::check(const Side& side, const core::action::Copy& copy) {
  insist(side.pending.contains(copy.claim), "only a pending transfer copies");
  const std::vector<int32_t> own = slots_of(copy.claim);
  for (const int32_t slot : copy.slots.expanded()) {
    insist(slot >= 0 && std::count(own.begin(), own.end(), slot) == 1, "a copy keeps to its slots");
  }
  insist(copy.slots.size() == copy.tokens.count(), "each token has a slot");
  insist(copy.buffer.staging != core::Staging::kNone || copy.peer_slots.size() == copy.slots.size(),
         "each direct token has a source");
  int64_t bytes = 0;
  for (const core::Piece& piece : copy.pieces) {
    const core::PartShape& part =
        side.node->hello().shard.groups.at(piece.group).parts.at(piece.part);
    insist(piece.group == copy.pieces[0].group &&
               part.layers.contains({piece.layer, piece.layer + 1}) && piece.heads.begin >= 0 &&
               piece.heads.end <= part.total_heads,
           "a piece lies in the cache");
    bytes += core::staged_bytes(piece, copy.tokens.count());
  }
  insist(bytes > 0 && bytes <= kChunkBytes, "a chunk fits its buffer");
}

/// Says whether there was anything to do.
bool MessageRig::perform(Side& side) {
  namespace action = core::action;
  const Role role = side.node->hello().shard.role;
  const std::vector<core::Action> actions = side.node->take_actions();
  for (const core::Action& next : actions) {
    std::visit(
        core::Overloaded{
            [&](const action::ToCoordinator& a) { post(Op::kToCoordinator, role, a.message); },
            [&](const action::Dial& a) { side.link = a.link; },
            [&](const action::ToPeer& a) { post(Op::kFromPeer, core::opposite(role), a.message); },
            [&](const action::OpenChannel& a) {
              side.node->channels().on_opened(a.key, {{"host"}, {"pool", core::Staging::kNone}});
            },
            [&](const action::Carry& a) { side.outstanding.emplace_back(a.key, std::nullopt); },
            [&](const action::Copy& a) {
              check(side, a);
              side.outstanding.emplace_back(a.key, a.claim);
            },
            [&](const action::End& a) {
              insist(side.pending.erase(a.claim) == 1, "a transfer ends once");
              for (const auto& [key, copy] : side.outstanding)
                insist(copy != a.claim, "an end waits for its copies");
              done_count_ += a.failure ? 0 : 1;
            },
            [](const auto&) {},
        },
        next);
  }
  return !actions.empty();
}

void MessageRig::collect() {
  for (Side& side : sides_) {
    while (perform(side)) continue;
  }
  for (const core::Delivery& delivery : coordinator_.take_deliveries()) {
    if (delivery.message)
      post(Op::kFromCoordinator, static_cast<Role>(delivery.link), *delivery.message);
  }
}

void MessageRig::post(Op op, Role role, const core::Message& message) {
  std::vector<uint8_t> letter = test::frame_of(message);
  core::decode_frame(letter);
  letter.insert(letter.begin(), byte_of(op, role));
  letters_.push_back(std::move(letter));
}

std::vector<uint8_t> MessageRig::take_letter() {
  if (letters_.empty()) return {};
  std::vector<uint8_t> letter = std::move(letters_.front());
  letters_.pop_front();
  return letter;
}

void MessageRig::wind_up() {
  test::through_wire(coordinator_.status({}));
  for (Side& side : sides_) {
    side.node->claims().fail_all({});
    coordinator_.on_link_down(link_of(*side.node), "the end");
    for (collect(); !side.outstanding.empty(); collect()) answer(side, true);
    insist(side.pending.empty() && side.node->claims().size() == 0, "every transfer ends");
    insist(side.node->buffers_in_use() == 0, "all staging comes back");
  }
  insist(coordinator_.pending_claims() == 0, "no claim outlives its node");
}

}  // namespace kvferry::fuzz
