#include "cli/doctor.h"

#include <gtest/gtest.h>

namespace kvferry::cli {
namespace {

Survey healthy_server() {
  return {.built_with_cuda = true,
          .has_nvidia_driver = true,
          .gpus = {"H100"},
          .ucx = {.version = "1.22.0"},
          .ucx_transports = {"tcp", "cuda_copy", "cuda_ipc", "rc_mlx5"},
          .rdma_ports = "mlx5_0:1",
          .nccl = {.version = "2.28.9"},
          .nics = {{.name = "mlx5_0:1", .rdma = true}}};
}

std::vector<std::string> cures_for(const Survey& survey) {
  std::vector<std::string> cures;
  for (const Finding& finding : judge(survey)) {
    if (finding.verdict >= Finding::Verdict::kWarning) cures.push_back(finding.advice);
  }
  return cures;
}

TEST(Doctor, NeitherAHealthyServerNorALaptopNeedsMending) {
  EXPECT_TRUE(cures_for(healthy_server()).empty());
  EXPECT_TRUE(cures_for({.ucx = {.version = "1.22.0"}, .nccl = {.error = "absent"}}).empty());
}

TEST(Doctor, EachFaultGetsItsOwnCureAndNoOther) {
  const std::vector<std::pair<const char*, void (*)(Survey&)>> faults{
      {"CUDA_VISIBLE_DEVICES", [](Survey& s) { s.gpus.clear(); }},
      {"nvcc",
       [](Survey& s) {
         s.gpus.clear();
         s.built_with_cuda = false;
       }},
      {"libucx-cu12", [](Survey& s) { s.ucx_transports.resize(1); }},
      {"some port's remedy", [](Survey& s) { s.rdma_complaint = "some port's remedy"; }},
      {"every port's remedy",
       [](Survey& s) {
         s.rdma_ports.clear();
         s.rdma_complaint = "every port's remedy";
       }},
      {"nvidia-peermem", [](Survey& s) { s.gpudirect_shortfall = "load nvidia-peermem"; }},
      {"ulimit -l", [](Survey& s) { s.locked_memory_limit_bytes = 8 << 20; }}};
  for (const auto& [cure, spoil] : faults) {
    Survey survey = healthy_server();
    spoil(survey);
    const std::vector<std::string> cures = cures_for(survey);
    ASSERT_EQ(cures.size(), 1U) << cure;
    EXPECT_NE(cures[0].find(cure), std::string::npos) << cures[0];
  }
}

}  // namespace
}  // namespace kvferry::cli
