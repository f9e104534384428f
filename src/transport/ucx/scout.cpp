#include "transport/ucx/scout.h"

#include <exception>

namespace kvferry::transport {

std::shared_ptr<const RailScout::Finding> RailScout::look_for(std::vector<uint8_t> address) {
  auto result = std::make_shared<Finding>();
  queue_.add([this, wanted = std::weak_ptr(result), address = std::move(address)] {
    const std::shared_ptr<Finding> finding = wanted.lock();
    if (!finding) return;
    try {
      connect_and_leave(address);
    } catch (const std::exception& error) {
      finding->failure = error.what();
    }
    finding->ready = true;
  });
  return result;
}

void RailScout::connect_and_leave(const std::vector<uint8_t>& address) {
  UcxLibrary::capture_log_of_this_thread();
  const UcxLibrary& ucx = context_.library();
  if (!worker_) worker_ = context_.make_worker();
  {
    const std::lock_guard lock(looking_);
    const auto ignore = [](void* /*self*/, ucp_ep_h /*endpoint*/, ucs_status_t /*status*/) {};
    ucx.free_request(context_.abort(context_.connect(worker_.get(), address, {ignore, nullptr})));
  }
  // What this leaves of the closing is done with the next.
  while (ucx.ucp_worker_progress(worker_.get()) > 0) {
  }
}

}  // namespace kvferry::transport
