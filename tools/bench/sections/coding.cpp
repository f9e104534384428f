// What compression gains and checksums cost, from send to DONE.

#include "bench/sections.h"

namespace kvferry::bench {
namespace {

void compare_compression(Run& run, Results& results, Path path) {
  const int64_t tokens = run.tokens_to_compare(run.main_shape(), path.over_sockets());
  Scenario scenario = run.scenario(run.main_shape(), tokens, kRequestsPerPool, path);
  scenario.data = run.settings.data;

  scenario.tuning.compression = "off";
  const Measurement off = run.rate("off", scenario, tokens);
  if (run.on_gpu() && path == kMapped) {  // which has no place for coding
    scenario.tuning.compression = "auto";
    return results.add(run.rate("auto", scenario, tokens).beside(off, at_least(0.95)));
  }
  scenario.tuning.compression = "on";
  const Outcome coded = run.sustain(scenario, tokens);
  const Measurement on = rate_row("on", scenario, tokens, coded);
  results.add(on.beside(off));
  const double ratio =
      static_cast<double>(coded.payload_bytes) / static_cast<double>(coded.wire_bytes);
  results.add(on.with("payload per wire byte", ratio, "B",
                      only_if(!scenario.data.empty(), at_least(1.35))));

  scenario.tuning.compression = "auto";
  results.add(
      run.rate("auto", scenario, tokens).beside(on.value > off.value ? on : off, at_least(0.95)));
}

void compare_checksums(Run& run, Results& results, Path path) {
  const int64_t tokens = run.tokens_to_compare(run.main_shape(), path.over_sockets());
  Scenario scenario = run.scenario(run.main_shape(), tokens, kRequestsPerPool, path);
  scenario.tuning.checksum = false;
  if (scenario.tuning.compression == "auto") scenario.tuning.compression = "off";
  const Measurement unchecked = run.rate("unchecked", scenario, tokens);
  scenario.tuning.checksum = true;
  results.add(run.rate("checked", scenario, tokens)
                  .beside(unchecked, only_if(run.on_gpu() && path != kMapped, at_least(0.95))));
}

}  // namespace

void measure_compression(Run& run, Results& results) {
  if (run.settings.data.empty()) {
    results.skip("real KV, for want of --data; these rows are for random data, which stays raw");
  }
  for (const Path path : run.chosen_paths({kMapped, kUcx, kNccl, kTcp})) {
    results.attempt([&] { compare_compression(run, results, path); });
  }
}

void measure_checksums(Run& run, Results& results) {
  std::vector<Path> staged{kUcx, kNccl, kTcp};
  if (!run.on_gpu()) staged.insert(staged.begin(), kMapped);
  for (const Path path : run.chosen_paths(staged)) {
    results.attempt([&] { compare_checksums(run, results, path); });
  }
}

}  // namespace kvferry::bench
