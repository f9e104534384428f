#include <fmt/core.h>

#include <cstdio>
#include <stdexcept>

#include "fleet/chaos.h"

namespace kvferry::test {
namespace {

constexpr const char* kUsage = R"(usage: chaos [NAME=VALUE]...
  seed=1
  transfers=2000
  round=250           transfers from one audit to the next, with a fault or two among them
  transport=ucx       or tcp, mapped, nccl
  device=host         or gpu
  tp=1                or 2, which makes each side one instance of two ranks
  cp=1                or 2, the same by context parallelism; not with tp=2
  convert=0           or 1: the last decode instance holds FP8
  coded=0             or 1: with checksums and compression
  head_bytes=64       a token has 16 times as many
  lease_ms=500
  network=namespaces  or loopback
  verbose=0
)";

int positive(const std::string& text) {
  const bool digits = !text.empty() && text.size() < 10 &&
                      text.find_first_not_of("0123456789") == std::string::npos;
  if (!digits || std::stoi(text) == 0) throw std::invalid_argument(kUsage);
  return std::stoi(text);
}

bool is_second(const std::string& text, const char* first, const char* second) {
  if (text != first && text != second) throw std::invalid_argument(kUsage);
  return text == second;
}

void apply(const std::string& argument, ChaosSettings& settings) {
  const std::string name = argument.substr(0, argument.find('='));
  const std::string value = argument.substr(argument.find('=') + 1);
  if (name == "seed") {
    settings.seed = positive(value);
  } else if (name == "transfers") {
    settings.transfers = positive(value);
  } else if (name == "round") {
    settings.transfers_per_round = positive(value);
  } else if (name == "transport") {
    settings.path.transport = value;
  } else if (name == "device") {
    settings.path.device = is_second(value, "host", "gpu") ? Device::cuda() : Device::host();
  } else if (name == "tp") {
    settings.tp_size = is_second(value, "1", "2") ? 2 : 1;
  } else if (name == "cp") {
    settings.cp_size = is_second(value, "1", "2") ? 2 : 1;
  } else if (name == "convert") {
    settings.converts = is_second(value, "0", "1");
  } else if (name == "coded") {
    settings.coded = is_second(value, "0", "1");
  } else if (name == "head_bytes") {
    settings.head_bytes = positive(value);
  } else if (name == "lease_ms") {
    settings.lease = std::chrono::milliseconds(positive(value));
  } else if (name == "network") {
    if (is_second(value, "namespaces", "loopback")) settings.network = Network::Kind::kLoopback;
  } else if (name == "verbose") {
    settings.verbose = is_second(value, "0", "1");
  } else {
    throw std::invalid_argument(kUsage);
  }
  if (settings.ranks() > 2) throw std::invalid_argument(kUsage);
}

}  // namespace
}  // namespace kvferry::test

int main(int count, char** arguments) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // in order with the members' logs
  try {
    kvferry::test::ChaosSettings settings;
    for (int index = 1; index < count; ++index) kvferry::test::apply(arguments[index], settings);
    run_chaos(settings);
    fmt::print("no wrong byte, no leak, no hang\n");
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
