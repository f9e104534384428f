#include "transport/ucx/library.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <ucs/debug/log_def.h>
#include <uct/api/uct.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>
#include <span>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "base/log.h"

namespace kvferry::transport {
namespace {

constexpr unsigned kOldestMinor = 19;
constexpr const char* kAdvice =
    "install UCX 1.19 or newer, or `pip install libucx-cu13`, or name its lib folder in "
    "KVFERRY_UCX_DIR";

thread_local bool captures_log = false;
thread_local std::string last_complaint;

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// Reads the version out of the file, since an old UCX cannot be unloaded again.
bool is_recent(const std::string& folder) {
  std::ostringstream file;
  file << std::ifstream(folder + "/libucp.so.0", std::ios::binary).rdbuf();
  const std::string bytes = std::move(file).str();
  for (size_t at = bytes.find("1."); at != std::string::npos; at = bytes.find("1.", at + 1)) {
    std::istringstream text(bytes.substr(at + 2, 5));
    unsigned minor = 0;
    unsigned patch = 0;
    if (text >> minor && text.get() == '.' && text >> patch && text.get() == '\0') {
      return minor >= kOldestMinor;
    }
  }
  return false;
}

std::string choose_folder() {
  if (std::string chosen = variable("KVFERRY_UCX_DIR"); !chosen.empty()) return chosen;
  std::istringstream folders(fmt::format(
      "{}:/usr/local/lib:/usr/lib/x86_64-linux-gnu:/usr/lib/aarch64-linux-gnu:/usr/lib64:/usr/lib:"
      "/opt/hpcx/ucx/lib:{}:{}",
      variable("LD_LIBRARY_PATH"), variable("KVFERRY_UCX_FALLBACK_DIR"), KVFERRY_UCX_LIBRARY_DIR));
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (!folder.empty() && is_recent(folder)) return folder;
  }
  throw std::runtime_error(fmt::format("no recent UCX was found; {}", kAdvice));
}

/// Sets a variable for its own lifetime, unless the user has set it.
class DefaultVariable {
 public:
  DefaultVariable(const char* name, const char* value)
      : name_(std::getenv(name) == nullptr && setenv(name, value, 0) == 0 ? name : nullptr) {}
  ~DefaultVariable() {
    if (name_ != nullptr) unsetenv(name_);
  }
  DefaultVariable(const DefaultVariable&) = delete;
  DefaultVariable& operator=(const DefaultVariable&) = delete;

 private:
  const char* name_;
};

void* load() {
  if (void* const loaded = dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD)) return loaded;

  // UCX reads these once, as it loads. By default it would take the process's signals and patch its
  // allocator, and probing cma would let the user's other processes trace this one.
  const DefaultVariable signals("UCX_DEBUG_SIGNO", "0");
  const DefaultVariable errors("UCX_HANDLE_ERRORS", "none");
  const DefaultVariable hooks("UCX_MEM_EVENTS", "no");
  const DefaultVariable modules("UCX_MODULES", "^cma");
  const std::string folder = choose_folder();
  void* handle = nullptr;
  // Each by its path, so that the library path cannot mix in the parts of another UCX.
  for (const char* const part : {"ucm", "ucs", "uct", "ucp"}) {
    handle = dlopen(fmt::format("{}/lib{}.so.0", folder, part).c_str(), RTLD_LAZY);
    if (handle != nullptr) continue;
    const bool named = !variable("KVFERRY_UCX_DIR").empty();
    throw std::runtime_error(fmt::format(
        "{}{}; {}", named ? "KVFERRY_UCX_DIR names no usable UCX: " : "", dlerror(), kAdvice));
  }
  return handle;
}

template <typename Call>
Call* find(void* handle, const char* name) {
  void* const address = dlsym(handle, name);
  if (address == nullptr) throw std::runtime_error(fmt::format("UCX lacks {}; {}", name, kAdvice));
  return reinterpret_cast<Call*>(address);
}

#define KVFERRY_FIND(call) find<decltype(::call)>(handle_, #call)

ucs_log_func_rc_t on_log(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                         ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                         const char* format, va_list arguments) {
  if (!captures_log || level == UCS_LOG_LEVEL_FATAL || level > UCS_LOG_LEVEL_DIAG) {
    return UCS_LOG_FUNC_RC_CONTINUE;
  }
  std::array<char, 1024> text{};
  static_cast<void>(std::vsnprintf(text.data(), text.size(), format, arguments));
  // UCX goes on without a device or transport that the user named, perhaps much slower.
  const bool missing = std::strstr(text.data(), "not available, please use") != nullptr;
  log::at(missing ? log::Level::kWarn : log::Level::kDebug, "UCX: {}", text.data());
  last_complaint = text.data();
  return UCS_LOG_FUNC_RC_STOP;
}

}  // namespace

const UcxLibrary& UcxLibrary::get() {
  static const UcxLibrary* const kLibrary = new UcxLibrary;  // nodes may outlast static destructors
  return *kLibrary;
}

UcxLibrary::UcxLibrary() : handle_(load()) {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  const auto get_version = KVFERRY_FIND(ucp_get_version);
  get_version(&major, &minor, &patch);
  version_ = fmt::format("{}.{}.{}", major, minor, patch);
  Dl_info info{};
  path_ = dladdr(reinterpret_cast<void*>(get_version), &info) != 0 ? info.dli_fname : "libucp.so.0";
  if (major == 1 && minor < kOldestMinor) {
    throw std::runtime_error(
        fmt::format("this process has loaded UCX {} from {}, and kvferry needs 1.{}; if Open MPI "
                    "loaded it, run "
                    "with `--mca pml ob1 --mca osc ^ucx`; otherwise {}",
                    version_, path_, kOldestMinor, kAdvice));
  }

#define KVFERRY_RESOLVE(call) call = KVFERRY_FIND(call);
  KVFERRY_UCP_CALLS(KVFERRY_RESOLVE)
#undef KVFERRY_RESOLVE
  if (variable("UCX_LOG_LEVEL").empty()) KVFERRY_FIND(ucs_log_push_handler)(on_log);
  log::info("loaded UCX {} from {}", version_, path_);
}

void UcxLibrary::capture_log_of_this_thread() { captures_log = true; }

void UcxLibrary::check(ucs_status_t status, const char* doing) const {
  if (status == UCS_OK) return;
  const std::string detail = std::exchange(last_complaint, {});
  throw std::runtime_error(fmt::format("UCX error while {}: {}{}", doing, ucs_status_string(status),
                                       detail.empty() ? "" : " (" + detail + ")"));
}

std::vector<UcxDevice> UcxLibrary::devices() const {
  std::vector<UcxDevice> devices;
  const auto add_domain = [&](uct_component_h component, const char* name) {
    uct_md_config_t* config = nullptr;
    check(KVFERRY_FIND(uct_md_config_read)(component, nullptr, nullptr, &config),
          "reading its settings");
    uct_md_h opened = nullptr;
    const ucs_status_t status = KVFERRY_FIND(uct_md_open)(component, name, config, &opened);
    KVFERRY_FIND(uct_config_release)(config);
    if (status != UCS_OK) return;  // UCX passes over such a device too
    const std::unique_ptr<uct_md, void (*)(uct_md_h)> domain(opened, KVFERRY_FIND(uct_md_close));

    uct_md_attr_t attributes{};
    check(KVFERRY_FIND(uct_md_query)(opened, &attributes), "asking about a device");
    const bool reaches_gpu = (attributes.cap.reg_mem_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0 ||
                             (attributes.cap.flags & UCT_MD_FLAG_REG_DMABUF) != 0;
    uct_tl_resource_desc_t* list = nullptr;
    unsigned count = 0;
    check(KVFERRY_FIND(uct_md_query_tl_resources)(opened, &list, &count), "listing its transports");
    for (const uct_tl_resource_desc_t& resource : std::span(list, count)) {
      const std::string transport = resource.tl_name;
      devices.push_back({transport, resource.dev_name,
                         resource.dev_type == UCT_DEVICE_TYPE_NET && transport != "tcp",
                         reaches_gpu});
    }
    KVFERRY_FIND(uct_release_tl_resource_list)(list);
  };

  uct_component_h* list = nullptr;
  unsigned count = 0;
  check(KVFERRY_FIND(uct_query_components)(&list, &count), "listing its components");
  const std::vector components(list, list + count);
  KVFERRY_FIND(uct_release_component_list)(list);
  for (uct_component_h component : components) {
    uct_component_attr_t attributes{.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
    check(KVFERRY_FIND(uct_component_query)(component, &attributes), "counting its devices");
    std::vector<uct_md_resource_desc_t> domains(attributes.md_resource_count);
    attributes.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    attributes.md_resources = domains.data();
    check(KVFERRY_FIND(uct_component_query)(component, &attributes), "listing its devices");
    for (const uct_md_resource_desc_t& domain : domains) add_domain(component, domain.md_name);
  }
  return devices;
}

}  // namespace kvferry::transport
