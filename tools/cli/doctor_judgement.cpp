#include <fmt/core.h>

#include <algorithm>

#include "cli/doctor.h"

namespace kvferry::cli {
namespace {

using Findings = std::vector<Finding>;
using enum Finding::Verdict;

void judge_gpus(const Survey& survey, Findings& findings) {
  for (size_t gpu = 0; gpu < survey.gpus.size(); ++gpu) {
    findings.push_back({"gpu", kOk, fmt::format("cuda:{} is {}", gpu, survey.gpus[gpu])});
  }
  if (!survey.gpus.empty()) return;
  if (!survey.has_nvidia_driver) {
    findings.push_back({"gpu", kNote,
                        fmt::format("no NVIDIA driver, so host memory only; this build {} CUDA",
                                    survey.built_with_cuda ? "has" : "lacks")});
  } else if (!survey.built_with_cuda) {
    findings.push_back(
        {"gpu", kWarning, "there is an NVIDIA driver, but this build lacks CUDA",
         "install the CUDA toolkit, 12 or later, and build again with nvcc on PATH"});
  } else {
    findings.push_back({"gpu", kWarning, "there is an NVIDIA driver, but CUDA finds no GPU",
                        "check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows a CUDA version no "
                        "older than the toolkit that built kvferry"});
  }
}

void judge_ucx(const Survey& survey, Findings& findings) {
  if (!survey.ucx.error.empty()) {
    findings.push_back(
        {"ucx", kError, "not loaded, so there is no RDMA and no cuda_ipc", survey.ucx.error});
    return;
  }
  std::string transports;
  for (const std::string& name : survey.ucx_transports) transports += " " + name;
  findings.push_back({"ucx", kOk, fmt::format("{} from {}", survey.ucx.version, survey.ucx_path)});
  findings.push_back({"ucx", kOk, "transports:" + transports});
  for (const std::string& other : survey.other_ucx_paths) {
    findings.push_back({"ucx", kNote, "passed over " + other + " on LD_LIBRARY_PATH",
                        "KVFERRY_UCX_DIR chooses a copy, which must be 1.19 or newer"});
  }
  if (!survey.gpus.empty() && std::ranges::count(survey.ucx_transports, "cuda_copy") == 0) {
    findings.push_back({"ucx", kWarning,
                        "its CUDA module did not load, so GPU pages go through host memory",
                        "use a UCX built with CUDA: libucx-cu13 from PyPI, or libucx-cu12 with a "
                        "CUDA 12 driver; in a container, it also needs libnvidia-ml.so.1"});
  }
}

void judge_nccl(const Survey& survey, Findings& findings) {
  if (survey.nccl.error.empty()) {
    findings.push_back({"nccl", kOk, survey.nccl.version});
  } else {
    findings.push_back(
        {"nccl", kNote, R"(not loaded; only transport="nccl" needs it)", survey.nccl.error});
  }
}

void judge_nics(const Survey& survey, Findings& findings) {
  if (survey.nics.empty()) findings.push_back({"nic", kNote, "none but loopback"});
  for (const Nic& nic : survey.nics) {
    findings.push_back({"nic", nic.up ? kOk : kNote,
                        fmt::format("{}: {}{}", nic.name, nic.details, nic.up ? "" : ", down")});
  }
}

void judge_rdma(const Survey& survey, Findings& findings) {
  if (!survey.rdma_complaint.empty()) {
    findings.push_back({"rdma", kWarning,
                        survey.rdma_ports.empty()
                            ? "no port can be used, so other machines are reached by TCP"
                            : "some ports cannot be used",
                        survey.rdma_complaint});
  } else if (survey.rdma_ports.empty()) {
    findings.push_back({"rdma", kNote, "no active port, so other machines are reached by TCP"});
  }
  if (survey.rdma_ports.empty()) return;
  findings.push_back({"rdma", kOk, "host memory was registered with " + survey.rdma_ports});
  for (size_t gpu = 0; gpu < survey.ports_of_gpus.size(); ++gpu) {
    findings.push_back(
        {"rdma", kOk, fmt::format("cuda:{} takes {}", gpu, survey.ports_of_gpus[gpu])});
  }
  if (!survey.gpudirect_shortfall.empty()) {
    findings.push_back({"rdma", kWarning,
                        "it cannot reach GPU memory, so pages go through the host",
                        survey.gpudirect_shortfall});
  } else if (!survey.gpus.empty()) {
    findings.push_back({"rdma", kOk, "memory of cuda:0 was registered with its ports"});
  }
  // Staging is registered with the NIC, which locks it.
  constexpr uint64_t kEnoughBytes = uint64_t{1} << 30;
  if (const auto limit = survey.locked_memory_limit_bytes; limit && *limit < kEnoughBytes) {
    findings.push_back({"rdma", kWarning,
                        fmt::format("only {} KiB of memory may be locked", *limit >> 10),
                        "run `ulimit -l unlimited`, or give Docker --ulimit memlock=-1"});
  }
}

}  // namespace

const char* to_string(Finding::Verdict verdict) {
  switch (verdict) {
    case kOk: return "ok";
    case kNote: return "note";
    case kWarning: return "warning";
    case kError: break;
  }
  return "error";
}

std::vector<Finding> judge(const Survey& survey) {
  Findings findings;
  for (const auto step : {judge_gpus, judge_ucx, judge_nccl, judge_nics, judge_rdma}) {
    step(survey, findings);
  }
  return findings;
}

}  // namespace kvferry::cli
