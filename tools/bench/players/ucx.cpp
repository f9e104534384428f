// A rank that uses UCX alone, tuned and with peer error handling, as a yardstick.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "bench/players/player.h"
#include "transport/ucx/context.h"

namespace kvferry::bench {
namespace {

using transport::UcxLibrary;
using transport::UcxOwned;

/// A call that the engine has no use for, from the UCX that it has loaded.
template <typename Call>
Call* find_in_ucx(const char* name) {
  static void* const kHandle = dlopen(UcxLibrary::get().path().c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* const address = kHandle != nullptr ? dlsym(kHandle, name) : nullptr;
  if (address == nullptr) throw std::runtime_error(std::string("UCX lacks ") + name);
  return reinterpret_cast<Call*>(address);
}

#define KVFERRY_UCX(call) find_in_ucx<decltype(::call)>(#call)

/// A greeting is this, the pool's remote key and the worker's address.
struct GreetingHead {
  uint64_t pool_address = 0;
  uint64_t key_bytes = 0;
};

class UcxPlayer final : public Player {
 public:
  explicit UcxPlayer(const Assignment& assignment) : Player(assignment) {
    start_context();
    const ucp_worker_params_t parameters{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                         .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_worker_h worker = nullptr;
    ucx_.check(ucx_.ucp_worker_create(context_.get(), &parameters, &worker), "making a worker");
    worker_ = {worker, ucx_.ucp_worker_destroy};
  }

  Greeting greeting() const override {
    void* key = nullptr;
    size_t key_bytes = 0;
    ucx_.check(ucx_.ucp_rkey_pack(context_.get(), registration_.get(), &key, &key_bytes),
               "packing a key");
    ucp_worker_attr_t worker{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucx_.check(ucx_.ucp_worker_query(worker_.get(), &worker), "asking for its address");

    const GreetingHead head{std::bit_cast<uint64_t>(pool().bytes().data()), key_bytes};
    Greeting bytes(sizeof head + key_bytes + worker.address_length);
    std::memcpy(bytes.data(), &head, sizeof head);
    std::memcpy(&bytes[sizeof head], key, key_bytes);
    std::memcpy(&bytes[sizeof head + key_bytes], worker.address, worker.address_length);
    ucx_.ucp_rkey_buffer_release(key);
    ucx_.ucp_worker_release_address(worker_.get(), worker.address);
    return bytes;
  }

  void meet(const Greeting& peer) override {
    std::memcpy(&peer_, peer.data(), sizeof peer_);
    // A lost peer fails the requests, which is enough.
    const ucp_err_handler_cb_t ignore = [](void*, ucp_ep_h, ucs_status_t) {};
    const ucp_ep_params_t parameters{
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<const ucp_address_t*>(&peer.at(sizeof peer_ + peer_.key_bytes)),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {ignore, nullptr}};
    ucx_.check(ucx_.ucp_ep_create(worker_.get(), &parameters, &endpoint_), "connecting");
    // Lanes may change until the two ends have agreed, and a key belongs to them.
    pass_word(sends());
    pass_word(!sends());
    if (!gets() || sends()) return;
    if (scenario().device.is_cuda()) require_cuda_ipc();
    ucp_rkey_h key = nullptr;
    ucx_.check(ucx_.ucp_ep_rkey_unpack(endpoint_, &peer[sizeof peer_], &key), "unpacking a key");
    peer_key_ = {key, ucx_.ucp_rkey_destroy};
  }

  Reply run(double start_s) override {
    const std::vector<Get> list = gets() && !sends() ? list_gets() : std::vector<Get>();
    if (sends()) sleep_until_s(start_s);
    Timing timing{.called_s = now_s()};
    if (gets()) {
      pass_word(sends());
      get_pages(list);
    } else {
      pass(sends(), pool().bytes(), describe_pool());
    }
    timing.returned_s = timing.done_s = now_s();
    // The sender keeps making progress until the receiver has everything.
    pass_word(!sends());
    return {.timings = {timing}};
  }

 private:
  /// Offsets into the two pools.
  struct Get {
    int64_t local = 0;
    int64_t remote = 0;
  };

  bool gets() const { return scenario().carrier == Carrier::kUcxGets; }

  ucs_memory_type_t memory_type() const {
    return scenario().device.is_cuda() ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
  }

  void start_context() {
    // ucp_config_modify refuses the settings of a module that is not loaded yet.
    if (scenario().device.is_cuda()) setenv("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on", 1);
    ucp_config_t* read = nullptr;
    ucx_.check(ucx_.ucp_config_read(nullptr, nullptr, &read), "reading its settings");
    const UcxOwned<ucp_config_t*> config(read, ucx_.ucp_config_release);
    const auto set = [&](const char* name, const char* value) {
      ucx_.check(ucx_.ucp_config_modify(read, name, value), name);
    };
    set("NET_DEVICES", "lo");
    set("WARN_INVALID_CONFIG", "n");
    if (gets()) {
      set("POSIX_ERROR_HANDLING", "y");
      // With rendezvous, peer error handling rules out some lanes for gets.
      set("RNDV_THRESH", "inf");
    } else {
      set("TCP_TX_SEG_SIZE", "1m");
      set("TCP_RX_SEG_SIZE", "1m");
    }
    const ucp_params_t parameters{.field_mask = UCP_PARAM_FIELD_FEATURES,
                                  .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA};
    ucp_context_h context = nullptr;
    ucx_.check(ucx_.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &parameters, read, &context),
               "starting");
    context_ = {context, ucx_.ucp_cleanup};

    const ucp_mem_map_params_t memory{.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                    UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                      .address = pool().bytes().data(),
                                      .length = pool().bytes().size(),
                                      .memory_type = memory_type()};
    ucp_mem_h handle = nullptr;
    ucx_.check(ucx_.ucp_mem_map(context, &memory, &handle), "registering the pool");
    registration_ = {handle, [this](ucp_mem_h registration) {
                       static_cast<void>(ucx_.ucp_mem_unmap(context_.get(), registration));
                     }};
  }

  /// Without it UCX emulates the gets, ten times more slowly, which would flatter the engine.
  void require_cuda_ipc() const {
    std::array<ucp_transport_entry_t, 64> lanes{};
    ucp_ep_attr_t attributes{.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS};
    attributes.transports = {lanes.data(), lanes.size(), sizeof(ucp_transport_entry_t)};
    ucx_.check(ucx_.ucp_ep_query(endpoint_, &attributes), "asking what reaches the peer");
    for (const auto& lane : std::span(lanes).first(attributes.transports.num_entries)) {
      if (std::string_view(lane.transport_name) == "cuda_ipc") return;
    }
    throw std::runtime_error("UCX has no cuda_ipc between the two processes");
  }

  ucp_request_param_t describe_pool() const {
    return {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH,
            .memory_type = memory_type(),
            .memh = registration_.get()};
  }

  int64_t page_bytes() const {
    const Shape& shape = scenario().shape;
    return int64_t{scenario().decode.page_size} * shape.heads * shape.head_bytes;
  }

  std::vector<Get> list_gets() const {
    const int page_size = scenario().decode.page_size;
    const SlotList& local = slots().front();
    const SlotList remote = slots_of(/*sender=*/true).front();
    const int64_t plane_bytes = scenario().pool_slots / page_size * page_bytes();
    std::vector<Get> list;
    for (int64_t plane = 0; plane < std::ssize(pool().bytes()); plane += plane_bytes) {
      for (size_t token = 0; token < local.size(); token += page_size) {
        list.push_back({plane + local[token] / page_size * page_bytes(),
                        plane + remote[token] / page_size * page_bytes()});
      }
    }
    return list;
  }

  void get_pages(const std::vector<Get>& list) {
    const auto get = ucx_.ucp_get_nbx;
    const ucp_request_param_t parameters = describe_pool();
    const size_t bytes = page_bytes();
    std::vector<ucs_status_ptr_t> requests(list.size());
    std::ranges::transform(list, requests.begin(), [&](const Get& page) {
      return get(endpoint_, pool().bytes().data() + page.local, bytes,
                 peer_.pool_address + page.remote, peer_key_.get(), &parameters);
    });
    for (ucs_status_ptr_t request : requests) await(request);
  }

  void pass(bool outward, std::span<std::byte> bytes, const ucp_request_param_t& parameters) {
    static const auto kSend = KVFERRY_UCX(ucp_tag_send_nbx);
    static const auto kReceive = KVFERRY_UCX(ucp_tag_recv_nbx);
    await(outward ? kSend(endpoint_, bytes.data(), bytes.size(), 0, &parameters)
                  : kReceive(worker_.get(), bytes.data(), bytes.size(), 0, 0, &parameters));
  }

  void pass_word(bool outward) {
    std::array<std::byte, 8> word{};
    pass(outward, word,
         {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_HOST});
  }

  /// The process that gives the orders bounds the wait.
  void await(ucs_status_ptr_t request) {
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
      while ((status = ucx_.ucp_request_check_status(request)) == UCS_INPROGRESS) {
        if (ucx_.ucp_worker_progress(worker_.get()) == 0) std::this_thread::yield();
      }
      ucx_.ucp_request_free(request);
    }
    ucx_.check(status, "moving data");
  }

  const UcxLibrary& ucx_ = UcxLibrary::get();
  UcxOwned<ucp_context_h> context_;
  UcxOwned<ucp_mem_h> registration_;
  UcxOwned<ucp_worker_h> worker_;
  ucp_ep_h endpoint_ = nullptr;  // the worker's to destroy
  GreetingHead peer_;
  UcxOwned<ucp_rkey_h> peer_key_;
};

}  // namespace

std::unique_ptr<Player> make_ucx_player(const Assignment& assignment) {
  return std::make_unique<UcxPlayer>(assignment);
}

}  // namespace kvferry::bench
