#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>

#include "kvferry/device.h"

struct CUevent_st;

// The CUDA runtime behind RAII types. This header needs no CUDA toolkit: in a build without one
// there are no GPUs, host buffers work, and the rest throws CudaError.

namespace kvferry::gpu {

class CudaError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// 0 without a driver, a GPU or CUDA support in this build.
int count();
/// Such as "NVIDIA H100 80GB HBM3".
std::string name(Device device);
/// As sysfs writes it, such as "0000:3b:00.0".
std::string pci_address(Device device);
int64_t memory_bytes(Device device);
int multiprocessor_count(Device device);
/// The GPU that is current on this thread.
Device current();

/// Whether a kernel can use `address` as it is: GPU memory, or pinned or registered host memory.
bool is_gpu_addressable(const void* address);

/// Where work runs: on the calling thread, or in a stream of a GPU.
struct Executor {
  Device device = Device::host();
  Stream stream = nullptr;
  /// 0 is the whole GPU.
  int max_sms = 0;
};

/// Makes a GPU current on this thread, and lets the thread call CUDA while another one captures a
/// graph. Restores both when it goes. Does nothing for the host.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  ~DeviceScope();  // NOLINT(performance-trivially-destructible): only without CUDA
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_device_ = -1;  // -1 where there is nothing to go back to
  int previous_capture_mode_ = -1;
};

/// Uninitialised memory, aligned to at least 256 bytes.
class Buffer {
 public:
  Buffer() = default;

  /// On the host, in huge pages where the system grants them; on a GPU, from cudaMalloc.
  static Buffer on(Device device, size_t bytes);
  /// Host memory that every GPU can address by its host pointer.
  static Buffer pinned(size_t bytes);

  /// Memory that `memory` keeps alive.
  Buffer(std::shared_ptr<std::byte> memory, size_t size)
      : memory_(std::move(memory)), size_(size) {}

  /// The same host memory, which every GPU can address for as long as the result lasts.
  Buffer registered() const;

  std::byte* data() const { return memory_.get(); }
  size_t size() const { return size_; }

 private:
  static Buffer on_gpu(Device device, size_t bytes);

  std::shared_ptr<std::byte> memory_;
  size_t size_ = 0;
};

/// A stream on the current GPU that does not wait for the default stream.
class OwnedStream {
 public:
  /// An urgent stream's blocks start ahead of those that other streams have waiting.
  enum class Priority { kNormal, kUrgent };

  explicit OwnedStream(Priority priority = Priority::kNormal);
  Stream get() const { return stream_.get(); }

 private:
  std::unique_ptr<CUstream_st, void (*)(CUstream_st*)> stream_;
};

/// A point in a stream of the current GPU.
class Event {
 public:
  enum class Timing { kOff, kOn };

  explicit Event(Timing timing = Timing::kOff);

  void record(Stream stream);
  /// Whether the work before the point has finished. Never blocks.
  bool reached() const;
  /// Waits for this event. Both need Timing::kOn.
  double seconds_since(const Event& start) const;

 private:
  std::unique_ptr<CUevent_st, void (*)(CUevent_st*)> event_;
};

/// cudaMemcpyAsync between any two memories.
void memcpy_async(void* destination, const void* source, size_t bytes, Stream stream);
void synchronize(Stream stream);
bool is_capturing(Stream stream);
/// Whether all that was queued has finished. Never blocks.
bool is_idle(Stream stream);

}  // namespace kvferry::gpu
