#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "support/model.h"
#include "support/random.h"
#include "support/test_pool.h"

// Hand-overs drawn from a seed, for property tests.

namespace kvferry::test {

struct Side {
  std::vector<Rank> ranks;
  /// On the host, with room for the request and a few pages more.
  Memory memory;
};

/// What becomes of one token. All but the first have a negative slot on the receivers, unless
/// `skip_tokens` covers them.
enum class Fate : uint8_t { kWanted, kUnwanted, kAbsent /* which the senders lack too */ };

struct Tokens {
  std::vector<Fate> fates;
  /// None of these is wanted.
  int skip_tokens = 0;
};

struct Case {
  Model model;
  Side prefill;
  Side decode;
  /// By group.
  std::map<std::string, Tokens> tokens;
  /// Cover every token and layer of every group once, with all fields set. A rank pushes the layers
  /// that TestPool::held leaves, if any.
  std::vector<Portion> pushes;

  /// For TestPool::allocate and for `open`, of the groups that a pool has.
  std::map<std::string, int64_t> num_tokens(const TestPool& pool) const;
  std::map<std::string, int64_t> skip_tokens(const TestPool& pool) const;

  // These take what TestPool::allocate gave, and make some slots negative.
  /// For TestPool::fill, `send` and `push`.
  SlotLists offered(SlotLists slots) const;
  /// For `receive` with `skip_tokens`: the skipped tokens keep their slots.
  SlotLists reserved(SlotLists slots) const;
  /// For TestPool::expect.
  SlotLists wanted(SlotLists slots) const;
};

struct CaseLimits {
  int layers = 8;
  int tp_size = 8;
  int stages = 3;
  int tokens = 80;
};

Case draw_case(Random& random, const CaseLimits& limits = {});

Model draw_model(Random& random, int most_layers);
/// Any tensor-parallel size, and stages of uneven length.
std::vector<Rank> draw_ranks(Random& random, int total_layers, const CaseLimits& limits);
Tokens draw_tokens(Random& random, int most);
/// Appends pushes that cover a group, by layers and by runs of tokens.
void draw_pushes(Random& random, const std::string& group, int tokens, int total_layers,
                 std::vector<Portion>& pushes);

std::string to_string(const Case& drawn);

}  // namespace kvferry::test
