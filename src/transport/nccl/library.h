#pragma once

#include <nccl.h>

#include <string>

namespace kvferry::transport {

// clang-format off
#define KVFERRY_NCCL_CALLS(CALL)                                                        \
  CALL(ncclCommAbort) CALL(ncclCommGetAsyncError) CALL(ncclCommInitRankConfig)          \
  CALL(ncclGetErrorString) CALL(ncclGetLastError) CALL(ncclGetUniqueId)                 \
  CALL(ncclGetVersion) CALL(ncclRecv) CALL(ncclSend)
// clang-format on

/// NCCL, loaded at run time so that a copy which PyTorch has loaded is shared.
class NcclLibrary {
 public:
  /// Throws std::runtime_error, saying what to install. Safe to call from any thread.
  static const NcclLibrary& get();

  // NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name.
#define KVFERRY_DECLARE(call) decltype(&::call) call = nullptr;
  KVFERRY_NCCL_CALLS(KVFERRY_DECLARE)
#undef KVFERRY_DECLARE

  /// Such as "2.28.9".
  const std::string& version() const { return version_; }

  /// Throws std::runtime_error unless `result` is a success or says that the call is under way.
  void check(ncclResult_t result, const char* doing) const;

 private:
  NcclLibrary();

  std::string version_;
};

}  // namespace kvferry::transport
