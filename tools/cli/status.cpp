#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <stdexcept>
#include <thread>
#include <tuple>
#include <vector>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/json.h"
#include "cli/output.h"
#include "coordinator/query.h"

namespace kvferry::cli {
namespace {

using TableRow = std::vector<std::string>;

/// Aligned columns. Every cell is made printable here, so none can forge a row or steer a terminal.
std::string format_table(std::vector<TableRow> rows) {
  // One long name should not push every other row off the screen.
  constexpr size_t kMaxPaddedWidth = 48;
  std::vector<size_t> widths(rows.front().size());
  for (TableRow& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = printable(row[i]);
      widths[i] = std::max(widths[i], std::min(row[i].size(), kMaxPaddedWidth));
    }
  }
  std::string text;
  for (const TableRow& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) text += fmt::format("{:<{}}  ", row[i], widths[i]);
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

/// How much is shown of each table.
struct Extent {
  size_t pairs = 10;
  size_t nodes = 32;
  size_t requests = 10;
  size_t page_runs = 6;
};

constexpr size_t kAll = std::numeric_limits<size_t>::max();

/// Cuts `rows` to `most`, and returns the line that says so.
template <typename Row>
std::string cut(std::vector<Row>& rows, size_t most, int64_t omitted, std::string_view ways) {
  const size_t hidden = rows.size() - std::min(rows.size(), most);
  rows.resize(rows.size() - hidden);
  if (hidden == 0 && omitted == 0) return "";
  return fmt::format("and {} more; see {}{}\n", static_cast<int64_t>(hidden) + omitted,
                     hidden > 0 ? "--all, " : "", ways);
}

std::string format_rate(int64_t bytes, double seconds) {
  if (seconds <= 0) return "-";
  const double rate = static_cast<double>(bytes) / seconds;
  return rate >= 999.5e6   ? fmt::format("{:.3g} GB/s", rate / 1e9)
         : rate >= 999.5e3 ? fmt::format("{:.3g} MB/s", rate / 1e6)
                           : fmt::format("{:.3g} kB/s", rate / 1e3);
}

std::string format_mean(double seconds, int64_t count) {
  if (count == 0) return "-";
  const double mean = seconds / static_cast<double>(count);
  return mean >= 0.9995 ? fmt::format("{:.1f} s", mean) : fmt::format("{:.3g} ms", mean * 1e3);
}

/// A coordinator that has just started would otherwise show any rate at all.
double window_of(const core::Status& status) { return std::max(status.window_s, 1.0); }

std::string format_summary(const core::Status& status) {
  const auto draining = std::ranges::count(status.nodes, true, &core::NodeStatus::draining);
  const auto refused = std::ranges::count(status.absent, true, &core::AbsentStatus::refused);
  std::string text = fmt::format("Nodes: {} ready", std::ssize(status.nodes) - draining);
  for (const auto& [count, state] : {std::pair(draining, "draining"),
                                     {std::ssize(status.absent) - refused, "lost"},
                                     {refused, "refused"}}) {
    if (count > 0) text += fmt::format(", {} {}", count, state);
  }
  const core::PairStatus& total = status.total;
  return text +
         fmt::format(
             "\nRequests: {} pending; in the last {:.0f} s, {} done, {} failed, {} cancelled, {}\n",
             status.pending_requests, window_of(status), total.done, total.failed, total.cancelled,
             format_rate(total.payload_bytes, window_of(status)));
}

std::string or_dash(const std::string& text) { return text.empty() ? "-" : text; }

std::string format_pairs(core::Status& status, size_t most) {
  if (status.pairs.empty()) return "";
  const std::string more = cut(status.pairs, most, status.omitted_pairs, "--node or --failed");
  std::vector<TableRow> rows{
      {"SENDER", "RECEIVER", "DONE", "FAILED", "RATE", "SPEED", "WAITING", "LAST ERROR"}};
  for (const core::PairStatus& pair : status.pairs) {
    rows.push_back({or_dash(pair.sender), or_dash(pair.receiver), std::to_string(pair.done),
                    std::to_string(pair.failed), format_rate(pair.payload_bytes, window_of(status)),
                    format_rate(pair.payload_bytes, pair.moving_s),
                    format_mean(pair.waiting_s, pair.reports), or_dash(pair.last_error)});
  }
  return format_table(rows) + more + '\n';
}

std::string format_absent(core::Status& status, size_t most) {
  if (status.absent.empty()) return "";
  std::ranges::sort(status.absent, {}, &core::AbsentStatus::age_s);
  const std::string more = cut(status.absent, most, 0, "or --node");
  std::vector<TableRow> rows{{"ABSENT", "STATE", "ADDRESS", "AGO", "REASON"}};
  for (const core::AbsentStatus& node : status.absent) {
    rows.push_back({or_dash(node.name), node.refused ? "refused" : "lost", node.host,
                    fmt::format("{:.1f} s", node.age_s), node.reason});
  }
  return format_table(rows) + more + '\n';
}

std::string format_nodes(core::Status& status, size_t most) {
  if (status.nodes.empty()) return "No nodes.\n\n";
  std::ranges::sort(status.nodes, [](const core::NodeStatus& a, const core::NodeStatus& b) {
    return std::tie(b.draining, a.name) < std::tie(a.draining, b.name);
  });
  const std::string more = cut(status.nodes, most, 0, "or --node");
  std::vector<TableRow> rows{
      {"NODE", "ROLE", "STATE", "MODEL", "ADDRESS", "PENDING", "PAGES HELD", "ID"}};
  for (const core::NodeStatus& node : status.nodes) {
    rows.push_back({node.name, core::to_string(node.role), node.draining ? "draining" : "ready",
                    quote(node.model), node.address.empty() ? node.host : node.address,
                    std::to_string(node.pending_claims), std::to_string(node.held_pages),
                    core::to_hex(node.id)});
  }
  return format_table(rows) + more + '\n';
}

std::string format_pages(const core::ClaimStatus& claim, size_t max_runs) {
  std::string text;
  for (const core::PageList& list : claim.pages) {
    if (list.pages.empty()) continue;
    text += fmt::format("{}{}: {}", text.empty() ? "" : "; ", list.group,
                        format_runs(list.pages, max_runs));
  }
  return or_dash(text);
}

std::string format_requests(core::Status& status, const Extent& extent) {
  if (status.requests.empty()) return "No requests.\n";
  const std::string more = cut(status.requests, extent.requests, status.omitted_requests,
                               "--request, --node or --failed");
  std::vector<TableRow> rows{{"REQUEST", "STATE", "AGE", "NODE", "CLAIM", "PAGES"}};
  std::string errors;
  for (const core::RequestStatus& request : status.requests) {
    // The request's own cells stand beside its first claim only.
    TableRow row{quote(request.id), request.state, fmt::format("{:.1f} s", request.age_s)};
    if (request.claims.empty()) rows.push_back(row);
    for (const core::ClaimStatus& claim : request.claims) {
      row.insert(row.end(), {claim.node_name, claim.state, format_pages(claim, extent.page_runs)});
      rows.push_back(row);
      row = TableRow(3);
    }
    if (!request.error.empty()) {
      errors += fmt::format("{} {}: {}\n", quote(request.id), printable(request.state),
                            printable(request.error));
    }
  }
  const std::string text = format_table(rows) + more;
  return errors.empty() ? text : text + '\n' + errors;
}

std::string fetch_and_format(const StatusOptions& options) {
  const core::Query& query = options.query;
  core::Status status = coordinator::query_status(
      options.coordinator, query, Seconds(options.timeout_s), options.token, options.token_file);
  if (query.request && !query.node && !query.failed && status.requests.empty()) {
    throw std::runtime_error(
        fmt::format("the coordinator knows no request {}: none was made, or it ended long ago",
                    quote(*query.request)));
  }
  if (query.node && status.nodes.empty() && status.absent.empty() && status.pairs.empty() &&
      status.requests.empty()) {
    throw std::runtime_error(
        fmt::format("the coordinator knows no rank, instance or address {}", quote(*query.node)));
  }
  if (options.json) return to_json(status) + '\n';
  if (query.request) {
    std::erase_if(status.nodes, [&](const core::NodeStatus& node) {
      return std::ranges::none_of(status.requests, [&](const core::RequestStatus& request) {
        return std::ranges::count(request.claims, node.id, &core::ClaimStatus::node) > 0;
      });
    });
    const std::string nodes = status.nodes.empty() ? "" : format_nodes(status, kAll);
    return nodes + format_requests(status, {.page_runs = kAll});
  }
  const Extent extent = options.all ? Extent{kAll, kAll, kAll} : Extent();
  std::string text = format_summary(status) + '\n';
  text += format_pairs(status, extent.pairs);
  text += format_absent(status, extent.nodes);
  if (!query.failed) text += format_nodes(status, extent.nodes);
  return text + format_requests(status, extent);
}

/// On a terminal, draws `text` over the last frame, cut to the window. Elsewhere frames follow one
/// another.
std::string frame_of(std::string_view text) {
  winsize window{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) != 0) return std::string(text) + '\n';
  // Lines do not wrap within a frame. No mode outlasts it, so a signal leaves nothing to restore.
  std::string frame = "\x1b[H\x1b[?7l";
  for (int row = 1; !text.empty() && row != window.ws_row; ++row) {
    const size_t end = text.find('\n') + 1;
    frame += fmt::format("\x1b[2K{}", text.substr(0, end));
    text.remove_prefix(end);
  }
  return frame + "\x1b[?7h\x1b[J";
}

[[noreturn]] void watch(const StatusOptions& options) {
  for (;; std::this_thread::sleep_for(std::chrono::seconds(1))) {
    std::string text;
    try {
      text = fetch_and_format(options);
    } catch (const std::runtime_error& error) {
      // The coordinator may come back, and the request may yet be made.
      text = printable(error.what()) + '\n';
    }
    write(stdout, frame_of(text));
  }
}

}  // namespace

void run_status(const StatusOptions& options) {
  if (options.watch) watch(options);
  write(stdout, fetch_and_format(options));
}

}  // namespace kvferry::cli
