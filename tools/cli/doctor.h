#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// `kvferry doctor` in three steps: survey the machine, judge the survey, and try each path.

namespace kvferry::cli {

/// A library that is loaded at run time.
struct LoadedLibrary {
  std::string version = {};
  /// Why it did not load, with what to do about that.
  std::string error = {};
};

struct Nic {
  std::string name;
  /// Such as its addresses and its rate.
  std::string details = {};
  bool rdma = false;
  bool up = true;
};

struct Survey {
  bool built_with_cuda = false;
  bool has_nvidia_driver = false;
  std::vector<std::string> gpus = {};

  LoadedLibrary ucx = {};
  std::string ucx_path = {};
  /// Other copies on the library path.
  std::vector<std::string> other_ucx_paths = {};
  std::vector<std::string> ucx_transports = {};

  /// The RDMA ports that have started and registered host memory.
  std::string rdma_ports = {};
  /// Why active ones have not, with the remedy.
  std::string rdma_complaint = {};
  /// Why the first GPU's ports have not registered its memory.
  std::string gpudirect_shortfall = {};
  /// For each GPU, the RDMA ports that a node on it would take.
  std::vector<std::string> ports_of_gpus = {};

  LoadedLibrary nccl = {};
  std::vector<Nic> nics = {};
  /// Empty if there is none.
  std::optional<uint64_t> locked_memory_limit_bytes = {};
};

struct Finding {
  /// A note is something absent that this machine has no use for.
  enum class Verdict : uint8_t { kOk, kNote, kWarning, kError };

  std::string topic;
  Verdict verdict = Verdict::kOk;
  std::string text = {};
  std::string advice = {};
};

const char* to_string(Finding::Verdict verdict);

Survey survey_machine();
std::vector<Finding> judge(const Survey& survey);

/// In ASCII, like the program's other JSON.
std::string to_json(const std::vector<Finding>& findings);

}  // namespace kvferry::cli
