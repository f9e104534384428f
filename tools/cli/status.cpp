#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <stdexcept>
#include <thread>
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

std::string format_nodes(const core::Status& status) {
  if (status.nodes.empty()) return "No nodes.\n";
  std::vector<TableRow> rows{{"NODE", "ROLE", "MODEL", "ADDRESS", "PENDING", "PAGES HELD", "ID"}};
  for (const core::NodeStatus& node : status.nodes) {
    rows.push_back({node.name, core::to_string(node.role), quote(node.model),
                    node.address.empty() ? "-" : node.address, std::to_string(node.pending_claims),
                    std::to_string(node.held_pages), core::to_hex(node.id)});
  }
  return format_table(rows);
}

std::string format_pages(const core::ClaimStatus& claim, size_t max_runs) {
  std::string text;
  for (const core::PageList& list : claim.pages) {
    if (list.pages.empty()) continue;
    text += fmt::format("{}{}: {}", text.empty() ? "" : "; ", list.group,
                        format_runs(list.pages, max_runs));
  }
  return text.empty() ? "-" : text;
}

std::string format_requests(const core::Status& status, size_t max_runs) {
  if (status.requests.empty()) return "No requests.\n";
  std::vector<TableRow> rows{{"REQUEST", "STATE", "AGE", "NODE", "CLAIM", "PAGES"}};
  std::string errors;
  for (const core::RequestStatus& request : status.requests) {
    // The request's own cells stand beside its first claim only.
    TableRow row{quote(request.id), request.state, fmt::format("{:.1f} s", request.age_s)};
    if (request.claims.empty()) rows.push_back(row);
    for (const core::ClaimStatus& claim : request.claims) {
      row.insert(row.end(), {claim.node_name, claim.state, format_pages(claim, max_runs)});
      rows.push_back(row);
      row = TableRow(3);
    }
    if (!request.error.empty()) {
      errors += fmt::format("{} {}: {}\n", quote(request.id), printable(request.state),
                            printable(request.error));
    }
  }
  std::string text = format_table(rows);
  if (status.omitted_requests > 0) {
    text += fmt::format("and {} more; ask for one with --request\n", status.omitted_requests);
  }
  return errors.empty() ? text : text + '\n' + errors;
}

std::string fetch_and_format(const StatusOptions& options) {
  const core::Status status = coordinator::query_status(options.coordinator, options.request_id,
                                                        Seconds(options.timeout_s), options.token);
  if (options.request_id && status.requests.empty()) {
    throw std::runtime_error(
        fmt::format("the coordinator knows no request {}: none was made, or it ended long ago",
                    quote(*options.request_id)));
  }
  if (options.json) return to_json(status) + '\n';
  const size_t max_runs = options.request_id ? std::numeric_limits<size_t>::max() : 6;
  return format_nodes(status) + '\n' + format_requests(status, max_runs);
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
