#pragma once

#include <ucp/api/ucp.h>

#include <string>
#include <vector>

namespace kvferry::transport {

// clang-format off
#define KVFERRY_UCP_CALLS(CALL)                                                                   \
  CALL(ucp_am_recv_data_nbx) CALL(ucp_am_send_nbx) CALL(ucp_cleanup) CALL(ucp_config_modify)      \
  CALL(ucp_config_read) CALL(ucp_config_release) CALL(ucp_context_query) CALL(ucp_ep_close_nbx)   \
  CALL(ucp_ep_create) CALL(ucp_ep_query) CALL(ucp_get_version) CALL(ucp_init_version)             \
  CALL(ucp_mem_map) CALL(ucp_mem_unmap) CALL(ucp_request_check_status) CALL(ucp_request_free)     \
  CALL(ucp_worker_arm) CALL(ucp_worker_create) CALL(ucp_worker_destroy) CALL(ucp_worker_get_efd)  \
  CALL(ucp_worker_progress) CALL(ucp_worker_query) CALL(ucp_worker_release_address)               \
  CALL(ucp_worker_set_am_recv_handler) CALL(ucp_worker_signal) CALL(ucp_ep_rkey_unpack)           \
  CALL(ucp_get_nbx) CALL(ucp_rkey_buffer_release) CALL(ucp_rkey_destroy) CALL(ucp_rkey_pack)      \
  CALL(ucs_status_string)
// clang-format on

/// UCX, chosen and loaded at run time, because every release has the same SONAME and a process can
/// hold only one. In order: a copy that is loaded already, $KVFERRY_UCX_DIR, a recent one of the
/// system's, $KVFERRY_UCX_FALLBACK_DIR, and the one that this build was compiled against. On a
/// machine with RDMA ports, those of the last three that have the verbs module come first.
class UcxLibrary {
 public:
  /// Throws std::runtime_error, saying what to install. Safe to call from any thread.
  static const UcxLibrary& get();

  // NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name.
#define KVFERRY_DECLARE(call) decltype(&::call) call = nullptr;
  KVFERRY_UCP_CALLS(KVFERRY_DECLARE)
#undef KVFERRY_DECLARE

  const std::string& path() const { return path_; }
  const std::string& version() const { return version_; }
  /// Those that have a device on this machine, such as "tcp" and "rc_mlx5".
  std::vector<std::string> transports() const;
  bool has_verbs_module() const;

  /// These take whatever a call that begins a request has returned.
  ucs_status_t status_of(ucs_status_ptr_t request) const {
    return UCS_PTR_IS_PTR(request) ? ucp_request_check_status(request) : UCS_PTR_STATUS(request);
  }
  void free_request(ucs_status_ptr_t request) const {
    if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
  }

  /// Throws std::runtime_error unless `status` is a success.
  void check(ucs_status_t status, const char* doing) const;

  /// UCX prints its complaints on standard output. From now on those of this thread go to our log
  /// and into the next error instead, unless UCX_LOG_LEVEL is set.
  static void capture_log_of_this_thread();

 private:
  UcxLibrary();

  void* handle_;
  std::string path_;
  std::string version_;
};

}  // namespace kvferry::transport
