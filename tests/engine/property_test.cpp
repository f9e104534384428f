// Drawn hand-overs through the real engine, all ranks in this process.

#include "engine/instances.h"
#include "support/gpu.h"

namespace kvferry::test {
namespace {

void hand_over_drawn_cases(int count, const std::string& transport, bool with_gpu) {
  const Coordinator coordinator;
  for (int seed = 0; seed < count && !testing::Test::HasFailure(); ++seed) {
    Random random(mix(seed) + transport.size());
    Case drawn =
        draw_case(random, {.tp_size = with_gpu || transport == "ucx" ? 4 : 8, .stages = 2});
    if (with_gpu) {
      const int sides = random.pick({1, 2, 3, 3});
      if ((sides & 1) != 0) drawn.prefill.memory.device = Device::cuda();
      if ((sides & 2) != 0) drawn.decode.memory.device = Device::cuda();
    }
    Options sending = options_for(coordinator.address(), transport);
    Options receiving = sending;
    receiving.staging_bytes *= random.between(1, 3);
    random.pick({&sending, &receiving})->checksum = random.percent(30);
    random.pick({&sending, &receiving})->compression = random.pick({"auto", "auto", "on", "off"});
    SCOPED_TRACE("seed " + std::to_string(seed) + ": " + to_string(drawn));

    const std::string request = "request-" + std::to_string(seed);
    std::optional<DecodeRanks> decode;
    if (random.percent(50)) decode.emplace(drawn, drawn.decode.ranks, request, receiving);
    const PrefillRanks prefill(drawn, drawn.prefill.ranks, request, sending);
    if (!decode) decode.emplace(drawn, drawn.decode.ranks, request, receiving);
    decode->check(transport == "auto" ? "mapped" : transport);
    prefill.check();
  }
}

TEST(AnyLayoutToAnyOther, ArrivesWholeThroughMappedMemory) {
  hand_over_drawn_cases(200, "mapped", false);
}

TEST(AnyLayoutToAnyOther, ArrivesWholeThroughUcx) { hand_over_drawn_cases(40, "ucx", false); }

TEST(AnyLayoutToAnyOther, ArrivesWholeThroughTcp) { hand_over_drawn_cases(60, "tcp", false); }

TEST(AnyLayoutToAnyOther, ArrivesWholeBetweenGpuAndHost) {
  KVFERRY_SKIP_WITHOUT_GPU();
  hand_over_drawn_cases(60, "auto", true);
  hand_over_drawn_cases(10, "ucx", true);
  hand_over_drawn_cases(20, "tcp", true);
}

}  // namespace
}  // namespace kvferry::test
