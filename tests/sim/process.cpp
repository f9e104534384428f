// The caller of a simulated rank, which checks what it is promised.

#include "sim/process.h"

#include <fmt/core.h>

#include <algorithm>

#include "sim/world.h"

namespace kvferry::sim {
namespace {

namespace action = core::action;

/// An end waits only for copies that are running, and for the engine to get round to it.
constexpr Duration kEndingTime = kSlowWork + 2 * kStep;

}  // namespace

Process::Process(World& world, int station)
    : world_(world),
      network_(world.network()),
      random_(world.random()),
      scenario_(world.scenario()),
      index_(station),
      station_(scenario_.stations[station]) {
  core::NodeConfig config = station_.config;
  config.hello.node = core::NodeId{random_.next()};
  // The first of each is the greetings'.
  for (const core::Staging staging : core::kEveryStaging)
    staging_[staging].resize(config.buffers[staging] + 1);
  name = config.hello.shard.name();
  node_ = std::make_unique<core::NodeMachine>(std::move(config));
  network_.add(*this);
  join();
}

bool Process::idle() const {
  return node_->claims().size() == 0 && node_->buffers_in_use() == 0 && !pause_after_closing_ &&
         std::all_of(transfers_.begin(), transfers_.end(),
                     [](const Transfer& one) { return one.ended; });
}

void Process::lose_memory() {
  for (const Transfer& held : transfers_) {
    for (const std::vector<int32_t>& slots : held.slots) {
      for (const int32_t slot : slots) pages_.overwrite(slot, kForeign);
    }
  }
  for (auto& buffers : staging_) {
    for (std::vector<Stamp>& buffer : buffers) buffer.clear();
  }
}

core::NodeMachine& Process::node() {
  node_->set_time(network_.clock_of(*this));
  return *node_;
}

void Process::on_timer() {
  node().on_timer();
  act_now();
}

void Process::act() {
  if (!random_.percent(scenario_.batching)) return act_now();
  network_.set_timer(*this, node_->next_timer());
  network_.after(up_to(random_, kStep), this, [this] { act_now(); });
}

void Process::act_now() {
  for (auto actions = node().take_actions(); !actions.empty(); actions = node().take_actions()) {
    for (core::Action& next : actions) std::visit([this](auto& action) { perform(action); }, next);
  }
  network_.set_timer(*this, node_->next_timer());
  if (!alive || !node_->closed()) return;
  KVFERRY_INSIST(copies_.empty() && std::ranges::all_of(transfers_, &Transfer::ended),
                 "{} closed with a transfer pending", name);
  pool_freed_ = !node_->links().lends_pools();
  world_.on_closed(*this, *pause_after_closing_);
}

// ---- Calls ----

void Process::start(int request) {
  if (pause_after_closing_ ||
      std::any_of(transfers_.begin(), transfers_.end(),
                  [&](const Transfer& one) { return one.request == request; })) {
    return;
  }
  const Request& wish = scenario_.requests[request];
  Transfer& started = transfers_.emplace_back(
      Transfer{request, scenario_.role_in(index_, request), {}, time_awake() + wish.timeout});
  const core::ClaimId claim{transfers_.size()};
  if (network_.tracing())
    network_.trace(*this, fmt::format("claim {} is {}", transfers_.size(), wish.id));
  for (const int group : station_.groups) {
    const int extra = (started.role == Role::kSender) == wish.standing ? wish.extra_tokens : 0;
    for (int32_t& slot : started.slots.emplace_back(wish.tokens[group].fates.size() + extra)) {
      slot = pages_.take(claim);
    }
  }
  started.role == Role::kSender ? offer(claim) : reserve(claim);
  world_.haunt(index_);
  act();
}

void Process::offer(core::ClaimId claim) {
  const Request& request = scenario_.requests[transfer(claim).request];
  core::Opening opening{request.id, request.timeout,       {},
                        {},         request.payload_later, request.standing};
  if (!request.payload_later) opening.payload = core::make_payload(request.id);
  for (const std::vector<int32_t>& slots : transfer(claim).slots) {
    opening.num_tokens.emplace_back();
    if (!request.adopts_count) opening.num_tokens.back() = static_cast<int32_t>(slots.size());
  }
  sender().open(claim, std::move(opening));
  push(claim, 0);
}

/// Computes and pushes one portion, and the next a little later.
void Process::push(core::ClaimId claim, size_t index) {
  const Transfer& outgoing = transfer(claim);
  const Request& request = scenario_.requests[outgoing.request];
  if (outgoing.ended) return;
  if (index == request.pushes.size()) {
    std::vector<std::optional<int32_t>> counts;
    for (const std::vector<int32_t>& slots : outgoing.slots) {
      if (request.open_ended) counts.emplace_back(slots.size());
    }
    if (request.finishes) sender().finish(claim, core::make_payload(request.id), counts);
    return;
  }
  network_.after(
      up_to(random_, kStep), this,
      [this, claim = static_cast<uint32_t>(claim), next = static_cast<uint32_t>(index + 1)] {
        push(core::ClaimId{claim}, next);
        act();
      });

  const test::Portion& portion = request.pushes[index];
  const core::Shard& shard = station_.config.hello.shard;
  const core::GroupShape* const shape = shard.find(*portion.group);
  if (shape == nullptr) return;
  core::Push pushed{static_cast<int32_t>(shape - shard.groups.data()), {}, portion.first_token, {}};
  const int group = station_.groups[pushed.group];
  std::vector<int32_t> slots;
  for (int token = portion.first_token; token < portion.end_token; ++token) {
    const bool absent = request.tokens[group].fates[token] == test::Fate::kAbsent ||
                        !scenario_.holds(index_, outgoing.request, token);
    slots.push_back(absent ? -1 : outgoing.slots[pushed.group][token]);
  }
  pushed.slots = slots;
  // One of several cp_ranks need not speak of tokens that it does not hold, if it finishes.
  if (station_.rank.cp_size > 1 && request.finishes &&
      std::ranges::count(slots, -1) == std::ssize(slots) && index % 2 == 0)
    return;
  for (const int layer : *portion.layers) {
    if (!shape->parts[0].layers.contains({layer, layer + 1})) continue;
    pushed.layers.add({layer, layer + 1});
    for (int part = 0; part < std::ssize(shape->parts); ++part) {
      for (const int head : station_.heads[shape->parts[part].total_heads]) {
        for (int token = portion.first_token; token < portion.end_token; ++token) {
          const int32_t slot = pushed.slots[token - portion.first_token];
          if (slot < 0) continue;
          pages_.at(slot, layer, part, head) =
              stamp_of(outgoing.request, group, layer, part, head, token);
        }
      }
    }
  }
  if (!pushed.layers.empty()) sender().push(claim, pushed);
}

void Process::reserve(core::ClaimId claim) {
  const Request& request = scenario_.requests[transfer(claim).request];
  core::Reservation reservation{
      .request = request.id, .timeout = request.timeout, .standing = request.standing};
  for (size_t index = 0; index < station_.groups.size(); ++index) {
    const std::vector<test::Fate>& fates = request.tokens[station_.groups[index]].fates;
    std::vector<int32_t> slots = transfer(claim).slots[index];
    for (int token = 0; token < std::ssize(slots); ++token) {
      if ((token < std::ssize(fates) && fates[token] != test::Fate::kWanted) ||
          !scenario_.holds(index_, transfer(claim).request, token))
        slots[token] = -1;
    }
    reservation.slots.emplace_back(0, slots);
    if (request.open_ended) reservation.min_tokens.emplace_back(fates.size() / 2);
  }
  for (const auto& [instance, role] : request.instances) {
    if (request.names_sender && role == Role::kSender)
      reservation.sender = "i" + std::to_string(instance);
  }
  receiver().reserve(claim, std::move(reservation));
  network_.after(up_to(random_, random_.pick({kStep, 10 * kStep})), this, [this, claim] {
    Transfer& incoming = transfer(claim);
    for (const std::vector<int32_t>& list : incoming.slots) {
      for (const int32_t slot : list) pages_.overwrite(slot, kBlank);
    }
    incoming.writable = true;
    receiver().on_writable(claim);
    act();
  });
}

void Process::cancel(int request) {
  network_.trace(*this, "cancels");
  for (Transfer& one : transfers_) {
    if (one.request == request) one.due = std::min(one.due, time_awake());
  }
  node().claims().cancel(scenario_.requests[request].id);
  act();
}

void Process::extend(int request, Duration duration) {
  allow_until(scenario_.requests[request].id, duration);
  node().claims().extend(scenario_.requests[request].id, duration);
  act();
}

void Process::close(Duration drain, Duration pause) {
  network_.trace(*this, "closes");
  pause_after_closing_ = pause;
  node().close(drain);
  act();
}

void Process::allow_until(const std::string& request, Duration duration) {
  for (Transfer& one : transfers_) {
    if (scenario_.requests[one.request].id != request) continue;
    one.due = std::max(one.due, time_awake() + duration);
  }
}

// ---- Promises ----

/// Returns how many bytes were wanted in the layer.
int64_t Process::check_layer(const Transfer& arrived, int layer) {
  const Request& request = scenario_.requests[arrived.request];
  int64_t bytes = 0;
  for (size_t index = 0; index < arrived.slots.size(); ++index) {
    const int group = station_.groups[index];
    const std::vector<test::ModelPart>& parts = scenario_.model.groups[group].parts;
    if (std::count(parts[0].layers.begin(), parts[0].layers.end(), layer) == 0) continue;
    for (int token = 0; token < std::ssize(arrived.slots[index]); ++token) {
      const std::vector<test::Fate>& fates = request.tokens[group].fates;
      const bool wanted = token < std::ssize(fates) && fates[token] == test::Fate::kWanted &&
                          scenario_.holds(index_, arrived.request, token);
      for (int part = 0; part < std::ssize(parts); ++part) {
        for (const int head : station_.heads[parts[part].total_heads]) {
          const Stamp untouched = arrived.writable ? kBlank : kForeign;
          const Stamp right =
              wanted ? stamp_of(arrived.request, group, layer, part, head, token) : untouched;
          const Stamp found = pages_.at(arrived.slots[index][token], layer, part, head);
          KVFERRY_INSIST(found == right, "{} took wrong bytes for {}: {:#x}, not {:#x}", name,
                         request.id, found, right);
          if (wanted) bytes += parts[part].head_bytes;
        }
      }
    }
  }
  return bytes;
}

void Process::perform(const action::Reserved& reserved) {
  const Request& request = scenario_.requests[transfer(reserved.claim).request];
  for (const int group : station_.groups) {
    const std::vector<test::Fate>& fates = request.tokens[group].fates;
    const int64_t skip = reserved.skip_tokens.at(scenario_.model.groups[group].name);
    KVFERRY_INSIST(
        skip <= std::find(fates.begin(), fates.end(), test::Fate::kWanted) - fates.begin(),
        "{} was told to skip a token of {} that is wanted", name, request.id);
  }
}

void Process::perform(const action::LayersArrived& arrived) {
  Transfer& incoming = transfer(arrived.claim);
  for (const core::Range layers : arrived.layers) {
    for (int32_t layer = layers.begin; layer < layers.end; ++layer) {
      const uint32_t bit = 1U << layer;
      KVFERRY_INSIST(!incoming.ended && (incoming.arrived_layers & bit) == 0,
                     "{} heard of layer {} twice, or after the end", name, layer);
      incoming.arrived_layers |= bit;
      check_layer(incoming, layer);
    }
  }
}

void Process::perform(const action::Note& note) {
  network_.trace(*this, note.text);
  if (note.text.find("takes its staging back") != std::string::npos)
    ++world_.tally().buffers_taken_back;
}

void Process::perform(const action::Progress& progress) {
  Transfer& pending = transfer(progress.claim);
  pending.landed_bytes += progress.payload_bytes;
  KVFERRY_INSIST(!pending.ended && progress.report.payload_bytes == pending.landed_bytes &&
                     !progress.report.peer.empty(),
                 "{} had a wrong report of {}", name, scenario_.requests[pending.request].id);
}

void Process::perform(const action::End& end) {
  Transfer& over = transfer(end.claim);
  const std::string& request = scenario_.requests[over.request].id;
  if (network_.tracing())
    network_.trace(*this, request + " ends: " + (end.failure ? end.failure->message : "done"));
  KVFERRY_INSIST(!std::exchange(over.ended, true), "{} ended {} twice", name, request);
  KVFERRY_INSIST(time_awake() <= over.due + kEndingTime, "{} held {} past its deadline", name,
                 request);
  KVFERRY_INSIST(end.report.payload_bytes == over.landed_bytes && end.report.waiting_seconds >= 0 &&
                     end.report.waiting_seconds <= end.report.seconds,
                 "{} ended {} with a report that does not add up", name, request);

  if (!end.failure && over.role == Role::kReceiver) {
    int64_t bytes = 0;
    for (int layer = station_.rank.first_layer; layer < station_.rank.end_layer; ++layer) {
      bytes += check_layer(over, layer);
      KVFERRY_INSIST((over.arrived_layers >> layer & 1) == 1, "{} never heard of layer {}", name,
                     layer);
    }
    const Request& wish = scenario_.requests[over.request];
    for (size_t index = 0; index < station_.groups.size(); ++index) {
      KVFERRY_INSIST(
          end.num_tokens.at(index) == std::ssize(wish.tokens[station_.groups[index]].fates),
          "{} has the wrong length for {}", name, request);
    }
    const bool moved = wish.standing && std::ssize(over.bound) > 1;
    world_.tally().done_after_a_move += moved && end.report.payload_bytes > bytes ? 1 : 0;
    world_.tally().ended_early += wish.open_ended && wish.extra_tokens > 0 ? 1 : 0;
    KVFERRY_INSIST(end.report.payload_bytes == bytes || moved || scenario_.converts,
                   "{} moved {} bytes of {}, not {}", name, end.report.payload_bytes, request,
                   bytes);
    KVFERRY_INSIST(end.payload && *end.payload == request, "{} got the wrong payload for {}", name,
                   request);
  }
  for (const std::vector<int32_t>& slots : std::exchange(over.slots, {})) {
    for (const int32_t slot : slots) pages_.release(slot);
  }
  world_.on_end(index_, over.request, end);
}

}  // namespace kvferry::sim
