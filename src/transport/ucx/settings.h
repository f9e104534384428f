#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "net/address.h"

// What UCX is told, and what the user's UCX_* variables leave of that.

namespace kvferry::transport {

struct UcxSetting {
  std::string name;
  std::string value;
};

using UcxSettings = std::vector<UcxSetting>;

/// UCX_`name`, or empty.
std::string ucx_variable(std::string_view name);

/// For shared memory, cuda_ipc and TCP. TCP stays on `interface`, unless UCX_NET_DEVICES may widen
/// that and does.
UcxSettings message_settings(const net::Interface& interface, bool may_widen);

/// For reads through one RDMA port, and nothing else.
UcxSettings rail_settings(const std::string& port);

/// Whether UCX_NET_DEVICES lets a device be used.
bool is_allowed_device(const std::string& name);

/// Whether the user has turned off what makes the receiver the one that copies over cuda_ipc.
bool sender_may_write();

/// The user's variables that size a transport's buffers, as text. UCX assumes without a check that
/// its peer has the same, and overruns smaller ones.
std::string tcp_sizes();
std::string shared_memory_sizes();

}  // namespace kvferry::transport
