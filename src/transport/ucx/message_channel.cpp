#include "transport/ucx/message_channel.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <stdexcept>
#include <utility>

#include "net/event_loop.h"
#include "transport/outstanding.h"
#include "transport/signals.h"
#include "transport/ucx/ipc_gate.h"

namespace kvferry::transport {
namespace {

using core::ChunkId;
using core::Staging;

constexpr unsigned kChunkMessage = 1;
/// How long a closed endpoint may take to give up its requests before its worker goes regardless.
constexpr std::chrono::seconds kCloseTime{1};

uint64_t network_namespace() {
  struct stat status {};
  return stat("/proc/thread-self/ns/net", &status) == 0 ? status.st_ino : 0;
}

struct Header {
  ChunkId chunk{};
  uint64_t packed = 0;
};

void require_same(const std::string& ours, const std::string& theirs) {
  if (ours == theirs) return;
  throw std::runtime_error(fmt::format(
      "UCX's buffers differ in size: this side sets {}, and its peer {}; set the same on both",
      ours.empty() ? "nothing" : ours, theirs.empty() ? "nothing" : theirs));
}

/// Each peer has a worker of its own. A dead one can then jam no queue but its own, and destroying
/// the worker is a sure end to all that UCX does on its behalf.
class MessageChannel final : public Channel {
 public:
  MessageChannel(MessageWorker made, const ChannelSetup& setup, Outbox& outbox)
      : context_(*made.context),
        ucx_(context_.library()),
        sends_(setup.sends()),
        same_machine_(made.same_machine),
        outbox_(outbox),
        expected_(outbox),
        worker_(std::move(made.worker)) {
    ucp_worker_h worker = worker_.get();
    const ucp_am_handler_param_t handler{.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                       UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                       UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                         .id = kChunkMessage,
                                         .cb = on_message,
                                         .arg = this};
    ucx_.check(ucx_.ucp_worker_set_am_recv_handler(worker, &handler), "setting a handler");
    int descriptor = -1;
    ucx_.check(ucx_.ucp_worker_get_efd(worker, &descriptor), "asking for its descriptor");
    watch_.emplace(setup.loop, descriptor, setup.wake);
    signal_address();
  }

  ~MessageChannel() override { destroy_worker(); }

  void on_signal(std::string_view bytes) override {
    const signal::BodyUnion body = signal::decode(bytes);
    touched_ = true;
    if (body.AsUcxWake() != nullptr) return;
    const signal::UcxAddressT* const peer = body.AsUcxAddress();
    if (peer == nullptr || peer->address.empty() || endpoint_ != nullptr) {
      signal::refuse();
    }
    // Connecting already writes into the peer's shared memory.
    if (same_machine_) require_same(shared_memory_sizes(), peer->shared_memory_sizes);
    endpoint_ = context_.connect(worker_.get(), peer->address, {on_error, this});
    has_written_ = true;
    offer_paths(*peer);
  }

  void carry(const Chunk& chunk) override {
    if (!sends_) return expected_.add(chunk);
    Operation& operation =
        operations_.emplace_back(Operation{chunk, {chunk.id, chunk.packed ? 1U : 0U}});
    ucp_request_param_t parameters = context_.describe(chunk.staging);
    parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    parameters.flags = UCP_AM_SEND_FLAG_RNDV;
    operation.request =
        endpoint_ == nullptr
            ? UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED)
            : ucx_.ucp_am_send_nbx(endpoint_, kChunkMessage, &operation.header, sizeof(Header),
                                   chunk.bytes.data(), chunk.bytes.size(), &parameters);
    touched_ = has_written_ = true;
  }

  void withdraw(ChunkId id) override { expected_.answer(id, false); }

  Activity poll() override {
    if (!worker_ || (watch_->armed() && !touched_)) return Activity::kIdle;
    // A fetch can only begin inside UCX's progress.
    if (gate_ && !sends_ && !pass_) {
      pass_ = gate_->try_to_fetch();
      if (!pass_) return keep_polling(Activity::kWaiting);
    }
    touched_ = false;
    const bool progressed = ucx_.ucp_worker_progress(worker_.get()) > 0;
    const size_t running = operations_.size();
    std::erase_if(operations_, [this](const Operation& operation) { return reap(operation); });

    if (!close_deadline_ && !is_fetching_on_gpu()) pass_.reset();

    if (must_close_) return poll_closing();
    if ((std::exchange(has_written_, false) || progressed) && deaf_) {
      outbox_.signals.push_back(signal::encode(signal::UcxWakeT{}));
    }
    if (progressed || operations_.size() < running) return keep_polling(Activity::kBusy);
    // To be woken by a GPU copy, UCX would queue a host callback behind it, which stalls the next.
    if (is_fetching_on_gpu()) return keep_polling(Activity::kWaiting);

    const ucs_status_t armed = ucx_.ucp_worker_arm(worker_.get());
    has_written_ =
        armed == UCS_ERR_BUSY;  // it is waiting for room, and will not say when it got it
    if (armed == UCS_ERR_BUSY) return keep_polling(Activity::kWaiting);
    ucx_.check(armed, "going to sleep");
    watch_->arm();
    return Activity::kIdle;
  }

  void close() override {
    expected_.fail_all();
    must_close_ = touched_ = true;
  }

  bool closed() const override { return !worker_; }

 private:
  struct Operation {
    Chunk chunk;
    Header header;  // UCX reads it until the send completes
    ucs_status_ptr_t request = nullptr;
  };

  static ucs_status_t on_message(void* self, const void* header, size_t header_bytes, void* data,
                                 size_t bytes, const ucp_am_recv_param_t* parameters) {
    // Returning without having asked for the data drops the message.
    if (header_bytes != sizeof(Header) ||
        (parameters->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
      return UCS_OK;
    }
    Header aligned;
    std::memcpy(&aligned, header, sizeof aligned);
    static_cast<MessageChannel*>(self)->fetch(aligned, data, bytes);
    return UCS_OK;
  }

  static void on_error(void* self, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    auto* const channel = static_cast<MessageChannel*>(self);
    channel->outbox_.fault = std::string("UCX: ") + channel->ucx_.ucs_status_string(status);
  }

  void fetch(const Header& header, void* descriptor, size_t bytes) {
    std::optional<Chunk> room = expected_.take(header.chunk);
    if (!room) return;
    if (bytes > room->bytes.size()) return outbox_.carried.push_back(room->carried(false));
    room->bytes = room->bytes.first(bytes);
    room->packed = header.packed != 0;
    const ucp_request_param_t parameters = context_.describe(room->staging);
    operations_.push_back({*room, header,
                           ucx_.ucp_am_recv_data_nbx(worker_.get(), descriptor, room->bytes.data(),
                                                     bytes, &parameters)});
  }

  void signal_address() {
    outbox_.signals.push_back(
        signal::encode(signal::UcxAddressT{.address = context_.address_of(worker_.get()),
                                           .gpu_staging = context_.has_gpu_staging(),
                                           .network = network_namespace(),
                                           .process = getpid(),
                                           .tcp_sizes = tcp_sizes(),
                                           .shared_memory_sizes = shared_memory_sizes()}));
  }

  /// Bulk data takes the fastest lane that suits its memory. UCX can move GPU memory over anything,
  /// but by a synchronous copy for every few KiB, so that has a path only where it is not copied.
  void offer_paths(const signal::UcxAddressT& peer) {
    const std::vector<std::string> lanes = context_.transports_of(endpoint_);
    const auto shared = std::ranges::find_if(
        lanes, [](const std::string& lane) { return lane != "tcp" && !lane.starts_with("cuda"); });
    const bool local = shared != lanes.end();
    if (!local) require_same(tcp_sizes(), peer.tcp_sizes);
    deaf_ = local && peer.network != network_namespace();
    outbox_.paths = {{.name = "ucx/" + (local ? *shared : "tcp"), .local = local}};
    outbox_.shortfall = context_.gpu_shortfall();
    if (std::ranges::count(lanes, "cuda_ipc") == 0 || sender_may_write() || !peer.gpu_staging ||
        !context_.has_gpu_staging()) {
      return;
    }
    outbox_.paths->push_back(
        {.name = "ucx/cuda_ipc", .staging = Staging::kGpu, .local = true, .max_sms = 0});
    gate_ = IpcGate::to_process(peer.process);
  }

  bool reap(const Operation& operation) {
    const ucs_status_t status = ucx_.status_of(operation.request);
    if (status == UCS_INPROGRESS) return false;
    ucx_.free_request(operation.request);
    if (status != UCS_OK) on_error(this, nullptr, status);
    outbox_.carried.push_back(operation.chunk.carried(status == UCS_OK));
    return true;
  }

  Activity keep_polling(Activity activity) {
    touched_ = true;
    return activity;
  }

  bool is_fetching_on_gpu() const {
    return !sends_ && std::ranges::any_of(operations_, [](const Operation& operation) {
      return operation.chunk.staging == Staging::kGpu;
    });
  }

  void close_endpoint() {
    close_deadline_ = core::Time::clock::now() + kCloseTime;
    if (endpoint_ != nullptr) closing_ = context_.abort(std::exchange(endpoint_, nullptr));
  }

  Activity poll_closing() {
    if (!close_deadline_) {
      // A copy over cuda_ipc needs nothing of the peer, so it ends; and until then it writes its
      // slot.
      if (gate_) {
        if (is_fetching_on_gpu()) return keep_polling(Activity::kWaiting);
        pass_ = gate_->try_to_close();
        if (!pass_) return keep_polling(Activity::kWaiting);
      }
      close_endpoint();
    }
    const bool quiet = operations_.empty() && ucx_.status_of(closing_) != UCS_INPROGRESS;
    if (!quiet && core::Time::clock::now() < *close_deadline_)
      return keep_polling(Activity::kWaiting);
    destroy_worker();
    for (const Operation& operation : operations_)
      outbox_.carried.push_back(operation.chunk.carried(false));
    operations_.clear();
    return Activity::kIdle;
  }

  void destroy_worker() {
    if (!worker_) return;
    for (const Operation& operation : operations_) ucx_.free_request(operation.request);
    ucx_.free_request(closing_);
    watch_.reset();
    worker_.reset();
    pass_.reset();
  }

  const UcxContext& context_;
  const UcxLibrary& ucx_;
  bool sends_;
  bool same_machine_;
  Outbox& outbox_;
  Outstanding expected_;
  std::list<Operation> operations_;
  UcxOwned<ucp_worker_h> worker_;
  std::optional<net::Watch> watch_;
  ucp_ep_h endpoint_ = nullptr;  // the worker's to destroy, if it is never closed
  bool touched_ = true;          // the worker has work that its descriptor will not announce
  // Over shared memory UCX wakes its peer by a socket that does not reach into another network
  // namespace, such as another container's. Then a signal does.
  bool deaf_ = false;
  bool has_written_ = false;
  std::shared_ptr<IpcGate> gate_;  // if it uses cuda_ipc
  IpcGate::Pass pass_;
  bool must_close_ = false;
  ucs_status_ptr_t closing_ = nullptr;
  std::optional<core::Time> close_deadline_;
};

}  // namespace

std::unique_ptr<Channel> open_message_channel(MessageWorker worker, const ChannelSetup& setup,
                                              Outbox& outbox) {
  return std::make_unique<MessageChannel>(std::move(worker), setup, outbox);
}

}  // namespace kvferry::transport
