#include "transport/ucx/context.h"

#include <array>
#include <span>
#include <stdexcept>

#include "transport/ucx/system_limits.h"

namespace kvferry::transport {
namespace {

using core::Staging;

ucs_memory_type_t memory_of(Staging staging) {
  return staging == Staging::kGpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

const UcxLibrary& load_for_this_thread() {
  require_descriptors();
  UcxLibrary::capture_log_of_this_thread();
  return UcxLibrary::get();
}

}  // namespace

UcxContext::UcxContext(const NodeResources& node, uint64_t feature, const UcxSettings& settings)
    : ucx_(load_for_this_thread()) {
  ucp_config_t* read = nullptr;
  ucx_.check(ucx_.ucp_config_read(nullptr, nullptr, &read), "reading its settings");
  const UcxOwned<ucp_config_t*> config(read, ucx_.ucp_config_release);
  for (const auto& [name, value] : settings) {
    const ucs_status_t status = ucx_.ucp_config_modify(read, name.c_str(), value.c_str());
    // A release that lacks a setting says so here, and can do without all but these.
    if (name.ends_with("_DEVICES")) ucx_.check(status, "confining it to the node's devices");
  }

  const ucp_params_t parameters{
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
      .features = feature | UCP_FEATURE_WAKEUP,
      .mt_workers_shared = 1};
  ucp_context_h context = nullptr;
  ucx_.check(ucx_.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &parameters, read, &context),
             "starting");
  context_ = {context, ucx_.ucp_cleanup};

  register_staging(Staging::kHost, node.staging[Staging::kHost]);
  if (node.staging[Staging::kGpu].size() == 0) return;
  try {
    ucp_context_attr_t attributes{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    ucx_.check(ucx_.ucp_context_query(context, &attributes), "asking what memory it knows");
    if ((attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) == 0)
      throw std::runtime_error("UCX has no CUDA module, or UCX_TLS leaves it out");
    register_staging(Staging::kGpu, node.staging[Staging::kGpu]);
  } catch (const std::runtime_error& error) {
    gpu_shortfall_ = error.what();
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
  ucx_.check(ucx_.ucp_mem_map(context_.get(), &parameters, &handle),
             "registering the staging memory");
  registrations_[staging] = {handle, [this](ucp_mem_h registration) {
                               static_cast<void>(ucx_.ucp_mem_unmap(context_.get(), registration));
                             }};
}

ucp_request_param_t UcxContext::describe(Staging staging) const {
  return {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH,
          .memory_type = memory_of(staging),
          .memh = registrations_[staging].get()};
}

std::vector<uint8_t> UcxContext::key_of(Staging staging) const {
  if (!registrations_[staging]) return {};
  void* key = nullptr;
  size_t bytes = 0;
  ucx_.check(ucx_.ucp_rkey_pack(context_.get(), registrations_[staging].get(), &key, &bytes),
             "packing a memory key");
  const UcxOwned<void*> owned(key, ucx_.ucp_rkey_buffer_release);
  return {static_cast<uint8_t*>(key), static_cast<uint8_t*>(key) + bytes};
}

UcxOwned<ucp_worker_h> UcxContext::make_worker() const {
  require_descriptors();
  const ucp_worker_params_t parameters{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                       .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  ucx_.check(ucx_.ucp_worker_create(context_.get(), &parameters, &worker), "making a worker");
  return {worker, ucx_.ucp_worker_destroy};
}

std::vector<uint8_t> UcxContext::address_of(ucp_worker_h worker) const {
  ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  ucx_.check(ucx_.ucp_worker_query(worker, &attributes), "asking for its address");
  const UcxOwned<ucp_address_t*> owned(attributes.address, [&](ucp_address_t* address) {
    ucx_.ucp_worker_release_address(worker, address);
  });
  const auto* const start = reinterpret_cast<const uint8_t*>(attributes.address);
  return {start, start + attributes.address_length};
}

ucp_ep_h UcxContext::connect(ucp_worker_h worker, const std::vector<uint8_t>& address,
                             ucp_err_handler_t on_error) const {
  const ucp_ep_params_t parameters{
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = reinterpret_cast<const ucp_address_t*>(address.data()),
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = on_error};
  ucp_ep_h endpoint = nullptr;
  ucx_.check(ucx_.ucp_ep_create(worker, &parameters, &endpoint),
             "connecting (can each side reach the other?)");
  return endpoint;
}

ucs_status_ptr_t UcxContext::abort(ucp_ep_h endpoint) const {
  const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};
  return ucx_.ucp_ep_close_nbx(endpoint, &force);
}

std::vector<std::string> UcxContext::transports_of(ucp_ep_h endpoint) const {
  std::array<ucp_transport_entry_t, 64> entries{};
  ucp_ep_attr_t attributes{.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS};
  attributes.transports = {entries.data(), entries.size(), sizeof(ucp_transport_entry_t)};
  ucx_.check(ucx_.ucp_ep_query(endpoint, &attributes), "asking what reaches the peer");
  std::vector<std::string> names;
  for (const auto& entry : std::span(entries).first(attributes.transports.num_entries))
    names.emplace_back(entry.transport_name);
  return names;
}

}  // namespace kvferry::transport
