#include "core/protocol/coordinator_machine.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/assert.h"
#include "base/limits.h"
#include "base/text.h"
#include "core/protocol/mismatch.h"

namespace kvferry::core {
namespace {

/// The pages that decode nodes own are listed for the latest requests, up to this many in all.
constexpr size_t kMaxOwnedPages = size_t{1} << 20;

}  // namespace

// ---- Members ----

void CoordinatorMachine::on_message(LinkId link, const Message& message, std::string_view host) {
  const auto it = members_.find(link);
  if (it == members_.end()) {
    if (const auto* const hello = std::get_if<Hello>(&message)) return on_hello(link, *hello, host);
    if (const auto* const query = std::get_if<Query>(&message)) send(link, status(*query));
    deliveries_.push_back({link, std::nullopt});
    return;
  }
  Member& member = it->second;
  member.lease.heard(now_);
  std::visit(Overloaded{
                 [&](const Claim& claim) { on_claim(link, member, claim); },
                 [&](const Hold& hold) { on_hold(member, hold); },
                 [&](const Outcome& outcome) { on_outcome(member, outcome); },
                 [&](const Cancel& cancel) { on_cancel(member, cancel); },
                 [&](const Extend& extend) { on_extend(member, extend); },
                 [&](const Leave&) { remove(link, std::nullopt); },
                 [&](const Drain&) { member.draining = true; },
                 [](const auto&) {},
             },
             message);
}

void CoordinatorMachine::on_hello(LinkId link, const Hello& hello, std::string_view host) {
  if (const std::optional<Failure> failure = find_version_mismatch(hello)) {
    on_refused(host, failure->message);
    send(link, Refusal{*failure});
    deliveries_.push_back({link, std::nullopt});
    return;
  }
  if (const auto old = links_.find(hello.node); old != links_.end())
    remove(old->second, std::nullopt);

  auto node = std::make_shared<Identity>(
      Identity{hello.node, hello.shard, hello.shard.name(), hello.address, std::string(host)});
  note_arrival(*node);
  if (!first_hello_) first_hello_ = now_;
  const Lease lease(hello.lease, hello.lease, now_);
  members_.emplace(link, Member{std::move(node), lease, lease.next_timer(), {}, hello.lease});
  links_.emplace(hello.node, link);
  by_instance_.emplace(hello.shard.instance, link);
  timers_.emplace(lease.next_timer(), link);
  send(link, Heartbeat{});  // the welcome
}

void CoordinatorMachine::on_link_down(LinkId link, std::string_view reason) {
  const auto it = members_.find(link);
  if (it == members_.end()) return;
  const std::shared_ptr<const Identity> node = it->second.node;
  remove(link, Failure{ErrorCode::kPeerLost,
                       fmt::format("the coordinator lost {}: {}", node->name, reason)});
  // A frozen process may be given up only after its successor has come.
  for (auto other = by_instance_.lower_bound({node->shard.instance, {}});
       other != by_instance_.end() && other->first == node->shard.instance; ++other) {
    const Identity& present = *members_.at(other->second).node;
    if (present.name == node->name && present.shard.role == node->shard.role) return;
  }
  note_absence({node->shard.role, node->name}, {node, node->host, std::string(reason), now_});
}

void CoordinatorMachine::remove(LinkId link, const std::optional<Failure>& failure) {
  Member& member = members_.at(link);
  const NodeId id = member.node->id;
  while (!member.pending.empty()) {
    const auto [claim, request] = *member.pending.begin();
    Entry& entry = *request->find(id, claim);
    failure ? close_failed(*request, entry, *failure, id) : withdraw(*request, entry);
    refile(request);
  }
  timers_.erase({member.timer, link});
  links_.erase(id);
  by_instance_.erase({member.node->shard.instance, link});
  members_.erase(link);
  deliveries_.push_back({link, std::nullopt});
}

void CoordinatorMachine::on_timer() {
  while (!timers_.empty() && timers_.begin()->first <= now_) {
    const LinkId link = timers_.begin()->second;
    Member& member = members_.at(link);
    if (member.lease.expired(now_)) {
      on_link_down(link, "silent for a whole lease");
      continue;
    }
    if (member.next_lapse <= now_) drop_lapsed(member);
    if (member.lease.heartbeat_due(now_)) send(link, Heartbeat{});
    timers_.erase(timers_.begin());
    member.timer = member.lease.next_timer();
    timers_.emplace(member.timer, link);
  }
  while (!idle_.empty() && idle_.front().touched + kMemory <= now_) forget_oldest();
}

void CoordinatorMachine::forget_oldest() {
  by_id_[idle_.front().standing ? 1 : 0].erase(idle_.front().id);
  idle_.pop_front();
}

/// Closes the claims whose deadline passed a lease ago, in case their Outcome never comes.
void CoordinatorMachine::drop_lapsed(Member& member) {
  member.next_lapse = Time::max();
  for (auto it = member.pending.begin(); it != member.pending.end();) {
    const auto [claim, request] = *it++;
    Entry& entry = *request->find(member.node->id, claim);
    const Time lapse = std::max(entry.deadline, request->extended_until) + member.grace;
    if (lapse > now_) {
      member.next_lapse = std::min(member.next_lapse, lapse);
      continue;
    }
    close_failed(*request, entry,
                 {ErrorCode::kTimeout, member.node->name + " passed its deadline without a word"});
    refile(request);
  }
}

Time CoordinatorMachine::next_timer() const {
  const Time lease = timers_.empty() ? Time::max() : timers_.begin()->first;
  return idle_.empty() ? lease : std::min(lease, idle_.front().touched + kMemory);
}

void CoordinatorMachine::send(LinkId link, Message message) {
  if (const auto it = members_.find(link); it != members_.end()) it->second.lease.spoke(now_);
  deliveries_.push_back({link, std::move(message)});
}

// ---- Claims ----

void CoordinatorMachine::on_claim(LinkId link, Member& member, const Claim& claim) {
  if (!plays(member.node->shard.role, claim.role)) return;
  if (const auto known = member.pending.find(claim.claim); known != member.pending.end()) {
    Request& request = *known->second;
    if (request.standing) on_change(request, *request.find(member.node->id, claim.claim), claim);
    return;
  }
  if (pending_claims_ == kMaxPendingClaims) {
    const std::string why = fmt::format(
        "the coordinator has reached its limit of {} pending claims", kMaxPendingClaims);
    return refuse(link, claim, {ErrorCode::kRefused, why});
  }

  const auto request = find_or_add(claim.request, claim.standing);
  const bool seen = request->find(member.node->id, claim.claim) != nullptr;
  if (const std::optional<Failure> rival =
          seen ? std::nullopt : find_rival(*request, *member.node, claim.role)) {
    refuse(link, claim, *rival);
  } else if (request->failure) {
    if (!seen) ++outcomes_.at(number(request->failure->code));
    send(link, Fail{claim.claim, *request->failure, request->lost});
  } else if (!seen) {
    member.pending.emplace(claim.claim, request);
    ++pending_claims_;
    if (request->extended_until > now_) {
      send(link, Extend{request->id, request->extended_until - now_});
    }
    const Time deadline = now_ + claim.timeout;
    member.next_lapse = std::min(member.next_lapse, deadline + member.grace);
    request->entries.push_back({member.node,
                                claim.claim,
                                link,
                                Entry::State::kWaiting,
                                claim.wants,
                                {},
                                deadline,
                                claim.role,
                                claim.origin});
    if (!request->standing) match(*request, request->entries.back());
  }
  refile(request);
}

/// The claim gets no entry, so its Outcome will not be counted.
void CoordinatorMachine::refuse(LinkId link, const Claim& claim, const Failure& failure) {
  const std::string& instance = members_.at(link).node->shard.instance;
  ++outcomes_.at(number(failure.code));
  pairs_.add_failure(claim.role == Role::kSender
                         ? PairTotals::Names{instance, {}}
                         : PairTotals::Names{claim.origin.instance, instance},
                     failure, now_);
  send(link, Fail{claim.claim, failure, {}});
}

std::optional<Failure> CoordinatorMachine::find_rival(const Request& request, const Identity& node,
                                                      Role role) const {
  const char* const verb = role == Role::kSender ? "offered" : "reserved";
  for (const Entry& entry : request.entries) {
    const Shard& other = entry.node->shard;
    if (entry.role != role) continue;
    // One node's claims for an id come one after another, though word of them may not.
    if (request.standing && (role == Role::kReceiver || other.instance != node.shard.instance ||
                             entry.node->id == node.id))
      continue;
    if (other.instance != node.shard.instance) {
      return Failure{ErrorCode::kDuplicate,
                     fmt::format("the id is already {} by {}, which is another instance than {}",
                                 verb, entry.node->name, node.name)};
    }
    if (other.tp_size == node.shard.tp_size && other.cp_size == node.shard.cp_size &&
        overlap(other, node.shard)) {
      if (entry.node->id != node.id && links_.contains(entry.node->id)) {
        return Failure{
            ErrorCode::kDuplicate,
            fmt::format("two running ranks are both {}; give each rank of an instance "
                        "its own tp_rank, cp_rank or layers, and each instance its own name",
                        node.name)};
      }
      return Failure{ErrorCode::kDuplicate,
                     fmt::format("the id was {} by {} before; a retry needs a new id", verb,
                                 entry.node->name)};
    }
  }
  return std::nullopt;
}

void CoordinatorMachine::match(Request& request, Entry& entry) {
  if (const auto failure =
          find_rank_mismatch(request.first(entry.role)->node->shard, entry.node->shard))
    return fail(request, *failure);

  // Look for a mismatch with all before pairing with any, so that one leaves every pool untouched.
  std::vector<std::pair<Entry*, Entry*>> pairs;
  for (Entry& other : request.entries) {
    if (other.role == entry.role) continue;
    const auto both =
        entry.role == Role::kSender ? std::pair(&entry, &other) : std::pair(&other, &entry);
    const std::string& named = both.second->origin.instance;
    if (!named.empty() && named != both.first->node->shard.instance) {
      send(both.second->link,
           Fail{both.second->claim,
                {ErrorCode::kDuplicate,
                 fmt::format("the id is offered by {}, which is another instance than {}",
                             both.first->node->name, quote(named))},
                {}});
      continue;
    }
    if (const auto failure = find_mismatch(both.first->node->shard, both.second->node->shard)) {
      return fail(request, *failure);
    }
    pairs.push_back(both);
  }

  for (const auto& [sender, receiver] : pairs) {
    if (!sender->pending()) continue;
    if (share_data(sender->node->shard, receiver->node->shard)) {
      if (!receiver->pending()) continue;
      sender->state = receiver->state = Entry::State::kPaired;
      pair(*receiver, *sender->node, sender->claim);
    } else if (sender->state == Entry::State::kWaiting &&
               receiver == request.first(Role::kReceiver) &&
               !is_needed(sender->node->shard, receiver->node->shard.tp_size)) {
      // What one of several cp_ranks skips, another may want.
      const bool speaks_for_all = receiver->node->shard.cp_size == 1;
      send(sender->link,
           Unneeded{sender->claim, speaks_for_all ? receiver->wants : std::vector<Want>()});
    }
  }
  if (entry.role == Role::kReceiver && !entry.origin.instance.empty()) introduce(request, entry);
}

void CoordinatorMachine::pair(const Entry& receiver, const Identity& sender, ClaimId offer) {
  send(receiver.link, Pair{receiver.claim,
                           {sender.id, offer},
                           sender.address,
                           receiver.origin.round,
                           sender.shard.instance});
}

/// Tells a receiver where the ranks are that it has named, and that have yet to offer.
void CoordinatorMachine::introduce(const Request& request, const Entry& receiver) {
  const std::string& named = receiver.origin.instance;
  if (const Entry* const offer = request.first(Role::kSender);
      offer != nullptr && offer->node->shard.instance != named)
    return;
  for (auto it = by_instance_.lower_bound({named, {}});
       it != by_instance_.end() && it->first == named; ++it) {
    const std::shared_ptr<const Identity>& node = members_.at(it->second).node;
    if (plays(node->shard.role, Role::kSender) &&
        std::ranges::count(request.entries, node, &Entry::node) == 0 &&
        (find_mismatch(node->shard, receiver.node->shard) ||
         share_data(node->shard, receiver.node->shard))) {
      pair(receiver, *node, kUnknownClaim);
    }
  }
}

void CoordinatorMachine::on_hold(Member& member, const Hold& hold) {
  const auto it = member.pending.find(hold.claim);
  if (it == member.pending.end() || member.node->shard.find(hold.pages.group) == nullptr) return;
  Entry& entry = *it->second->find(member.node->id, hold.claim);
  if (entry.page_count() + hold.pages.pages.size() > kMaxTokens) return;

  const auto list =
      std::find_if(entry.pages.begin(), entry.pages.end(),
                   [&](const PageList& known) { return known.group == hold.pages.group; });
  if (list == entry.pages.end()) {
    entry.pages.push_back(hold.pages);
  } else {
    list->pages.insert(list->pages.end(), hold.pages.pages.begin(), hold.pages.pages.end());
  }
}

void CoordinatorMachine::on_outcome(Member& member, const Outcome& outcome) {
  const auto it = member.pending.find(outcome.claim);
  if (it == member.pending.end()) return;
  const Requests::iterator request = it->second;
  Entry& entry = *request->find(member.node->id, outcome.claim);
  count_outcome(*request, entry, outcome);
  if (request->standing || (outcome.failure && outcome.failure->code == ErrorCode::kDuplicate)) {
    withdraw(*request,
             entry);  // of a duplicate, a peer knew of an earlier claim that this table did not
  } else if (!outcome.failure) {
    close_entry(entry, Entry::State::kDone);
    keep_owned_pages(*request, entry);
  } else {
    close_failed(*request, entry, *outcome.failure);
  }
  refile(request);
}

void CoordinatorMachine::on_cancel(const Member& member, const Cancel& cancel) {
  const auto request = find_or_add(cancel.request);
  const bool ours = std::ranges::any_of(std::array{Role::kSender, Role::kReceiver}, [&](Role role) {
    const Entry* const holder = request->first(role);
    return plays(cancel.role, role) &&
           (holder == nullptr || holder->node->shard.instance == member.node->shard.instance);
  });
  // That no claim is pending does not mean that all ranks have come; this one, at least, must have.
  const bool over =
      !request->active &&
      std::any_of(request->entries.begin(), request->entries.end(), [&](const Entry& entry) {
        return entry.node->id == member.node->id && entry.state == Entry::State::kDone;
      });
  if (ours && !over) fail(*request, cancel.failure);
  refile(request);
}

void CoordinatorMachine::on_extend(const Member& member, const Extend& extend) {
  const auto request = find_or_add(extend.request);
  request->extended_until = std::max(request->extended_until, now_ + extend.duration);
  for (const Entry& entry : request->entries) {
    if (entry.pending() && entry.node != member.node) send(entry.link, extend);
  }
  refile(request);
}

void CoordinatorMachine::fail(Request& request, const Failure& failure,
                              std::optional<NodeId> lost) {
  // Ranks may outlive the loss of a node that they can still reach, so a later cause is passed on.
  if (request.failure && !request.lost) return;
  if (!request.failure) count_failure(request, failure);
  request.failure = failure;
  request.lost = lost;
  for (const Entry& entry : request.entries) {
    if (entry.pending()) send(entry.link, Fail{entry.claim, failure, lost});
  }
}

void CoordinatorMachine::close_failed(Request& request, Entry& entry, const Failure& failure,
                                      std::optional<NodeId> lost) {
  if (request.standing) return withdraw(request, entry);
  close_entry(entry, Entry::State::kFailed);
  fail(request, failure, lost);
}

void CoordinatorMachine::close_entry(Entry& entry, Entry::State state) {
  KVFERRY_ASSERT(entry.pending());
  members_.at(entry.link).pending.erase(entry.claim);
  --pending_claims_;
  entry.state = state;
  if (state != Entry::State::kDone || entry.role == Role::kSender)
    entry.pages = std::vector<PageList>();
}

void CoordinatorMachine::withdraw(Request& request, Entry& entry) {
  close_entry(entry, Entry::State::kFailed);
  request.entries.erase(request.entries.begin() + (&entry - request.entries.data()));
}

// ---- Requests ----

CoordinatorMachine::Entry* CoordinatorMachine::Request::find(NodeId node, ClaimId claim) {
  const auto it = std::find_if(entries.begin(), entries.end(), [&](const Entry& entry) {
    return entry.node->id == node && entry.claim == claim;
  });
  return it == entries.end() ? nullptr : &*it;
}

const CoordinatorMachine::Entry* CoordinatorMachine::Request::first(Role role) const {
  const auto it = std::find_if(entries.begin(), entries.end(),
                               [&](const Entry& entry) { return entry.role == role; });
  return it == entries.end() ? nullptr : &*it;
}

size_t CoordinatorMachine::Entry::page_count() const {
  size_t count = 0;
  for (const PageList& list : pages) count += list.pages.size();
  return count;
}

CoordinatorMachine::Requests::iterator CoordinatorMachine::find_or_add(const std::string& id,
                                                                       bool standing) {
  auto& by_id = by_id_[standing ? 1 : 0];
  if (const auto it = by_id.find(id); it != by_id.end()) return it->second;
  const auto request =
      idle_.insert(idle_.end(), Request{id, now_, now_, now_, {}, {}, {}, false, standing});
  by_id.emplace(request->id, request);
  return request;
}

/// Moves a request that has just changed to the end of the list in which it now belongs.
void CoordinatorMachine::refile(Requests::iterator request) {
  if (request->standing) assign_takers(*request);
  const bool active = std::any_of(request->entries.begin(), request->entries.end(),
                                  [](const Entry& entry) { return entry.pending(); });
  Requests& list = active ? active_ : idle_;
  list.splice(list.end(), request->active ? active_ : idle_, request);
  request->active = active;
  request->touched = now_;
  if (idle_.size() > kMaxRemembered) forget_oldest();
}

void CoordinatorMachine::keep_owned_pages(const Request& request, const Entry& entry) {
  if (entry.pages.empty()) return;
  owned_pages_ += owned_.emplace_back(request.id, entry.page_count()).second;
  while (owned_.size() > 1 && (owned_pages_ > kMaxOwnedPages || owned_.size() > kMaxRemembered)) {
    if (const auto it = by_id_[0].find(owned_.front().first); it != by_id_[0].end()) {
      for (Entry& old : it->second->entries) {
        if (!old.pending()) old.pages = std::vector<PageList>();
      }
    }
    owned_pages_ -= owned_.front().second;
    owned_.pop_front();
  }
}

}  // namespace kvferry::core
