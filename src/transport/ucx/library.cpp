#include "transport/ucx/library.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <ucs/debug/log_def.h>
#include <uct/api/uct.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "base/log.h"
#include "transport/ucx/ports.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace kvferry::transport {
namespace {

constexpr const char* kAdvice =
    "install UCX 1.19 or newer, or `pip install libucx-cu13`, or name its lib folder in "
    "KVFERRY_UCX_DIR";

thread_local bool captures_log = false;
thread_local std::string last_complaint;

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

template <typename Call>
Call* find(void* handle, const char* name) {
  void* const address = dlsym(handle, name);
  if (address == nullptr) throw std::runtime_error(fmt::format("UCX lacks {}; {}", name, kAdvice));
  return reinterpret_cast<Call*>(address);
}

#define KVFERRY_FIND(call) find<decltype(::call)>(handle_, #call)

using Version = std::array<unsigned, 3>;
constexpr Version kOldest{1, 19, 0};

Version version_of(void* handle) {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  find<decltype(ucp_get_version)>(handle, "ucp_get_version")(&major, &minor, &patch);
  return {major, minor, patch};
}

std::string to_string(const Version& version) {
  return fmt::format("{}.{}.{}", version[0], version[1], version[2]);
}

/// Sets a variable for its own lifetime.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value, bool overwrite) : name_(name) {
    if (const char* const before = std::getenv(name)) before_ = before;
    setenv(name, value, overwrite ? 1 : 0);
  }
  ~ScopedVariable() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;

 private:
  const char* name_;
  std::optional<std::string> before_;
};

using Handle = std::unique_ptr<void, int (*)(void*)>;
enum class Purpose { kAskVersion, kUse };

/// The folder's libucp, which holds the other parts.
Handle open(const std::string& folder, Purpose purpose) {
  // UCX reads these as it loads. By default it would take the process's signals and patch its
  // allocator, and probing cma would let the user's other processes trace this one. A UCX that is
  // to be unloaded again must have no patch and no module, whatever the user has set.
  const bool brief = purpose == Purpose::kAskVersion;
  const ScopedVariable signals("UCX_DEBUG_SIGNO", "0", brief);
  const ScopedVariable errors("UCX_HANDLE_ERRORS", "none", brief);
  const ScopedVariable hooks("UCX_MEM_EVENTS", "no", brief);
  const ScopedVariable modules("UCX_MODULES", brief ? "none" : "^cma", brief);

  // Each by its path, so that the library path cannot mix in the parts of another UCX.
  const auto open_part = [&](const char* part) {
    return Handle(dlopen(fmt::format("{}/lib{}.so.0", folder, part).c_str(), RTLD_LAZY), dlclose);
  };
  // libucm and libucs need each other. Where libucm binds its symbols at once, as conda-forge's
  // does, it cannot be opened alone, and comes with libucs.
  Handle last = open_part("ucm");
  for (const char* const part : {"ucs", "uct", "ucp"}) {
    Handle next = open_part(part);
    if (!next) throw std::runtime_error(dlerror());
    last = std::move(next);
  }
  return last;
}

/// Why the folder's UCX will not do, if it will not. It is loaded only to be asked.
std::optional<std::string> objection_to(const std::string& folder) {
#ifdef __SANITIZE_ADDRESS__
  const __lsan::ScopedDisabler known_leak;  // a UCX that is unloaded leaves 6 KiB behind
#endif
  try {
    const Version version = version_of(open(folder, Purpose::kAskVersion).get());
    if (version >= kOldest) return std::nullopt;
    return fmt::format("{} has UCX {}", folder, to_string(version));
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

bool has_verbs(const std::filesystem::path& folder) {
  return access((folder / "ucx/libuct_ib.so.0").c_str(), F_OK) == 0;
}

std::vector<std::string> candidate_folders() {
  std::istringstream list(fmt::format(
      "{}:/usr/local/lib:/usr/lib/x86_64-linux-gnu:/usr/lib/aarch64-linux-gnu:/usr/lib64:/usr/lib:"
      "/opt/hpcx/ucx/lib:{}:{}",
      variable("LD_LIBRARY_PATH"), variable("KVFERRY_UCX_FALLBACK_DIR"), KVFERRY_UCX_LIBRARY_DIR));
  std::vector<std::string> folders;
  for (std::string folder; std::getline(list, folder, ':');) {
    if (!folder.empty() && access((folder + "/libucp.so.0").c_str(), F_OK) == 0)
      folders.push_back(folder);
  }
  if (has_rdma_devices()) std::stable_partition(folders.begin(), folders.end(), has_verbs);
  return folders;
}

std::string choose_folder() {
  if (std::string named = variable("KVFERRY_UCX_DIR"); !named.empty()) {
    const auto objection = objection_to(named);
    if (!objection) return named;
    throw std::runtime_error(
        fmt::format("KVFERRY_UCX_DIR names no usable UCX: {}; {}", *objection, kAdvice));
  }
  std::string objections;
  for (const std::string& folder : candidate_folders()) {
    const auto objection = objection_to(folder);
    if (!objection) return folder;
    log::info("passed over a UCX: {}", *objection);
    objections += *objection + "; ";
    // Any part that stays holds libucm, and the next UCX would be linked to it.
    if (Handle(dlopen("libucm.so.0", RTLD_LAZY | RTLD_NOLOAD), dlclose)) {
      throw std::runtime_error(fmt::format("{}it cannot be unloaded; {}", objections, kAdvice));
    }
  }
  throw std::runtime_error(fmt::format("no recent UCX was found; {}{}", objections, kAdvice));
}

void* load() {
  if (void* const loaded = dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD)) return loaded;
  return open(choose_folder(), Purpose::kUse).release();
}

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
  version_ = to_string(version_of(handle_));
  Dl_info info{};
  path_ = dladdr(dlsym(handle_, "ucp_get_version"), &info) != 0 ? info.dli_fname : "libucp.so.0";
  if (version_of(handle_) < kOldest) {
    throw std::runtime_error(
        fmt::format("this process has loaded UCX {} from {}, which is too old; if Open MPI loaded "
                    "it, run with `--mca pml ob1 --mca osc ^ucx`; otherwise {}",
                    version_, path_, kAdvice));
  }

#define KVFERRY_RESOLVE(call) call = KVFERRY_FIND(call);
  KVFERRY_UCP_CALLS(KVFERRY_RESOLVE)
#undef KVFERRY_RESOLVE
  if (variable("UCX_LOG_LEVEL").empty()) KVFERRY_FIND(ucs_log_push_handler)(on_log);
  log::info("loaded UCX {} from {}", version_, path_);
}

bool UcxLibrary::has_verbs_module() const {
  return has_verbs(std::filesystem::path(path_).parent_path());
}

void UcxLibrary::capture_log_of_this_thread() { captures_log = true; }

void UcxLibrary::check(ucs_status_t status, const char* doing) const {
  if (status == UCS_OK) return;
  const std::string detail = std::exchange(last_complaint, {});
  throw std::runtime_error(fmt::format("UCX error while {}: {}{}", doing, ucs_status_string(status),
                                       detail.empty() ? "" : " (" + detail + ")"));
}

std::vector<std::string> UcxLibrary::transports() const {
  std::vector<std::string> names;
  const auto add_domain = [&](uct_component_h component, const char* name) {
    uct_md_config_t* config = nullptr;
    check(KVFERRY_FIND(uct_md_config_read)(component, nullptr, nullptr, &config),
          "reading its settings");
    uct_md_h opened = nullptr;
    const ucs_status_t status = KVFERRY_FIND(uct_md_open)(component, name, config, &opened);
    KVFERRY_FIND(uct_config_release)(config);
    if (status != UCS_OK) return;  // UCX passes over such a device too
    const std::unique_ptr<uct_md, void (*)(uct_md_h)> domain(opened, KVFERRY_FIND(uct_md_close));

    uct_tl_resource_desc_t* list = nullptr;
    unsigned count = 0;
    check(KVFERRY_FIND(uct_md_query_tl_resources)(opened, &list, &count), "listing its transports");
    for (const uct_tl_resource_desc_t& resource : std::span(list, count)) {
      if (std::ranges::count(names, resource.tl_name) == 0) names.emplace_back(resource.tl_name);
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
  return names;
}

}  // namespace kvferry::transport
