#include "sim/scenario.h"

#include <algorithm>

#include "support/shards.h"

namespace kvferry::sim {
namespace {

/// Long enough to sit out every stalled neighbour and a lost coordinator.
constexpr Duration kAmpleTimeout = 20 * kLease;

test::Model draw_small_model(Random& random) {
  test::Model model{random.between(1, kMostLayers), {}};
  const auto add_group = [&](const char* name, const std::vector<int>& layers) {
    test::ModelGroup group{name, {}};
    for (const char* const part : {"k", "v"}) {
      // Two to sixteen heads fill the smallest chunk.
      group.parts.push_back(
          {part, "bfloat16", random.pick({256, 600, 2048}), random.between(1, kMostHeads), layers});
      if (random.percent(50)) break;
    }
    model.groups.push_back(std::move(group));
  };
  add_group("full", test::numbers(0, model.total_layers));
  if (random.percent(20)) add_group("state", {random.between(0, model.total_layers - 1)});
  return model;
}

void add_instance(Scenario& scenario, Random& random, Role role, int instance, bool on_gpu) {
  const test::CaseLimits limits{.tp_size = random.pick({1, 2, 3}), .stages = 2};
  const int cp_size = limits.tp_size < 3 ? random.pick({1, 1, 1, 2, 3}) : 1;
  std::vector<test::Rank> ranks;
  for (test::Rank rank : test::draw_ranks(random, scenario.model.total_layers, limits)) {
    for (rank.cp_size = cp_size; rank.cp_rank < cp_size; ++rank.cp_rank) ranks.push_back(rank);
  }
  const bool fp8 = scenario.converts && random.percent(50);
  for (const test::Rank& rank : ranks) {
    Station station{instance, rank, {}, {}};
    for (int total = 1; total <= kMostHeads; ++total) station.heads[total] = rank.heads(total);
    core::Hello& hello = station.config.hello;
    hello.shard = test::shard_of(scenario.model, rank, role, "i" + std::to_string(instance));
    hello.shard.converts = scenario.converts;
    hello.lease = kLease;
    hello.address = std::to_string(scenario.stations.size());
    for (core::GroupShape& group : hello.shard.groups) {
      group.on_gpu = on_gpu && (group.name == "full" || instance % 2 == 0 || random.percent(50));
      station.groups.push_back(group.name == "full" ? 0 : 1);
      station.config.page_sizes.push_back(4);
      std::vector<int64_t>& dense = station.config.dense_row_bytes.emplace_back();
      for (core::PartShape& part : group.parts) {
        if (fp8)
          part = {part.name,        "float8_e5m2", part.head_bytes / 2,
                  part.total_heads, part.layers,   {2}};
        dense.push_back(
            group.on_gpu ? 0 : part.head_bytes * std::ssize(station.heads[part.total_heads]));
      }
    }
    hello.checksum = scenario.checksum;
    for (const Transport& transport : scenario.transports) {
      hello.transports.push_back(transport.name);
      for (const core::Staging staging : core::kEveryStaging) {
        if (!transport.offers[staging]) continue;
        hello.chunk_bytes[staging] = random.pick({4096, 16384, 65536});
        station.config.buffers[staging] = random.pick({role == Role::kBoth ? 2 : 1, 2, 4, 8});
      }
    }
    station.config.patience = {kLease, kLease, kLease / 2, kLease / 16, kLease};
    scenario.stations.push_back(std::move(station));
  }
}

std::vector<Transport> draw_transports(Random& random, bool checksum) {
  std::vector<Transport> transports(random.pick({1, 2, 2, 3}));
  for (Transport& transport : transports) {
    const bool last = &transport == &transports.back();
    transport.name = last ? "last" : "t" + std::to_string(&transport - transports.data());
    for (const core::Staging staging : core::kEveryStaging) {
      transport.offers[staging] = staging == core::Staging::kHost || random.percent(50);
      transport.dead[staging] = !last && random.percent(10);
    }
    transport.offers[core::Staging::kNone] &= !checksum;
    transport.takes_pages = random.percent(40);
  }
  return transports;
}

Request draw_request(const Scenario& scenario, Random& random, const std::vector<Role>& roles) {
  Request request{"r" + std::to_string(scenario.requests.size()), up_to(random, 15ms),
                  kAmpleTimeout};
  const auto try_to_add = [&](Role role) {
    const int instance = random.between(0, static_cast<int>(roles.size()) - 1);
    return core::plays(roles[instance], role) && request.instances.emplace(instance, role).second;
  };
  for (const Role role : {Role::kSender, Role::kReceiver}) {
    while (!try_to_add(role)) continue;
  }
  request.standing = random.percent(25);
  request.names_sender = !request.standing && random.percent(35);
  if (request.standing) {
    for (const Role role : {Role::kSender, Role::kSender, Role::kReceiver, Role::kReceiver})
      try_to_add(role);
  } else if (random.percent(60) && try_to_add(random.pick({Role::kSender, Role::kReceiver}))) {
    request.promise = request.names_sender ? Promise::kNone : Promise::kOneWins;
  }
  for (const test::ModelGroup& group : scenario.model.groups) {
    const auto count =
        static_cast<int>(request.tokens.emplace_back(test::draw_tokens(random, 6)).fates.size());
    if (random.percent(50)) {
      request.pushes.push_back(
          {group.name, 0, count, test::numbers(0, scenario.model.total_layers)});
    } else {
      test::draw_pushes(random, group.name, count, scenario.model.total_layers, request.pushes);
    }
  }
  random.shuffle(request.pushes);
  request.adopts_count = !request.standing && random.percent(30);
  request.payload_later = !request.standing && random.percent(20);
  request.open_ended = !request.standing && random.percent(25);
  if (request.open_ended || (request.standing && request.tokens.size() == 1))
    request.extra_tokens = random.between(0, 3);
  request.finishes =
      request.payload_later || (request.open_ended && request.adopts_count) || random.percent(50);
  return request;
}

/// Each run has a few kinds of trouble, not a little of all, so that none hides another.
Weather draw_weather(Random& random) {
  Weather weather;
  if (random.percent(40)) weather.slow = random.pick({5, 30});
  if (random.percent(30)) weather.faulty = random.pick({3, 20});
  if (random.percent(55)) return weather;
  for (int* const chance :
       {&weather.lost, &weather.stuck, &weather.given_up, &weather.failed_copy}) {
    if (random.percent(25)) *chance = random.pick({1, 3, 10});
  }
  for (int* const chance : {&weather.repeated, &weather.overtaken, &weather.stray}) {
    if (random.percent(40)) *chance = random.pick({3, 10, 40});
  }
  return weather;
}

Fault draw_fault(const Scenario& scenario, Random& random) {
  using enum Fault::Kind;
  Fault fault;
  fault.kind = random.pick({kKill, kKill, kKill, kPowerLoss, kClose, kPause, kPartition, kCancel,
                            kCancel, kCancel, kExtend, kWrongPair});
  fault.request = random.between(0, static_cast<int>(scenario.requests.size()) - 1);
  fault.start = scenario.requests[fault.request].start + up_to(random, random.pick({6ms, 12ms}));
  if (scenario.requests[fault.request].standing) fault.start += kTakersLag;
  fault.length = up_to(random, random.pick<Duration>({2ms, kLease / 2, 2 * kLease}));
  if (fault.kind <= kPartition && fault.kind != kClose && random.percent(30)) return fault;
  do {
    fault.station = random.between(0, static_cast<int>(scenario.stations.size()) - 1);
  } while (!scenario.takes_part(*fault.station, fault.request) ||
           (fault.kind == kWrongPair && scenario.stations[*fault.station].role() == Role::kSender));
  return fault;
}

/// Every fetch is done if no harm comes to its takers, to the coordinator, or to one of its
/// holders.
Promise promise_to_takers(const Scenario& scenario, int request) {
  std::map<int, Role> unharmed = scenario.requests[request].instances;
  for (const Fault& fault : scenario.faults) {
    if (!fault.station) return Promise::kNone;
    if (fault.kind == Fault::Kind::kExtend || !scenario.takes_part(*fault.station, request))
      continue;
    if (scenario.role_in(*fault.station, request) == Role::kReceiver) return Promise::kNone;
    unharmed.erase(scenario.stations[*fault.station].instance);
  }
  return std::ranges::any_of(unharmed, [](const auto& one) { return one.second == Role::kSender; })
             ? Promise::kDone
             : Promise::kNone;
}

Promise promise_for(const Scenario& scenario, int request) {
  using enum Fault::Kind;
  Promise promise = scenario.requests[request].promise;
  if (!scenario.weather.harmless() || promise == Promise::kNone) return Promise::kNone;
  if (scenario.requests[request].standing) return promise_to_takers(scenario, request);
  for (const Fault& fault : scenario.faults) {
    if (fault.kind == kExtend) continue;
    if (fault.kind == kCancel) {
      if (fault.request != request) continue;
      // A rival's cancel is ignored or not, depending on who came first.
      if (promise == Promise::kOneWins) return Promise::kNone;
      promise = Promise::kPrompt;
    } else if (fault.station ? scenario.takes_part(*fault.station, request)
                             : fault.kind == kPartition) {
      return Promise::kNone;
    }
  }
  return scenario.forgetful && promise != Promise::kDone ? Promise::kNone : promise;
}

}  // namespace

bool Scenario::takes_part(int station, int request) const {
  return requests[request].instances.contains(stations[station].instance);
}

bool Scenario::holds(int station, int request, int token) const {
  const test::Rank& rank = stations[station].rank;
  const uint64_t lot =
      test::mix(requests[request].start.count() + int64_t{16} * stations[station].instance + token);
  // Some tokens are on every sending rank.
  return static_cast<int>(lot % rank.cp_size) == rank.cp_rank ||
         (lot % 7 == 0 && role_in(station, request) == Role::kSender);
}

Scenario draw_scenario(Random& random) {
  Scenario scenario;
  scenario.model = draw_small_model(random);
  scenario.checksum = random.percent(15);
  scenario.converts = random.percent(15);
  scenario.transports = draw_transports(random, scenario.checksum);

  std::vector roles(random.pick({2, 2, 3}), Role::kBoth);
  if (random.percent(65)) {
    roles.assign(random.pick({1, 1, 1, 2}), Role::kSender);
    roles.insert(roles.end(), random.pick({1, 1, 2}), Role::kReceiver);
  }
  for (int instance = 0; instance < std::ssize(roles); ++instance) {
    add_instance(scenario, random, roles[instance], instance, random.percent(70));
  }
  for (int count = random.between(1, 4); count > 0; --count) {
    scenario.requests.push_back(draw_request(scenario, random, roles));
  }

  scenario.weather = draw_weather(random);
  scenario.framed = random.percent(5);
  scenario.batching = random.pick({0, 0, 30});
  for (int count = random.pick({0, 1, 1, 2, 3, 5}); count > 0; --count) {
    if (!scenario.faults.emplace_back(draw_fault(scenario, random)).station)
      scenario.forgetful = true;
  }
  for (int index = 0; index < std::ssize(scenario.requests); ++index) {
    Request& request = scenario.requests[index];
    request.promise = promise_for(scenario, index);
    if (request.promise == Promise::kNone)
      request.timeout = 3ms + up_to(random, 2 * kLease) + (request.standing ? kTakersLag : 0ms);
  }
  return scenario;
}

}  // namespace kvferry::sim
