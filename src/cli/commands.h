#pragma once

#include <optional>
#include <string>

#include "cli/bench/settings.h"
#include "kvferry/coordinator.h"

// The subcommands of `kvferry`. Each reports a failure by throwing.

namespace kvferry::cli {

struct StatusOptions {
  std::string coordinator;
  std::optional<std::string> request_id;
  double timeout_s = 5;
  bool json = false;
};

/// Serves until SIGINT or SIGTERM.
void run_coordinator(const CoordinatorOptions& options);
void run_status(const StatusOptions& options);
void run_demo(const bench::Settings& settings);
void run_bench(const bench::Settings& settings);
/// Obeys the `demo` or `bench` that started this process, whose socket is standard input.
void run_worker();

}  // namespace kvferry::cli
