#include "fleet/chaos.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>
#include <stdexcept>

#include "coordinator/query.h"
#include "fleet/traffic.h"
#include "support/random.h"

namespace kvferry::test {
namespace {

/// For what settles late: the ended ids that a node remembers, and buffers touched for the first
/// time.
constexpr int64_t kMemorySlackKib = kKeepsFreedMemory ? INT32_MAX : 32 << 10;

struct Fault {
  enum class Kind : uint8_t { kKill, kClose, kFreeze, kCutOff, kSeparate };
  enum class Phase : uint8_t { kAhead, kStruck, kHealed };

  Kind kind{};
  Hosts hosts;
  /// It strikes when this many requests have started.
  int64_t trigger = 0;
  Seconds duration{};
  Phase phase = Phase::kAhead;
  Clock::time_point end = {};
};

constexpr std::array kFaultNames{"kills", "closes", "freezes", "hosts cut off", "pairs separated"};

Setup setup_of(int host, const ChaosSettings& settings) {
  if (host == kCoordinator) return {.duty = Duty::kCoordinator, .instance = {"coordinator"}};
  constexpr std::array<Memory, kNodes> kMemories{
      {{Order::kNhd, 16}, {Order::kPacked, 16}, {Order::kHnd, 16}, {Order::kPageFirst, 8}}};
  const bool prefill = host < kDecode0;
  Setup setup{.duty = prefill ? Duty::kPrefill : Duty::kDecode,
              .instance = instance_of(host, settings),
              .lease = settings.lease,
              // Chunks of about a page, so that most transfers have several.
              .staging_bytes = 16 * (16 * kLayers * 2 * kHeads * settings.head_bytes + 4096),
              .head_bytes = settings.head_bytes,
              .rank = {.tp_rank = host % settings.tp_size,
                       .tp_size = settings.tp_size,
                       .cp_rank = host % settings.cp_size,
                       .cp_size = settings.cp_size},
              .memory = kMemories[host],
              .converts = converts(host, settings),
              .coded = settings.coded};
  setup.memory.num_pages = kWindow * kMostTokens / setup.memory.page_size;
  return setup;
}

class Chaos {
 public:
  explicit Chaos(const ChaosSettings& settings)
      : settings_(settings),
        random_(settings.seed),
        network_(kHosts, settings.network),
        token_(network_.has_namespaces() ? "chaos-" + std::to_string(random_.next()) : ""),
        traffic_(settings, members_) {
    for (int host = 0; host < kHosts; ++host) {
      Setup setup = setup_of(host, settings);
      setup.coordinators = network_.address(kCoordinator);
      setup.token = token_;
      members_.emplace_back(setup, network_, host, settings.path);
    }
    for (Member& member : members_) member.await(Event::Kind::kReady);
  }

  void run() {
    const Clock::time_point start = Clock::now();
    traffic_.await_recovery();
    while (traffic_.started() < settings_.transfers) {
      run_round(std::min<int64_t>(settings_.transfers_per_round,
                                  settings_.transfers - traffic_.started()));
      traffic_.await_recovery();
      audit();
    }
    fmt::print("{} transfers in {:.1f} s, {}\nfaults: {}\n", traffic_.started(),
               Seconds(Clock::now() - start).count(),
               network_.has_namespaces() ? "in network namespaces" : "on loopback",
               list_counts(struck_));
    traffic_.conclude();
    for (const auto& [host, history] : usage_) require_flat(members_[host].name(), history);
    for (Member& member : members_) member.close();
  }

 private:
  /// From a shuffled deck, so that even a short run has every kind.
  Fault draw_fault() {
    using Kind = Fault::Kind;
    if (deck_.empty()) {
      const auto one_of = [&](std::initializer_list<int> hosts) {
        return Hosts().set(random_.pick(hosts));
      };
      const std::initializer_list<int> any{kPrefill0, kPrefill1, kDecode0, kDecode1, kCoordinator};
      deck_ = {{Kind::kKill, one_of({kPrefill1})},
               {Kind::kKill, one_of({kDecode1})},
               {Kind::kKill, one_of({kCoordinator})},
               {Kind::kClose, one_of({kPrefill1, kDecode1})},
               {Kind::kFreeze, one_of({kPrefill0, kPrefill1})},
               {Kind::kFreeze, one_of({kDecode0, kDecode1, kCoordinator})}};
      if (network_.has_namespaces()) {
        deck_.push_back({Kind::kCutOff, one_of(any)});
        deck_.push_back({Kind::kSeparate, one_of({kPrefill0, kPrefill1}) |
                                              one_of({kDecode0, kDecode1, kCoordinator})});
      }
      random_.shuffle(deck_);
    }
    Fault fault = deck_.back();
    deck_.pop_back();
    // Most end well within the lease or well after it; some race it.
    fault.duration = settings_.lease * random_.pick({0.0, 0.2, 0.9, 1.0, 1.1, 1.6});
    return fault;
  }

  void run_round(int64_t transfers) {
    const int64_t first = traffic_.started();
    std::vector<Fault> faults{draw_fault()};
    if (!deck_.empty() && (deck_.back().hosts & faults[0].hosts).none() && random_.percent(50)) {
      faults.push_back(draw_fault());
    }
    for (Fault& fault : faults) fault.trigger = first + transfers * random_.between(20, 50) / 100;

    while (!faults.empty()) {
      // The last quarter is kept for the time just after the faults.
      traffic_.start_some(first + transfers * 3 / 4);
      Clock::time_point wake = in(settings_.lease);
      for (Fault& fault : faults) {
        if (fault.phase == Fault::Phase::kAhead && traffic_.started() >= fault.trigger)
          strike(fault);
        if (fault.phase != Fault::Phase::kStruck) continue;
        wake = std::min(wake, fault.end);
        if (Clock::now() >= fault.end) heal(fault);
      }
      std::erase_if(faults,
                    [](const Fault& fault) { return fault.phase == Fault::Phase::kHealed; });
      traffic_.listen(wake);
    }
    for (traffic_.start_some(first + transfers); traffic_.started() < first + transfers;
         traffic_.start_some(first + transfers)) {
      traffic_.listen(in(settings_.lease));
    }
    traffic_.drain();
  }

  void strike(Fault& fault) {
    const char* const name = kFaultNames[static_cast<size_t>(fault.kind)];
    ++struck_[name];
    traffic_.excuse(fault.hosts);
    for (int host = 0; host < kHosts; ++host) {
      if (!fault.hosts[host]) continue;
      if (settings_.verbose) {
        fmt::print("at {}: {}: {}, for {:g} s\n", traffic_.started(), name, members_[host].name(),
                   fault.duration.count());
      }
      set_fault(fault.kind, host, true);
    }
    fault.phase = Fault::Phase::kStruck;
    fault.end = in(fault.duration);
  }

  void heal(Fault& fault) {
    for (int host = 0; host < kHosts; ++host) {
      if (fault.hosts[host]) set_fault(fault.kind, host, false);
    }
    fault.phase = Fault::Phase::kHealed;
  }

  void set_fault(Fault::Kind kind, int host, bool on) {
    Member& member = members_[host];
    switch (kind) {
      case Fault::Kind::kKill:
      case Fault::Kind::kClose:
        if (!on) return member.start();
        kind == Fault::Kind::kKill ? member.kill() : member.close(settings_.lease / 100);
        return traffic_.forget(host);
      case Fault::Kind::kFreeze: return on ? member.process().freeze() : member.process().thaw();
      case Fault::Kind::kCutOff: return network_.set_cut_off(host, on);
      case Fault::Kind::kSeparate: return network_.set_isolated(host, on);
    }
  }

  void audit() {
    for (int host = 0; host < kNodes; ++host) members_[host].audit();
    if (!eventually([this] { return coordinator_holds_nothing(); })) {
      throw std::runtime_error("the coordinator keeps a claim or a node that has gone");
    }
    for (const int host : {kPrefill0, kDecode0}) {
      const Usage usage = usage_[host].emplace_back(members_[host].process().usage());
      if (!settings_.verbose) continue;
      fmt::print("  {}: {} KiB, {} threads, {} descriptors\n", members_[host].name(),
                 usage.resident_kib, usage.threads, usage.descriptors);
    }
  }

  bool coordinator_holds_nothing() const {
    core::Status status;
    network_.visit(kCoordinator, [&] {
      status =
          coordinator::query_status(network_.address(kCoordinator), {"none"}, kPatience, token_);
    });
    return status.nodes.size() == kNodes &&
           std::ranges::all_of(status.nodes, [](const core::NodeStatus& node) {
             return node.pending_claims == 0 && node.held_pages == 0;
           });
  }

  /// Links that are still closing raise single samples, while a leak raises all the later ones.
  static void require_flat(const std::string& name, std::span<const Usage> history) {
    const size_t quarter = (history.size() + 3) / 4;
    const auto compare = [&](int64_t Usage::*field, const char* unit, int64_t slack) {
      const int64_t early = std::ranges::max(history.first(quarter), {}, field).*field;
      const int64_t late = std::ranges::min(history.last(quarter), {}, field).*field;
      const std::string change = fmt::format("{} to {} {}", early, late, unit);
      if (late > early + slack) throw std::runtime_error(name + " grew from " + change);
      return change;
    };
    fmt::print("{}: {}, {}, {}\n", name, compare(&Usage::resident_kib, "KiB", kMemorySlackKib),
               compare(&Usage::threads, "threads", 0),
               compare(&Usage::descriptors, "descriptors", 4));
  }

  const ChaosSettings& settings_;
  Random random_;
  Network network_;
  std::string token_;
  std::deque<Member> members_;  // by host
  Traffic traffic_;
  std::vector<Fault> deck_;
  std::map<std::string, int64_t> struck_;
  std::map<int, std::vector<Usage>> usage_;  // by host, one for each round
};

}  // namespace

void run_chaos(const ChaosSettings& settings) { Chaos(settings).run(); }

}  // namespace kvferry::test
