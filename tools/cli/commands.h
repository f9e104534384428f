#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/settings.h"
#include "coordinator/etcd.h"
#include "core/protocol/messages.h"
#include "kvferry/coordinator.h"
#include "link/conversation.h"
#include "link/messages.h"

// The subcommands of `kvferry`. Each reports a failure by throwing.

namespace kvferry::cli {

struct StatusOptions {
  std::string coordinator;
  core::Query query;
  double timeout_s = 5;
  bool json = false;
  /// Both empty for what the environment says.
  std::string token;
  std::string token_file;
  bool watch = false;
  bool all = false;
};

struct DoctorOptions {
  double timeout_s = 20;
  bool json = false;
};

struct LinkOptions {
  link::Meeting meeting;
  link::Agenda agenda;
  std::string token_file;
  std::optional<Device> device;
  /// For the other side to come.
  double wait_s = 600;
  bool json = false;
};

struct ServeOptions {
  CoordinatorOptions coordinator;
  /// With any URL, it serves only while it holds the election of that name.
  coordinator::EtcdCluster etcd;
  std::string election = "kvferry";
  double etcd_lease_s = 3;
};

/// All that Options::transport may be, with "auto" first.
std::vector<std::string> transport_names();

/// Serves until SIGINT or SIGTERM.
void run_coordinator(const ServeOptions& options);
void run_status(const StatusOptions& options);
void run_doctor(const DoctorOptions& options);
void run_link(const LinkOptions& options);
void run_demo(const bench::Settings& settings);
void run_bench(const bench::Settings& settings);
/// Obeys the `demo` or `bench` that started this process, whose socket is standard input.
void run_worker();

}  // namespace kvferry::cli
