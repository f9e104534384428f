// Mapping another process's GPU memory.

#include "gpu/ipc.h"

#include <atomic>
#include <barrier>
#include <sstream>
#include <thread>
#include <vector>

#include "support/gpu.h"
#include "transport/partner.h"
#include "transport/ucx/ipc_gate.h"

namespace kvferry::test {
namespace {

std::string to_text(const gpu::IpcHandle& handle) {
  std::string text;
  for (const uint8_t byte : handle) text += std::to_string(byte) + " ";
  return text;
}

gpu::IpcHandle handle_from(const std::string& text) {
  gpu::IpcHandle handle{};
  std::istringstream words(text);
  for (uint8_t& byte : handle) {
    int number = 0;
    words >> number;
    byte = static_cast<uint8_t>(number);
  }
  return handle;
}

// Left to CUDA, about one such open in a thousand is told that the memory is already mapped.
TEST(GpuIpc, ThreadsMayMapOnePoolAtOnce) {
  KVFERRY_SKIP_WITHOUT_GPU();
  const gpu::DeviceScope scope(Device::cuda());
  if (Partner::leads()) {
    const gpu::Buffer pool = gpu::Buffer::on(Device::cuda(), 64 << 10);
    Partner(to_text(gpu::export_allocation(gpu::allocation_of(pool.data())))).meet();
    return;
  }

  constexpr int kThreads = 4;
  constexpr int kRounds = 4000;
  const Partner partner("");
  const gpu::IpcHandle handle = handle_from(partner.message());
  std::barrier together(kThreads);
  std::atomic<int> refusals = 0;
  const auto map_again_and_again = [&] {
    const gpu::DeviceScope own_scope(Device::cuda());
    for (int round = 0; round < kRounds; ++round) {
      together.arrive_and_wait();
      try {
        gpu::import_allocation(handle);  // and unmaps it, while others map
      } catch (const gpu::CudaError&) {
        ++refusals;
      }
    }
  };
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) thread = std::jthread(map_again_and_again);
  threads.clear();
  EXPECT_EQ(refusals, 0);
}

TEST(IpcGate, LetsManyFetchOrOneClose) {
  const auto gate = transport::IpcGate::to_process(1);
  transport::IpcGate::Pass first = gate->try_to_fetch();
  transport::IpcGate::Pass second = transport::IpcGate::to_process(1)->try_to_fetch();
  ASSERT_TRUE(first && second);
  EXPECT_TRUE(transport::IpcGate::to_process(2)->try_to_close());
  first.reset();
  EXPECT_FALSE(gate->try_to_close());
  second.reset();
  first = gate->try_to_close();
  EXPECT_TRUE(first);
  EXPECT_FALSE(gate->try_to_fetch() || gate->try_to_close());
  first.reset();
  EXPECT_TRUE(gate->try_to_fetch());
}

}  // namespace
}  // namespace kvferry::test
