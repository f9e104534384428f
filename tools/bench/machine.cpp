#include "bench/machine.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <stdexcept>
#include <thread>

#include "gpu/device.h"

namespace kvferry::bench {
namespace {

/// The value of the first line "key: value" in a file of /proc.
std::optional<std::string> proc_field(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(key)) continue;
    const size_t value = line.find_first_not_of(" \t:", key.size());
    if (value != std::string::npos) return line.substr(value);
  }
  return std::nullopt;
}

int64_t free_host_bytes() {
  const auto available_kib = proc_field("/proc/meminfo", "MemAvailable");
  if (!available_kib) throw std::runtime_error("cannot read MemAvailable in /proc/meminfo");
  int64_t bytes = std::stoll(*available_kib) * 1024;
  // In a container, /proc/meminfo describes the whole machine.
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

int usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::thread::hardware_concurrency());
}

}  // namespace

int64_t peak_resident_bytes() {
  auto kib = proc_field("/proc/self/status", "VmHWM");
  if (!kib) kib = proc_field("/proc/self/status", "VmRSS");
  return std::stoll(kib.value_or("0")) * 1024;
}

Machine Machine::probe(std::optional<Device> device) {
  Machine machine{.cpu = proc_field("/proc/cpuinfo", "model name").value_or("an unnamed CPU"),
                  .cores = usable_cores()};
  const int gpus = device == Device::host() ? 0 : gpu::count();
  machine.device = device.value_or(gpus > 0 ? Device::cuda() : Device::host());
  if (!machine.device.is_cuda()) {
    machine.free_bytes = free_host_bytes();
    return machine;
  }
  if (machine.device.cuda_index >= gpus) {
    throw std::runtime_error(fmt::format(
        "there is no GPU {}: this build of kvferry sees {} GPUs; use --device host, or check "
        "nvidia-smi and that nvcc was found at build time",
        machine.device.cuda_index, gpus));
  }
  machine.gpu = gpu::name(machine.device);
  machine.free_bytes = free_gpu_bytes(machine.device);
  return machine;
}

std::string Machine::describe() const {
  return fmt::format("{}, {} {} of {}", device.is_cuda() ? gpu : "host memory", cores,
                     cores == 1 ? "core" : "cores", cpu);
}

int64_t Machine::pool_budget_bytes() const {
  return device.is_cuda() ? free_bytes / 3 : std::min<int64_t>(free_bytes / 6, 2'000'000'000);
}

void Machine::require_room_for_pools(int64_t pool_bytes, const std::string& advice) const {
  if (pool_bytes <= free_bytes / 5 * 2) return;
  throw std::runtime_error(
      fmt::format("two pools of {:.1f} GB do not fit in 80% of the {:.1f} GB free on the {}; {}",
                  static_cast<double>(pool_bytes) / 1e9, static_cast<double>(free_bytes) / 1e9,
                  device.is_cuda() ? "GPU" : "host", advice));
}

}  // namespace kvferry::bench
