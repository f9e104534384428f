#include "cli/doctor.h"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "base/text.h"
#include "bench/run.h"
#include "cli/commands.h"
#include "cli/output.h"

namespace kvferry::cli {
namespace {

/// A short transfer between two processes of this machine.
struct Trial {
  Device device;
  bench::Path path;
  /// Paths that work, but are a sign of what `advice` mends.
  std::vector<std::string> slow_paths = {};
  std::string advice = {};

  std::string name() const {
    return fmt::format("{} {}{}{}", device.is_cuda() ? "GPU" : "host", path.transport,
                       path.tcp_only ? " over TCP" : "", path.tls ? " with a token" : "");
  }
};

std::vector<Trial> trials_for(const Survey& survey) {
  const bool has_ucx = survey.ucx.error.empty();
  std::vector<Trial> trials{{Device::host(), bench::kMapped},
                            {Device::host(), bench::kTcp},
                            {Device::host(), bench::kTls}};
  if (has_ucx) {
    trials.push_back({Device::host(),
                      bench::kUcx,
                      {"ucx/tcp"},
                      "UCX could not share memory: unset UCX_TLS, and give a container more "
                      "/dev/shm"});
    trials.push_back({Device::host(), bench::kUcxTcp});
  }
  if (survey.gpus.empty()) return trials;

  trials.push_back({Device::cuda(),
                    bench::kMapped,
                    {"mapped/host"},
                    "CUDA IPC did not work: containers must share their IPC and PID namespaces"});
  trials.push_back({Device::cuda(), bench::kTls});
  if (has_ucx) {
    trials.push_back({Device::cuda(),
                      bench::kUcx,
                      {"ucx/tcp", "ucx/sysv", "ucx/posix"},
                      "GPU pages went through host memory: UCX needs its cuda_ipc transport, and "
                      "UCX_TLS must allow it"});
  }
  if (survey.nccl.error.empty()) trials.push_back({Device::cuda(), bench::kNccl});
  return trials;
}

Finding attempt(const Trial& trial, double timeout_s) {
  Finding finding{"transfer"};
  try {
    bench::Run run{{}, bench::Machine::probe(trial.device)};
    run.settings.tuning.timeout_s = timeout_s;
    // 32 MiB or 512 MiB: several chunks, and soon verified.
    const int64_t tokens = trial.device.is_cuda() ? 4096 : 256;
    run.fleet.deploy(run.scenario(bench::kLlama8b, tokens, 1, trial.path));
    run.fleet.run({.tokens = {tokens}});  // connects
    const bench::Outcome outcome = run.fleet.run({.tokens = {tokens}});
    run.fleet.withdraw();

    finding.text = fmt::format("{}: {:.2f} GB/s by {}, every byte verified", trial.name(),
                               outcome.bytes_per_s() / 1e9, outcome.path);
    if (std::ranges::count(trial.slow_paths, outcome.path) > 0) {
      finding.verdict = Finding::Verdict::kWarning;
      finding.advice = trial.advice;
    }
  } catch (const std::exception& error) {
    finding.verdict = Finding::Verdict::kError;
    finding.text = fmt::format("{}: {}", trial.name(), error.what());
    finding.advice = "KVFERRY_LOG=debug shows each step; check the UCX_ and NCCL_ variables";
  }
  return finding;
}

std::string format_finding(const Finding& finding) {
  constexpr std::string_view kRow = "{:<8} {:<9} {}\n";
  std::string text =
      fmt::format(kRow, to_string(finding.verdict), finding.topic, printable(finding.text));
  if (finding.advice.empty()) return text;
  return text + fmt::format(kRow, "", "", "-> " + printable(finding.advice));
}

}  // namespace

void run_doctor(const DoctorOptions& options) {
  std::vector<Finding> findings;
  const auto report = [&](Finding finding) {
    if (!options.json) write(stdout, format_finding(finding));
    findings.push_back(std::move(finding));
  };
  const Survey survey = survey_machine();
  std::ranges::for_each(judge(survey), report);
  for (const Trial& trial : trials_for(survey)) report(attempt(trial, options.timeout_s));
  report({"network", Finding::Verdict::kNote,
          "these transfers stayed on this machine, so no NIC was tried",
          "`kvferry link --listen HOST:PORT` tries every path to another machine"});

  if (options.json) write(stdout, to_json(findings) + '\n');
  const auto errors = std::ranges::count(findings, Finding::Verdict::kError, &Finding::verdict);
  if (errors > 0) throw std::runtime_error(fmt::format("{} of the checks failed", errors));
}

}  // namespace kvferry::cli
