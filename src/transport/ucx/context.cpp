#include "transport/ucx/context.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>

namespace kvferry::transport {
namespace {

using core::Staging;

struct Setting {
  const char* name;
  const char* value;
  /// Another variable through which the user may have set the same.
  const char* alias = nullptr;
};

constexpr std::array kSettings{
    // Without error handling of its own, shared memory gives way to TCP.
    Setting{"POSIX_ERROR_HANDLING", "y", "UCX_MM_ERROR_HANDLING"},
    Setting{"SYSV_ERROR_HANDLING", "y", "UCX_MM_ERROR_HANDLING"},
    // Segments of 8 KiB cost a factor of three or more; in shared memory their length has 16 bits.
    // Each peer has a worker, so the pools start small.
    Setting{"POSIX_SEG_SIZE", "63k", "UCX_MM_SEG_SIZE"},
    Setting{"POSIX_RX_BUFS_GROW", "80", "UCX_MM_RX_BUFS_GROW"},
    Setting{"SYSV_SEG_SIZE", "63k", "UCX_MM_SEG_SIZE"},
    Setting{"SYSV_RX_BUFS_GROW", "80", "UCX_MM_RX_BUFS_GROW"},
    Setting{"TCP_TX_SEG_SIZE", "1m", "UCX_TCP_RX_SEG_SIZE"},
    Setting{"TCP_RX_SEG_SIZE", "1m", "UCX_TCP_TX_SEG_SIZE"},
    // A peer that is cut off must not hold the node's thread in connect().
    Setting{"TCP_CONN_NB", "y"},
    // The receiver reads, so a lost sender cannot write into a staging slot that has been reused.
    Setting{"CUDA_IPC_ENABLE_GET_ZCOPY", "on"},
    Setting{"RNDV_SCHEME", "get_zcopy"},
};

const char* user_value(const std::string& name) { return std::getenv(("UCX_" + name).c_str()); }

/// Whether the user has turned off what makes the receiver the one that copies over cuda_ipc.
bool sender_may_write() {
  const char* const get = user_value("CUDA_IPC_ENABLE_GET_ZCOPY");
  const char* const scheme = user_value("RNDV_SCHEME");
  const std::set<std::string_view> on{"on", "y", "yes", "1"};
  return (get != nullptr && !on.contains(get)) ||
         (scheme != nullptr && std::string_view(scheme) != "get_zcopy");
}

/// TCP on the node's interface alone. RDMA, like any interface, only if it is to leave the machine.
std::string network_devices(const net::Interface& interface,
                            const std::vector<UcxDevice>& devices) {
  std::set<std::string> names;
  for (const UcxDevice& device : devices) {
    if (device.rdma && !interface.loopback) names.insert(device.name);
  }
  std::string list = interface.name;
  for (const std::string& name : names) list += "," + name;
  return list;
}

ucs_memory_type_t memory_of(Staging staging) {
  return staging == Staging::kGpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

const UcxLibrary& load_for_this_thread() {
  UcxLibrary::capture_log_of_this_thread();
  return UcxLibrary::get();
}

}  // namespace

UcxContext::UcxContext(const NodeResources& node, const net::Interface& interface)
    : ucx_(load_for_this_thread()), devices_(ucx_.devices()) {
  ucp_config_t* read = nullptr;
  ucx_.check(ucx_.ucp_config_read(nullptr, nullptr, &read), "reading its settings");
  const UcxOwned<ucp_config_t*> config(read, ucx_.ucp_config_release);
  const auto set = [&](const Setting& setting) {
    if (user_value(setting.name) != nullptr) return;
    if (setting.alias != nullptr && std::getenv(setting.alias) != nullptr) return;
    // A release that lacks a setting says so here, and does without.
    static_cast<void>(ucx_.ucp_config_modify(read, setting.name, setting.value));
  };
  std::ranges::for_each(kSettings, set);
  // Some of these settings name transports that a machine lacks. What the user named must be there.
  if (user_value("NET_DEVICES") == nullptr && user_value("TLS") == nullptr) {
    set({"WARN_INVALID_CONFIG", "n"});
  }
  if (user_value("NET_DEVICES") == nullptr) {
    ucx_.check(
        ucx_.ucp_config_modify(read, "NET_DEVICES", network_devices(interface, devices_).c_str()),
        "confining it to the node's interface");
  }

  // Without the RMA feature, UCX has no handlers that would read or write any address for a peer.
  const ucp_params_t parameters{.field_mask = UCP_PARAM_FIELD_FEATURES,
                                .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  ucx_.check(ucx_.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &parameters, read, &context),
             "starting");
  context_ = {context, ucx_.ucp_cleanup};

  register_staging(Staging::kHost, node.staging[Staging::kHost]);
  ucp_context_attr_t attributes{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
  ucx_.check(ucx_.ucp_context_query(context, &attributes), "asking what memory it knows");
  if (node.staging[Staging::kGpu].size() > 0 &&
      (attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0) {
    register_staging(Staging::kGpu, node.staging[Staging::kGpu]);
  }
}

void UcxContext::register_staging(Staging staging, const gpu::Buffer& memory) {
  const ucp_mem_map_params_t parameters{.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                      UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                        .address = memory.data(),
                                        .length = memory.size(),
                                        .memory_type = memory_of(staging)};
  ucp_mem_h handle = nullptr;
  ucx_.check(ucx_.ucp_mem_map(get(), &parameters, &handle), "registering the staging memory");
  registrations_[staging] = {handle, [this](ucp_mem_h registration) {
                               static_cast<void>(ucx_.ucp_mem_unmap(get(), registration));
                             }};
}

ucp_request_param_t UcxContext::describe(Staging staging) const {
  return {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH,
          .memory_type = memory_of(staging),
          .memh = registrations_[staging].get()};
}

UcxContext::Routes UcxContext::routes_to(ucp_ep_h endpoint) const {
  std::array<ucp_transport_entry_t, 64> entries{};
  ucp_ep_attr_t attributes{.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS};
  attributes.transports = {entries.data(), entries.size(), sizeof(ucp_transport_entry_t)};
  ucx_.check(ucx_.ucp_ep_query(endpoint, &attributes), "asking what reaches the peer");

  // UCX lists lanes without their uses. Bulk data takes the fastest that suits its memory.
  Routes routes;
  int host_rank = -1;
  for (const ucp_transport_entry_t& entry :
       std::span(entries).first(attributes.transports.num_entries)) {
    const std::string transport = entry.transport_name;
    if (transport == "cuda_ipc" && !sender_may_write()) {
      routes.gpu = {.name = "ucx/cuda_ipc", .staging = Staging::kGpu, .local = true, .max_sms = 0};
    }
    if (transport.starts_with("cuda")) continue;
    const auto device =
        std::ranges::find(devices_, std::string(entry.device_name), &UcxDevice::name);
    const bool rdma = device != devices_.end() && device->rdma;
    const bool datagram = transport.starts_with("ud");  // only ever sets up the others
    const int rank = transport == "tcp" || datagram ? 0 : rdma ? 2 : 1;
    if (rank > host_rank) {
      host_rank = rank;
      routes.host = {.name = "ucx/" + transport, .local = rank == 1};
    }
    if (rank == 2 && device->reaches_gpu && !routes.gpu) {
      routes.gpu = {.name = "ucx/" + transport, .staging = Staging::kGpu};
    }
  }
  return routes;
}

}  // namespace kvferry::transport
