#include "engine/fence.h"

#include "base/require.h"

namespace kvferry::engine {

Fence fence_after(Device device, Stream stream) {
  if (!device.is_cuda()) return nullptr;
  const gpu::DeviceScope scope(device);
  KVFERRY_REQUIRE(!gpu::is_capturing(stream),
                  "the stream is being captured, and a transfer cannot be part of a CUDA graph");
  // An event would have to wait for its turn on a GPU that another process is using.
  if (gpu::is_idle(stream)) return nullptr;
  auto event = std::make_shared<gpu::Event>();
  event->record(stream);
  return event;
}

void Fences::run_after(core::ClaimId claim, Fence fence, Step step) {
  if (!fence && !waiting_.contains(claim)) return step();
  waiting_[claim].emplace_back(std::move(fence), std::move(step));
}

transport::Activity Fences::poll() {
  bool passed = false;
  for (auto it = waiting_.begin(); it != waiting_.end();) {
    auto& [claim, steps] = *it;
    try {
      for (; !steps.empty() && (!steps.front().first || steps.front().first->reached());
           steps.pop_front()) {
        steps.front().second();
        passed = true;
      }
    } catch (const gpu::CudaError& error) {
      on_error_(claim, error.what());
      steps.clear();
    }
    it = steps.empty() ? waiting_.erase(it) : std::next(it);
  }
  return passed             ? transport::Activity::kBusy
         : waiting_.empty() ? transport::Activity::kIdle
                            : transport::Activity::kWaiting;
}

}  // namespace kvferry::engine
