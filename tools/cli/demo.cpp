#include <fmt/core.h>

#include "bench/run.h"
#include "cli/commands.h"
#include "cli/output.h"

namespace kvferry::cli {

void run_demo(const bench::Settings& settings) {
  bench::Run run{settings, bench::Machine::probe(settings.device)};
  const bench::Shape shape = run.shapes().front();
  const int64_t tokens = run.tokens(shape, 1);
  write(stdout, fmt::format("kvferry {} on {}\n\n", KVFERRY_VERSION, run.machine.describe()));

  bench::Scenario scenario = run.scenario(shape, tokens);
  scenario.data = settings.data;
  run.fleet.deploy(scenario);
  write(stdout, run.fleet.describe());
  write(stdout, fmt::format("\n{} tokens of {}, {:.0f} MB, between shuffled pages of {}:\n", tokens,
                            shape.name, static_cast<double>(tokens * shape.token_bytes()) / 1e6,
                            shape.page_size));
  for (const char* request : {"first request, which connects", "second request"}) {
    const bench::Outcome outcome = run.fleet.run({.tokens = {tokens}});
    write(stdout,
          fmt::format("  {:<30} {:8.1f} ms {:7.2f} GB/s over {}, every byte verified\n", request,
                      outcome.seconds * 1e3, outcome.bytes_per_s() / 1e9, outcome.path));
  }
  run.fleet.withdraw();
}

}  // namespace kvferry::cli
