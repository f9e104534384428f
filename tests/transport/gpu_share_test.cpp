// How much of a GPU a copy takes that reads another's memory.

#include "transport/mapped/gpu_share.h"

#include <gtest/gtest.h>

#include "support/gpu.h"

namespace kvferry::test {
namespace {

using LinkKind = gpu::Link::Kind;
using transport::multiprocessors_for;

TEST(GpuShare, ACopyWithinOneGpuTakesAllOfIt) {
  EXPECT_EQ(multiprocessors_for({LinkKind::kSameGpu, 9}), 0);
}

TEST(GpuShare, ACopyBetweenGpusTakesWhatFillsTheirLink) {
  EXPECT_EQ(multiprocessors_for({LinkKind::kPcie, 8}), 2);
  EXPECT_EQ(multiprocessors_for({LinkKind::kPcie, 9}), 4);
  EXPECT_EQ(multiprocessors_for({LinkKind::kPcie, 12}), 6);
  EXPECT_EQ(multiprocessors_for({LinkKind::kNvLink, 8}), 12);
  EXPECT_EQ(multiprocessors_for({LinkKind::kNvLink, 9}), 18);
  EXPECT_EQ(multiprocessors_for({LinkKind::kNvLink, 10}), 36);
}

TEST(GpuShare, AGpuKnowsItselfAndTakesAHiddenOneToBeBehindPcie) {
  KVFERRY_SKIP_WITHOUT_GPU();
  const gpu::DeviceScope scope(Device::cuda());
  EXPECT_EQ(gpu::link_to(gpu::pci_address(Device::cuda())).kind, LinkKind::kSameGpu);
  EXPECT_EQ(gpu::link_to("fffe:fe:1e.0").kind, LinkKind::kPcie);
}

}  // namespace
}  // namespace kvferry::test
