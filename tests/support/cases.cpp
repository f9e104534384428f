#include "support/cases.h"

#include <fmt/core.h>

#include <algorithm>

namespace kvferry::test {
namespace {

/// The lengths of at most `most` runs that add up to `total`.
std::vector<int> draw_split(Random& random, int total, int most) {
  std::vector<int> lengths;
  for (int runs = random.between(1, std::max(1, std::min(most, total))); runs > 1; --runs) {
    total -= lengths.emplace_back(random.between(1, total - runs + 1));
  }
  lengths.push_back(total);
  random.shuffle(lengths);
  return lengths;
}

std::vector<int> draw_some(Random& random, std::vector<int> layers) {
  random.shuffle(layers);
  layers.resize(random.between(1, static_cast<int>(layers.size())));
  std::sort(layers.begin(), layers.end());
  return layers;
}

std::vector<ModelPart> draw_parts(Random& random, const std::vector<int>& layers) {
  const int heads = random.pick({1, 2, 3, 4, 6, 8, 12});
  const int64_t bytes = random.pick({1, 2, 6, 16, 32, 66, 128});
  switch (random.between(0, 5)) {
    case 0: return {{"latent", "bfloat16", 72, 1, layers}};
    case 1:  // sparse attention, whose indexer is in some layers only
      return {{"nope", "bfloat16", 64, 1, layers},
              {"rope", "bfloat16", 8, 1, layers},
              {"indexer", "uint8", 33, 1, draw_some(random, layers)}};
    case 2:  // FP8, with one scale by head and one by token
      return {{"k", "float8_e4m3fn", bytes, heads, layers},
              {"v", "float8_e4m3fn", bytes, heads, layers},
              {"k_scale", "float32", 4, heads, layers},
              {"v_scale", "float32", 4, 1, layers}};
    case 3:  // Mamba, whose parts are sharded differently
      return {{"ssm", "float32", bytes * 4, heads, layers},
              {"conv", "bfloat16", 12, random.pick({1, 2, 5, 16}), layers}};
    default:
      return {{"k", "bfloat16", bytes, heads, layers},
              {"v", "bfloat16", random.percent(25) ? 24 : bytes, heads, layers}};
  }
}

Side draw_side(Random& random, int total_layers, const CaseLimits& limits) {
  Side side{draw_ranks(random, total_layers, limits), {}};
  side.memory.order = kEveryOrder[random.between(0, std::ssize(kEveryOrder) - 1)];
  side.memory.page_size = random.pick({1, 1, 2, 3, 8, 16});
  side.memory.num_pages = std::max(limits.tokens, 2) / side.memory.page_size + 3;
  side.memory.padding_bytes = random.pick({0, 0, 0, 1, 4, 16});
  return side;
}

template <typename Drop>
SlotLists without(const Case& drawn, SlotLists slots, Drop drop) {
  for (auto& [group, list] : slots) {
    const Tokens& tokens = drawn.tokens.at(group);
    for (int token = 0; token < std::ssize(list); ++token) {
      if (drop(tokens.fates[token], token < tokens.skip_tokens)) list[token] = -1;
    }
  }
  return slots;
}

std::string to_string(const Side& side) {
  std::string text = fmt::format("TP{}, stages from layer", side.ranks.front().tp_size);
  for (const Rank& rank : side.ranks) {
    if (rank.tp_rank == 0) text += fmt::format(" {}", rank.first_layer);
  }
  return text + ", " + to_string(side.memory);
}

}  // namespace

std::map<std::string, int64_t> Case::num_tokens(const TestPool& pool) const {
  std::map<std::string, int64_t> counts;
  for (const auto& [group, cache] : pool.caches()) {
    counts[group] = std::ssize(tokens.at(group).fates);
  }
  return counts;
}

std::map<std::string, int64_t> Case::skip_tokens(const TestPool& pool) const {
  std::map<std::string, int64_t> counts;
  for (const auto& [group, cache] : pool.caches()) counts[group] = tokens.at(group).skip_tokens;
  return counts;
}

SlotLists Case::offered(SlotLists slots) const {
  return without(*this, std::move(slots), [](Fate fate, bool) { return fate == Fate::kAbsent; });
}

SlotLists Case::reserved(SlotLists slots) const {
  return without(*this, std::move(slots),
                 [](Fate fate, bool skipped) { return fate != Fate::kWanted && !skipped; });
}

SlotLists Case::wanted(SlotLists slots) const {
  return without(*this, std::move(slots), [](Fate fate, bool) { return fate != Fate::kWanted; });
}

Model draw_model(Random& random, int most_layers) {
  Model model{random.between(1, most_layers), {}};
  const std::vector<int> all = numbers(0, model.total_layers);
  if (random.percent(65)) {
    model.groups.push_back({"kv", draw_parts(random, all)});
    return model;
  }
  // Each layer is in one group, as in a hybrid model, and some are in one more.
  std::vector<int> layers = all;
  random.shuffle(layers);
  auto next = layers.begin();
  for (const int count : draw_split(random, model.total_layers, 3)) {
    std::vector<int> some(next, next + count);
    std::sort(some.begin(), some.end());
    next += count;
    constexpr const char* kNames[] = {"window", "full", "state"};
    model.groups.push_back({kNames[model.groups.size()], draw_parts(random, some)});
  }
  if (random.percent(30)) {
    model.groups.push_back({"side", draw_parts(random, draw_some(random, all))});
  }
  return model;
}

std::vector<Rank> draw_ranks(Random& random, int total_layers, const CaseLimits& limits) {
  const int tp_size = random.between(1, random.pick({std::min(2, limits.tp_size), limits.tp_size}));
  return ranks_of(tp_size, draw_split(random, total_layers, random.pick({1, limits.stages})));
}

Tokens draw_tokens(Random& random, int most) {
  const int count = random.percent(15) ? random.between(0, 2) : random.between(1, most);
  Tokens tokens{std::vector(count, Fate::kWanted), 0};
  if (random.percent(40))
    tokens.skip_tokens = random.percent(15) ? count : random.between(0, count);
  const int holes = random.pick({0, 0, 10, 50});
  const int lacked = random.pick({0, 50, 100});
  for (int token = 0; token < count; ++token) {
    if (token >= tokens.skip_tokens && !random.percent(holes)) continue;
    tokens.fates[token] = random.percent(lacked) ? Fate::kAbsent : Fate::kUnwanted;
  }
  return tokens;
}

void draw_pushes(Random& random, const std::string& group, int tokens, int total_layers,
                 std::vector<Portion>& pushes) {
  std::vector<int> layers = numbers(0, total_layers);
  if (random.percent(30)) random.shuffle(layers);
  auto next = layers.begin();
  for (const int count : draw_split(random, total_layers, random.pick({1, 3, total_layers}))) {
    std::vector<int> some(next, next + count);
    std::sort(some.begin(), some.end());
    next += count;
    int first = 0;
    for (const int length : draw_split(random, tokens, random.pick({1, 4}))) {
      pushes.push_back({group, first, first + length, some});
      first += length;
    }
  }
}

Case draw_case(Random& random, const CaseLimits& limits) {
  Case drawn;
  drawn.model = draw_model(random, limits.layers);
  const int layers = drawn.model.total_layers;
  drawn.prefill = draw_side(random, layers, limits);
  drawn.decode = draw_side(random, layers, limits);
  for (const ModelGroup& group : drawn.model.groups) {
    const Tokens& tokens = drawn.tokens[group.name] = draw_tokens(random, limits.tokens);
    draw_pushes(random, group.name, static_cast<int>(tokens.fates.size()), layers, drawn.pushes);
  }
  if (random.percent(50)) random.shuffle(drawn.pushes);
  return drawn;
}

std::string to_string(const Case& drawn) {
  std::string text =
      fmt::format("{}\nfrom {}\nto {}\nin {} pushes", to_string(drawn.model),
                  to_string(drawn.prefill), to_string(drawn.decode), drawn.pushes.size());
  for (const auto& [group, tokens] : drawn.tokens) {
    text +=
        fmt::format("; {}: {} tokens, {} skipped", group, tokens.fates.size(), tokens.skip_tokens);
  }
  return text;
}

}  // namespace kvferry::test
