#include "transport/nccl/library.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <stdexcept>

#include "base/log.h"

namespace kvferry::transport {
namespace {

/// Older ones keep one job for all the non-blocking communicators of a thread.
constexpr int kOldestVersion = NCCL_VERSION(2, 27, 0);
constexpr const char* kAdvice =
    "put libnccl.so.2, 2.27 or newer, on the library path, or import torch first";

void* find(void* handle, const char* name) {
  void* const address = dlsym(handle, name);
  if (address == nullptr) throw std::runtime_error(fmt::format("NCCL lacks {}; {}", name, kAdvice));
  return address;
}

}  // namespace

const NcclLibrary& NcclLibrary::get() {
  static const NcclLibrary* const kLibrary =
      new NcclLibrary;  // aborts may outlast static destructors
  return *kLibrary;
}

NcclLibrary::NcclLibrary() {
  void* const handle = dlopen("libnccl.so.2", RTLD_LAZY);
  if (handle == nullptr) throw std::runtime_error(fmt::format("{}; {}", dlerror(), kAdvice));
#define KVFERRY_RESOLVE(call) call = reinterpret_cast<decltype(call)>(find(handle, #call));
  KVFERRY_NCCL_CALLS(KVFERRY_RESOLVE)
#undef KVFERRY_RESOLVE

  int version = 0;
  check(ncclGetVersion(&version), "asking for its version");
  version_ = fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  if (version < kOldestVersion) {
    throw std::runtime_error(fmt::format("NCCL {} is too old; {}", version_, kAdvice));
  }
  log::info("loaded NCCL {}", version_);
}

void NcclLibrary::check(ncclResult_t result, const char* doing) const {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string detail = ncclGetLastError(nullptr);
  const bool one_gpu = detail.find("GPU") != std::string::npos && result == ncclInvalidUsage;
  throw std::runtime_error(fmt::format(
      "NCCL error while {}: {}{}{}", doing, ncclGetErrorString(result),
      detail.empty() ? "" : " (" + detail + ")",
      one_gpu ? "; two processes on one GPU each need an NCCL_HOSTID of their own" : ""));
}

}  // namespace kvferry::transport
