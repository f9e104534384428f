#include "transport/ucx/settings.h"

#include <fmt/core.h>
#include <fnmatch.h>
#include <net/if.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <set>
#include <sstream>

#include "transport/ucx/ports.h"

namespace kvferry::transport {
namespace {

/// A setting that gives way to the user's.
struct Default {
  const char* name;
  const char* value;
  /// Other variables through which the user may have set the same.
  std::vector<const char*> aliases = {};
};

UcxSettings unless_set(std::initializer_list<Default> defaults) {
  const auto is_set = [](const char* name) { return !ucx_variable(name).empty(); };
  // Unified mode drops from an address what it takes every machine to have in common.
  UcxSettings settings{{"UNIFIED_MODE", "n"}};
  for (const Default& setting : defaults) {
    if (!is_set(setting.name) && std::ranges::none_of(setting.aliases, is_set))
      settings.push_back({setting.name, setting.value});
  }
  return settings;
}

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> entries;
  std::istringstream stream(list);
  for (std::string entry; std::getline(stream, entry, ',');) entries.push_back(entry);
  return entries;
}

bool matches(const std::string& pattern, const std::string& name) {
  return pattern == "all" || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

std::vector<std::string> allowed_interfaces() {
  const std::unique_ptr<struct if_nameindex, void (*)(struct if_nameindex*)> all(if_nameindex(),
                                                                                 if_freenameindex);
  std::vector<std::string> names;
  for (const auto* entry = all.get(); entry != nullptr && entry->if_index != 0; ++entry) {
    if (is_allowed_device(entry->if_name)) names.emplace_back(entry->if_name);
  }
  return names;
}

/// UCX_NET_DEVICES without its RDMA ports. A name that the machine lacks stays, for UCX to report.
std::string users_tcp_devices() {
  const std::string list = ucx_variable("NET_DEVICES");
  const std::vector<RdmaPort> ports = find_rdma_ports();
  std::string devices;
  for (const std::string& name :
       list == "all" || list.starts_with('^') ? allowed_interfaces() : split(list)) {
    if (std::ranges::none_of(ports, [&](const RdmaPort& port) { return matches(name, port.name); }))
      devices += (devices.empty() ? "" : ",") + name;
  }
  return devices;
}

std::string describe(std::initializer_list<const char*> prefixes,
                     std::initializer_list<const char*> names) {
  std::string text;
  for (const std::string prefix : prefixes) {
    for (const char* const name : names) {
      if (const std::string value = ucx_variable(prefix + name); !value.empty())
        text += fmt::format("{}UCX_{}{}={}", text.empty() ? "" : " ", prefix, name, value);
    }
  }
  return text;
}

}  // namespace

std::string ucx_variable(std::string_view name) {
  const char* const value = std::getenv(fmt::format("UCX_{}", name).c_str());
  return value != nullptr ? value : "";
}

UcxSettings message_settings(const net::Interface& interface, bool may_widen) {
  UcxSettings settings = unless_set({
      // Without error handling of its own, shared memory gives way to TCP.
      {"POSIX_ERROR_HANDLING", "y", {"MM_ERROR_HANDLING"}},
      {"SYSV_ERROR_HANDLING", "y", {"MM_ERROR_HANDLING"}},
      // Segments of 8 KiB cost a factor of three or more; in shared memory their length has 16
      // bits. Each peer has a worker, so the pools start small.
      {"POSIX_SEG_SIZE", "63k", {"MM_SEG_SIZE"}},
      {"POSIX_RX_BUFS_GROW", "80", {"MM_RX_BUFS_GROW"}},
      {"SYSV_SEG_SIZE", "63k", {"MM_SEG_SIZE"}},
      {"SYSV_RX_BUFS_GROW", "80", {"MM_RX_BUFS_GROW"}},
      {"TCP_TX_SEG_SIZE", "1m", {"TCP_RX_SEG_SIZE"}},
      {"TCP_RX_SEG_SIZE", "1m", {"TCP_TX_SEG_SIZE"}},
      // A peer that is cut off must not hold the node's thread in connect().
      {"TCP_CONN_NB", "y"},
      // The receiver reads, so a lost sender cannot write into a staging slot that has been reused.
      {"CUDA_IPC_ENABLE_GET_ZCOPY", "on"},
      {"RNDV_SCHEME", "get_zcopy"},
      // Some of these settings name transports that a machine lacks. What the user named must be
      // there.
      {"WARN_INVALID_CONFIG", "n", {"NET_DEVICES", "TLS"}},
  });
  const bool widened = may_widen && !ucx_variable("NET_DEVICES").empty();
  settings.push_back({"NET_DEVICES", widened ? users_tcp_devices() : interface.name});
  return settings;
}

UcxSettings rail_settings(const std::string& port) {
  UcxSettings settings = unless_set({
      // Reads take no buffers. Only connecting does, and UCX's defaults would pin 70 MiB for it.
      {"IB_RX_QUEUE_LEN", "256"},
      {"IB_RX_BUFS_GROW", "128"},
      {"IB_TX_BUFS_GROW", "128"},
      // A dead rail is given up in about 4 s. Soft-RoCE takes UCX's 7 retries to mean no end.
      {"RC_RETRY_COUNT", "6", {"RC_VERBS_RETRY_COUNT", "RC_MLX5_RETRY_COUNT"}},
      {"RC_TIMEOUT", "500ms", {"RC_VERBS_TIMEOUT", "RC_MLX5_TIMEOUT"}},
  });
  settings.insert(settings.end(),
                  {{"NET_DEVICES", port},
                   {"SHM_DEVICES", ""},
                   {"SELF_DEVICES", ""},
                   // With rendezvous on, a lane must be able to invalidate memory to carry reads.
                   {"RNDV_THRESH", "inf"},
                   // A read that the NIC cannot do must fail, not crawl through the two CPUs.
                   {"PROTO_EMULATION_ENABLE", "n"},
                   // mlx5 would hand the CPU reads of up to 64 bytes, which rules out GPU memory.
                   {"IB_TX_INLINE_RESP", "0"},
                   {"WARN_INVALID_CONFIG", "n"}});
  return settings;
}

bool is_allowed_device(const std::string& name) {
  const std::string list = ucx_variable("NET_DEVICES");
  if (list.empty()) return true;
  const bool negated = list.starts_with('^');
  return negated != std::ranges::any_of(split(list.substr(negated ? 1 : 0)),
                                        [&](const auto& entry) { return matches(entry, name); });
}

bool sender_may_write() {
  const std::set<std::string> on{"", "on", "y", "yes", "1"};
  const std::set<std::string> reads{"", "get_zcopy"};
  return !on.contains(ucx_variable("CUDA_IPC_ENABLE_GET_ZCOPY")) ||
         !reads.contains(ucx_variable("RNDV_SCHEME"));
}

std::string tcp_sizes() { return describe({"TCP_"}, {"TX_SEG_SIZE", "RX_SEG_SIZE"}); }

std::string shared_memory_sizes() {
  return describe({"", "MM_", "POSIX_", "SYSV_"}, {"SEG_SIZE", "FIFO_SIZE", "FIFO_ELEM_SIZE"});
}

}  // namespace kvferry::transport
