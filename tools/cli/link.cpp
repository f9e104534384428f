#include <fmt/core.h>
#include <sys/utsname.h>

#include <algorithm>
#include <csignal>

#include "base/text.h"
#include "bench/run.h"
#include "cli/commands.h"
#include "cli/json.h"
#include "cli/output.h"
#include "link/invitation.h"
#include "link/trial.h"
#include "net/token.h"

namespace kvferry::cli {
namespace {

constexpr std::string_view kLinkRow = "{:<11} {:<7} {:<10} {}\n";
constexpr std::string_view kLinkFigures = "{:<14} {:>11} {:>11}";

link::Introduction introduce(const bench::Machine& machine, const link::Agenda& agenda) {
  utsname system{};
  return {.host = uname(&system) == 0 ? system.nodename : "",
          .hardware = machine.describe(),
          .host_bytes = bench::Machine::probe(Device::host()).pool_budget_bytes(),
          .gpu_bytes = machine.device.is_cuda() ? machine.pool_budget_bytes() : 0,
          .agenda = agenda};
}

/// Findings that say only what is to be tried.
std::vector<link::Finding> subjects_of(const link::Agenda& agenda, bool on_gpu, bool has_token) {
  std::vector<link::Finding> subjects;
  for (const std::string& name :
       agenda.transports.empty() ? transport_names() : agenda.transports) {
    subjects.push_back({.transport = name, .on_gpu = on_gpu});
    if (has_token && name == "tcp") {
      subjects.push_back({.transport = name, .encrypt = false, .on_gpu = on_gpu});
    }
  }
  return subjects;
}

std::string link_row(const link::Finding& finding, std::string_view direction) {
  return fmt::format(kLinkRow, printable(finding.transport) + (finding.encrypt ? "" : ", clear"),
                     finding.on_gpu ? "GPU" : "host", direction,
                     finding.works()
                         ? fmt::format(kLinkFigures, printable(finding.outcome.path),
                                       fmt::format("{:.3f} GB/s", finding.bytes_per_s / 1e9),
                                       fmt::format("{:.2f} ms", finding.latency_s * 1e3))
                         : "failed: " + printable(finding.outcome.error));
}

std::string link_rows(std::array<link::Finding, 2> pair) {
  if (!pair[0].works() && pair[0].outcome.error == pair[1].outcome.error) {
    return link_row(pair[0], "both");
  }
  if (!pair[0].sends) std::swap(pair[0], pair[1]);
  return link_row(pair[0], "send") + link_row(pair[1], "receive");
}

/// A line for each kind of memory that "auto" has served.
std::string describe_auto(const std::vector<link::Finding>& findings) {
  std::string text;
  for (const bool on_gpu : {false, true}) {
    std::string paths;
    for (const link::Finding& finding : findings) {
      if (finding.transport != "auto" || finding.on_gpu != on_gpu || !finding.works()) continue;
      const std::string path = printable(finding.outcome.path);
      if (paths != path) paths += (paths.empty() ? "" : " one way, and the other way ") + path;
    }
    if (paths.empty()) continue;
    text += fmt::format("For {} memory, \"auto\" picks {}.\n", on_gpu ? "GPU" : "host", paths);
  }
  return text;
}

/// Between two machines some transport always fails, so only those that were asked for count.
void require_success(const std::vector<link::Finding>& findings, const link::Agenda& agenda) {
  for (const link::Finding& finding : findings) {
    const bool asked_for = finding.transport == "auto" || !agenda.transports.empty();
    if (finding.works() || (!asked_for && !finding.outcome.wrong_bytes)) continue;
    throw std::runtime_error(fmt::format("transport {} failed for {} memory: {}",
                                         quote(finding.transport), finding.on_gpu ? "GPU" : "host",
                                         finding.outcome.error));
  }
}

void test_link(const LinkOptions& options, std::FILE* table, link::Summary& summary) {
  const link::Meeting& meeting = options.meeting;
  const bench::Machine machine = bench::Machine::probe(options.device);
  const link::Introduction& here = summary.here = introduce(machine, options.agenda);
  link::Conversation conversation(meeting);
  if (meeting.listens) {
    write(table, link::invitation(meeting, conversation.address(), options.token_file));
  }
  const link::Introduction& there = summary.there =
      parse_introduction(conversation.meet(to_json(here), Seconds(options.wait_s)));
  write(table, fmt::format("This side:   {} ({})\nOther side:  {} ({})\n\n", printable(here.host),
                           here.hardware, printable(there.host), printable(there.hardware)));
  write(table, fmt::format(kLinkRow, "TRANSPORT", "MEMORY", "DIRECTION",
                           fmt::format(kLinkFigures, "PATH", "RATE", "LATENCY")));

  const link::Agenda& agenda = (meeting.listens ? here : there).agenda;
  const bool has_token =
      net::find_key(meeting.token, meeting.insecure, meeting.token_file).tls != nullptr;
  const int64_t gpu_bytes = std::min(here.gpu_bytes, there.gpu_bytes);
  const auto try_memory = [&](Device device, int64_t room_bytes) {
    bench::Pool pool = link::make_pool(device, std::min(agenda.pool_bytes, room_bytes));
    for (const link::Finding& subject : subjects_of(agenda, device.is_cuda(), has_token)) {
      // It serves only GPUs, which it is left to say where there are none.
      if (subject.transport == bench::kNccl.transport && !subject.on_gpu && gpu_bytes > 0) continue;
      const auto pair = link::try_transport(conversation, pool, agenda, subject);
      summary.findings.insert(summary.findings.end(), pair.begin(), pair.end());
      write(table, link_rows(pair));
    }
  };
  try_memory(Device::host(), std::min(here.host_bytes, there.host_bytes));
  if (gpu_bytes > 0) try_memory(machine.device, gpu_bytes);
  conversation.part();

  write(table, '\n' + describe_auto(summary.findings));
  if (gpu_bytes == 0) write(table, "GPU memory was not tried: that takes a GPU on each side.\n");
  require_success(summary.findings, agenda);
  write(table, "Every byte behind these figures was verified.\n");
}

}  // namespace

void run_link(const LinkOptions& options) {
  link::catch_stop_signals();
  link::Summary summary;
  try {
    test_link(options, options.json ? stderr : stdout, summary);
  } catch (const std::exception& error) {
    summary.error = error.what();
  }
  if (options.json) write(stdout, to_json(summary) + '\n');
  if (const int number = link::caught_signal()) {
    write(stderr, "kvferry: interrupted\n");
    // A shell's loop stops only if the signal is what ended the process.
    std::raise(number);
  }
  if (!summary.error.empty()) throw std::runtime_error(summary.error);
}

}  // namespace kvferry::cli
