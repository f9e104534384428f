#include "gpu/device.h"

#include <gtest/gtest.h>

#include "kernels/arena.h"
#include "kernels/copy/copy.h"

namespace kvferry::kernels {
namespace {

TEST(BufferTest, LargeHostBuffersStartOnAHugePage) {
  const gpu::Buffer buffer = gpu::Buffer::on(Device::host(), (4 << 20) + 1);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.data()) % (2 << 20), 0);
  EXPECT_EQ(buffer.size(), (4 << 20) + 1);
  EXPECT_FALSE(gpu::is_gpu_addressable(buffer.data()));
}

TEST(BufferTest, AnImpossibleSizeIsRefused) {
  EXPECT_THROW(gpu::Buffer::on(Device::host(), SIZE_MAX - 1), std::bad_alloc);
}

TEST(DeviceTest, AGpuThatIsNotThereIsAnError) {
  EXPECT_THROW(gpu::DeviceScope{Device::cuda(gpu::count())}, gpu::CudaError);
}

class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    if (gpu::count() == 0) GTEST_SKIP() << "no GPU";
  }
};

TEST_F(GpuTest, KernelsCanAddressGpuAndPinnedMemory) {
  EXPECT_TRUE(gpu::is_gpu_addressable(gpu::Buffer::on(Device::cuda(), 64).data()));
  EXPECT_TRUE(gpu::is_gpu_addressable(gpu::Buffer::pinned(64).data() + 8));
}

TEST_F(GpuTest, AnEventIsReachedWithTheWorkBeforeIt) {
  std::mt19937_64 random(1);
  Arena source(Memory::kGpu, 1 << 20, random);
  const gpu::Buffer destination = gpu::Buffer::pinned(1 << 20);
  const gpu::OwnedStream stream;
  gpu::Event start(gpu::Event::Timing::kOn);
  gpu::Event end(gpu::Event::Timing::kOn);

  start.record(stream.get());
  gpu::memcpy_async(destination.data(), source.data(), destination.size(), stream.get());
  end.record(stream.get());
  EXPECT_GT(end.seconds_since(start), 0);
  EXPECT_TRUE(end.reached());
  EXPECT_FALSE(gpu::is_capturing(stream.get()));
  EXPECT_EQ(std::memcmp(destination.data(), &source.expected(source.data()), 1 << 20), 0);
}

TEST_F(GpuTest, ALauncherRefusesMoreThanItWasMadeFor) {
  CopyLauncher launcher(1, 8);
  const PlanePair pairs[2] = {};
  EXPECT_THROW(launcher.launch({.pairs = pairs, .tokens = 1}, 0, nullptr), std::invalid_argument);
  EXPECT_THROW(launcher.launch({.pairs = {pairs, 1}, .tokens = 9}, 0, nullptr),
               std::invalid_argument);
}

}  // namespace
}  // namespace kvferry::kernels
