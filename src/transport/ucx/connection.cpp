#include "transport/ucx/connection.h"

#include <stdexcept>
#include <utility>

namespace kvferry::transport {
namespace {

using core::Staging;

const signal::UcxRegionT& region_of(const signal::UcxRailT& rail, Staging staging) {
  return staging == Staging::kGpu ? *rail.gpu : *rail.host;
}

}  // namespace

RdmaConnection::RdmaConnection(Rail& rail, const signal::UcxRailT& remote,
                               const std::function<void()>& wake)
    : rail_(rail), ucx_(rail.context().library()), remote_(remote), wake_(wake) {
  if (RailScout* const scout = rail.scout()) finding_ = scout->look_for(remote.address);
}

RdmaConnection::~RdmaConnection() {
  disconnect();
  ucx_.free_request(probe_);
  for (const Running& running : reads_) ucx_.free_request(running.request);
}

void RdmaConnection::connect_when_safe() {
  std::unique_lock<std::mutex> pause;
  if (finding_) {
    if (!finding_->ready) return;
    if (finding_->failure) return fail(*finding_->failure);
    pause = rail_.scout()->try_to_pause();
    if (!pause) return;
  }
  try {
    connect();
  } catch (const std::runtime_error& error) {
    fail(error.what());
  }
}

void RdmaConnection::connect() {
  // Only this side makes an endpoint. UCX pairs those of two sides by counting them, and one that
  // is given up early would put all later ones of the two workers out of step.
  const auto on_error = [](void* self, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    auto* const connection = static_cast<RdmaConnection*>(self);
    if (!connection->failure_) connection->failure_ = connection->ucx_.ucs_status_string(status);
    connection->wake_();
  };
  endpoint_ = rail_.context().connect(rail_.reader().worker(), remote_.address, {on_error, this});

  for (const Staging staging : {Staging::kHost, Staging::kGpu}) {
    const std::vector<uint8_t>& packed = region_of(remote_, staging).key;
    if (packed.empty() || !rail_.reaches(staging)) continue;
    ucp_rkey_h key = nullptr;
    const ucs_status_t status = ucx_.ucp_ep_rkey_unpack(endpoint_, packed.data(), &key);
    if (staging == Staging::kHost) ucx_.check(status, "unpacking the sender's memory key");
    if (status == UCS_OK) keys_[staging] = {key, ucx_.ucp_rkey_destroy};
  }
  for (const std::string& lane : rail_.context().transports_of(endpoint_)) {
    // Datagrams only ever set up the others.
    if (transport_.empty() && !lane.starts_with("ud") && !lane.starts_with("cuda"))
      transport_ = lane;
  }

  const ucp_request_param_t on_host{.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                    .memory_type = UCS_MEMORY_TYPE_HOST};
  const std::span<std::byte> scratch = rail_.reader().scratch();
  probe_ = ucx_.ucp_get_nbx(endpoint_, scratch.data(), scratch.size(), remote_.host->start,
                            keys_[Staging::kHost].get(), &on_host);
  proved_ = probe_ == nullptr;
}

/// Closing by force puts the queue pair into its error state. The NIC then ends every read on it,
/// and UCX ends a request only after the NIC has.
void RdmaConnection::disconnect() {
  if (endpoint_ != nullptr)
    ucx_.free_request(rail_.context().abort(std::exchange(endpoint_, nullptr)));
}

void RdmaConnection::fail(const std::string& reason) {
  if (!failure_) failure_ = reason;
  disconnect();
}

void RdmaConnection::read(const RdmaRead& read) {
  const Chunk& chunk = read.chunk;
  const ucp_request_param_t parameters = rail_.context().describe(chunk.staging);
  reads_.push_back({read, ucx_.ucp_get_nbx(endpoint_, chunk.bytes.data(), chunk.bytes.size(),
                                           region_of(remote_, chunk.staging).start + read.offset,
                                           keys_[chunk.staging].get(), &parameters)});
}

ucs_status_t RdmaConnection::settle(ucs_status_ptr_t request) {
  const ucs_status_t status = ucx_.status_of(request);
  if (status == UCS_INPROGRESS) return status;
  ucx_.free_request(request);
  if (status != UCS_OK) fail(ucx_.ucs_status_string(status));
  return status;
}

void RdmaConnection::reap(const std::function<void(const RdmaRead&, bool whole)>& on_end) {
  if (!failure_ && endpoint_ == nullptr) connect_when_safe();
  if (failure_) disconnect();
  if (probe_ != nullptr && settle(probe_) != UCS_INPROGRESS) {
    probe_ = nullptr;
    proved_ = true;
  }
  std::erase_if(reads_, [&](const Running& running) {
    const ucs_status_t status = settle(running.request);
    if (status != UCS_INPROGRESS) on_end(running.read, status == UCS_OK);
    return status != UCS_INPROGRESS;
  });
}

}  // namespace kvferry::transport
