// KVFERRY_SIM_SEEDS=FIRST-LAST chooses the seeds. Given one seed alone, it prints that run's story.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "sim/world.h"

namespace kvferry::sim {
namespace {

constexpr uint64_t kUsualSeeds = 10'000;
constexpr int kMostReports = 20;

struct Seeds {
  uint64_t first = 1;
  uint64_t last = kUsualSeeds;
};

Seeds chosen_seeds() {
  const char* const variable = std::getenv("KVFERRY_SIM_SEEDS");
  if (variable == nullptr) return {};
  const std::string text = variable;
  const size_t dash = text.find('-');
  const bool valid = !text.empty() && text.find_first_not_of("0123456789-") == std::string::npos &&
                     dash == text.rfind('-') && dash != 0 && !text.ends_with('-');
  const Seeds seeds =
      valid ? Seeds{std::stoull(text), std::stoull(text.substr(dash + 1))} : Seeds{1, 0};
  if (seeds.first > seeds.last)
    throw std::invalid_argument("KVFERRY_SIM_SEEDS is not SEED or FIRST-LAST: " + text);
  return seeds;
}

Tally simulate(Seeds seeds) {
  Tally tally;
  int reports = 0;
  for (uint64_t seed = seeds.first; seed <= seeds.last && reports < kMostReports; ++seed) {
    try {
      World(seed, tally, seeds.first == seeds.last).run();
    } catch (const std::exception& error) {
      ADD_FAILURE() << "seed " << seed << ": " << error.what();
      ++reports;
    }
  }
  return tally;
}

TEST(Simulator, NoPageIsWrongOrStrandedWhateverFails) {
  const Seeds seeds = chosen_seeds();
  const Tally tally = simulate(seeds);
  std::string summary = fmt::format("seeds {}-{}: {} done", seeds.first, seeds.last, tally.ends[0]);
  for (size_t code = 1; code < tally.ends.size(); ++code) {
    if (tally.ends[code] > 0)
      summary += fmt::format(", {} {}", tally.ends[code], to_string(static_cast<ErrorCode>(code)));
  }
  std::puts(summary.c_str());
}

TEST(Simulator, ItsRunsReachEveryKindOfPathAndOfLoss) {
  const Tally tally = simulate({1, 1000});
  for (const int64_t count : {tally.done_directly, tally.done_after_fallback,
                              tally.buffers_taken_back, tally.crossed_dials, tally.carried_in_pages,
                              tally.early_binds, tally.done_after_a_move, tally.ended_early}) {
    EXPECT_GT(count, 0);
  }
  using enum ErrorCode;
  for (const ErrorCode code :
       {kCancelled, kTimeout, kDuplicate, kPeerLost, kUnreachable, kTransport, kProtocol}) {
    EXPECT_GT(tally.ends[core::number(code)], 0) << to_string(code);
  }
}

TEST(Simulator, ASeedAlwaysGivesTheSameRun) {
  EXPECT_EQ(simulate({1, 200}).digest, simulate({1, 200}).digest);
  EXPECT_NE(simulate({1, 200}).digest, simulate({2, 201}).digest);
}

}  // namespace
}  // namespace kvferry::sim
