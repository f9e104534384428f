// Which holder of a standing offer each of its takers reads from.

#include <algorithm>
#include <tuple>

#include "core/protocol/coordinator_machine.h"
#include "core/protocol/mismatch.h"

namespace kvferry::core {

/// The instances that publish one id, and how many takers each of their ranks has.
class CoordinatorMachine::Holders {
 public:
  using Ranks = std::vector<const Entry*>;

  struct Choice {
    Ranks ranks = {};
    /// The takers of the busiest of them.
    int load = 0;
    /// Why none will do, unless one that would may be on its way.
    std::optional<Failure> failure = {};
  };

  explicit Holders(const Request& request) {
    for (const Entry& entry : request.entries) {
      if (entry.role == Role::kSender) instances_[entry.node->shard.instance].push_back(&entry);
    }
  }

  /// The ranks of its holder that a taker reads from.
  Ranks sources_of(const Entry& taker) const {
    const auto it = instances_.find(taker.origin.instance);
    return it == instances_.end() ? Ranks() : sharing(it->second, taker);
  }

  /// Returns how many came before on the busiest.
  int add_load(const Ranks& ranks, int change) {
    const int before = load_of(ranks);
    for (const Entry* const rank : ranks) loads_[rank] += change;
    has_idle_.clear();
    return before;
  }

  /// Whether an instance has no taker on the ranks that this one would read from. A crowd of takers
  /// has few shapes, so the holders are not searched for each.
  bool has_idle(const Entry& taker) {
    const Shard& shard = taker.node->shard;
    const auto [known, fresh] =
        has_idle_.try_emplace({shard.tp_rank, shard.tp_size, shard.layers().to_string()});
    if (fresh) {
      known->second = std::ranges::any_of(instances_, [&](const auto& instance) {
        const Ranks ranks = sharing(instance.second, taker);
        return !ranks.empty() && load_of(ranks) == 0;
      });
    }
    return known->second;
  }

  /// The least loaded that suits, if its load is less than `limit`. Equal ones take turns.
  Choice choose(const Entry& taker, int limit, uint64_t turn) {
    std::vector<Choice> best;
    std::optional<Failure> failure;
    if (!taker.origin.shunned.empty()) failure = {ErrorCode::kPeerLost, "no other holder is left"};
    bool incomplete = false;
    for (const auto& [name, all] : instances_) {
      if (name == taker.node->shard.instance || std::ranges::count(taker.origin.shunned, name) > 0)
        continue;
      Ranks ranks = sharing(all, taker);
      const int load = load_of(ranks);
      if (load >= limit) continue;
      if (auto mismatch = find_unfit(all, taker)) {
        if (!failure) failure = std::move(mismatch);
      } else if (!covers(ranks, taker.node->shard)) {
        incomplete = true;
      } else {
        if (!best.empty() && load < best.front().load) best.clear();
        best.push_back({std::move(ranks), load});
        limit = load + 1;
      }
    }
    if (!best.empty()) return best[turn % best.size()];
    return {.failure = incomplete ? std::nullopt : failure};
  }

 private:
  static Ranks sharing(Ranks ranks, const Entry& taker) {
    std::erase_if(ranks, [&](const Entry* rank) {
      return !share_data(rank->node->shard, taker.node->shard);
    });
    return ranks;
  }

  static std::optional<Failure> find_unfit(const Ranks& ranks, const Entry& taker) {
    const Shard& wants = taker.node->shard;
    for (const Entry* const rank : ranks) {
      const Shard& holds = rank->node->shard;
      if (auto failure = find_rank_mismatch(ranks.front()->node->shard, holds)) return failure;
      if (auto failure = find_mismatch(holds, wants)) return failure;
      if (auto failure = find_prefix_mismatch(holds, rank->wants, wants, taker.wants))
        return failure;
    }
    return std::nullopt;
  }

  static bool covers(const Ranks& ranks, const Shard& taker) {
    int64_t shares = 0;
    for (const Entry* const rank : ranks)
      shares += share_of(taker, Role::kReceiver, rank->node->shard);
    return !ranks.empty() &&
           shares == total_shares(taker, Role::kReceiver, ranks.front()->node->shard);
  }

  int load_of(const Ranks& ranks) {
    int load = 0;
    for (const Entry* const rank : ranks) load = std::max(load, loads_[rank]);
    return load;
  }

  std::map<std::string_view, Ranks> instances_;
  std::map<const Entry*, int> loads_;
  std::map<std::tuple<int32_t, int32_t, std::string>, bool> has_idle_;
};

void CoordinatorMachine::on_change(Request& request, Entry& entry, const Claim& claim) {
  entry.deadline = std::max(entry.deadline, now_ + claim.timeout);
  if (claim.origin.shunned.size() <= entry.origin.shunned.size()) return;
  entry.origin = {"", std::max(claim.origin.round, entry.origin.round), claim.origin.shunned};
  entry.state = Entry::State::kWaiting;
  assign_takers(request);
}

/// A taker that waits behind others moves to a holder that has none.
void CoordinatorMachine::assign_takers(Request& request) {
  Holders holders(request);
  std::vector<std::pair<Entry*, int>> takers;  // with those ahead of each
  for (Entry& entry : request.entries) {
    if (entry.role == Role::kSender) continue;
    const bool assigned = !entry.origin.instance.empty();
    if (assigned) entry.state = Entry::State::kPaired;
    takers.emplace_back(&entry,
                        assigned ? holders.add_load(holders.sources_of(entry), 1) : INT32_MAX);
  }
  for (const auto& [taker, ahead] : takers) {
    const bool assigned = taker->state == Entry::State::kPaired;
    if (assigned && (ahead == 0 || !holders.has_idle(*taker))) continue;
    const Holders::Choice choice = holders.choose(*taker, assigned ? 1 : INT32_MAX, request.turns);
    if (choice.ranks.empty()) {
      if (!assigned && choice.failure) send(taker->link, Fail{taker->claim, *choice.failure, {}});
      continue;
    }
    ++request.turns;
    holders.add_load(holders.sources_of(*taker), -1);
    holders.add_load(choice.ranks, 1);
    taker->origin.instance = choice.ranks.front()->node->shard.instance;
    ++taker->origin.round;
    taker->state = Entry::State::kPaired;
    for (const Entry* const rank : choice.ranks) pair(*taker, *rank->node, rank->claim);
  }
}

}  // namespace kvferry::core
