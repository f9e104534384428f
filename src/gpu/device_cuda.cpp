#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include "base/log.h"
#include "gpu/device.h"
#include "gpu/driver.h"

namespace kvferry::gpu {
namespace {

cudaStream_t create_stream(OwnedStream::Priority priority) {
  int normal = 0;
  int urgent = 0;
  check(cudaDeviceGetStreamPriorityRange(&normal, &urgent), "asking for stream priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                     priority == OwnedStream::Priority::kUrgent ? urgent : normal),
        "creating a stream");
  return stream;
}

cudaEvent_t create_event(Event::Timing timing) {
  cudaEvent_t event = nullptr;
  const unsigned flags = timing == Event::Timing::kOn ? cudaEventDefault : cudaEventDisableTiming;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return event;
}

cudaDeviceProp properties_of(Device device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device.cuda_index), "asking what the GPU is");
  return properties;
}

/// A thread that has chosen no GPU is said to be on the first, which the process may never have
/// used.
bool has_context(int index) {
  static const auto kGetDevice = find_driver_call<decltype(cuDeviceGet)>("cuDeviceGet");
  static const auto kGetState =
      find_driver_call<decltype(cuDevicePrimaryCtxGetState)>("cuDevicePrimaryCtxGetState");
  CUdevice device = 0;
  unsigned flags = 0;
  int active = 0;
  return kGetDevice(&device, index) == CUDA_SUCCESS &&
         kGetState(device, &flags, &active) == CUDA_SUCCESS && active != 0;
}

}  // namespace

void report(cudaError_t status, const char* doing) noexcept {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  if (status == cudaErrorCudartUnloading) return;
  log::warn("CUDA error while {}: {}", doing, cudaGetErrorString(status));
}

int count() {
  static const int kCount = [] {
    int count = 0;
    if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
    static_cast<void>(cudaGetLastError());
    return 0;
  }();
  return kCount;
}

std::string name(Device device) { return properties_of(device).name; }

std::string pci_address(Device device) {
  const cudaDeviceProp properties = properties_of(device);
  return fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pciDomainID, properties.pciBusID,
                     properties.pciDeviceID);
}

int64_t memory_bytes(Device device) {
  return static_cast<int64_t>(properties_of(device).totalGlobalMem);
}

int multiprocessor_count(Device device) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device.cuda_index),
        "counting the GPU's multiprocessors");
  return count;
}

Device current() {
  int index = 0;
  check(cudaGetDevice(&index), "asking for the current GPU");
  return Device::cuda(index);
}

bool is_gpu_addressable(const void* address) {
  if (count() == 0) return false;
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, address), "asking where a buffer is");
  return attributes.type != cudaMemoryTypeUnregistered && attributes.devicePointer == address;
}

DeviceScope::DeviceScope(Device device) {
  if (!device.is_cuda()) return;
  // Going back to a GPU would make a context there, of hundreds of megabytes, if it had none.
  const int previous = current().cuda_index;
  if (previous != device.cuda_index && has_context(previous)) previous_device_ = previous;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture mode");
  // Also on the current GPU: this gives a new thread its context, which UCX looks for.
  const cudaError_t status = cudaSetDevice(device.cuda_index);
  if (status != cudaSuccess) {
    report(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture mode");
    check(status, ("selecting GPU " + std::to_string(device.cuda_index)).c_str());
  }
  previous_capture_mode_ = mode;
}

DeviceScope::~DeviceScope() {
  if (previous_device_ >= 0) report(cudaSetDevice(previous_device_), "restoring the current GPU");
  if (previous_capture_mode_ >= 0) {
    auto mode = static_cast<cudaStreamCaptureMode>(previous_capture_mode_);
    report(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture mode");
  }
}

Buffer Buffer::on_gpu(Device device, size_t bytes) {
  const DeviceScope scope(device);
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes),
        ("allocating " + std::to_string(bytes) + " bytes on the GPU").c_str());
  return {{static_cast<std::byte*>(memory), [](std::byte* start) { release(cudaFree, start); }},
          bytes};
}

Buffer Buffer::pinned(size_t bytes) {
  if (bytes == 0) return {};
  const DeviceScope scope(current());
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
        ("allocating " + std::to_string(bytes) + " bytes of pinned memory").c_str());
  return {{static_cast<std::byte*>(memory), [](std::byte* start) { release(cudaFreeHost, start); }},
          bytes};
}

Buffer Buffer::registered() const {
  check(cudaHostRegister(data(), size(), cudaHostRegisterPortable | cudaHostRegisterMapped),
        "pinning host memory");
  return {{data(), [memory = memory_](std::byte* start) { release(cudaHostUnregister, start); }},
          size()};
}

OwnedStream::OwnedStream(Priority priority)
    : stream_(create_stream(priority), [](cudaStream_t stream) {
        report(cudaStreamDestroy(stream), "destroying a stream");
      }) {}

Event::Event(Timing timing)
    : event_(create_event(timing),
             [](cudaEvent_t event) { report(cudaEventDestroy(event), "destroying an event"); }) {}

void Event::record(Stream stream) {
  check(cudaEventRecord(event_.get(), stream), "recording an event");
}

bool Event::reached() const {
  const cudaError_t status = cudaEventQuery(event_.get());
  if (status == cudaErrorNotReady) return false;
  check(status, "waiting for the GPU");
  return true;
}

double Event::seconds_since(const Event& start) const {
  check(cudaEventSynchronize(event_.get()), "waiting for the GPU");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.event_.get(), event_.get()), "reading a timer");
  return milliseconds * 1e-3;
}

void memcpy_async(void* destination, const void* source, size_t bytes, Stream stream) {
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream), "copying memory");
}

void synchronize(Stream stream) { check(cudaStreamSynchronize(stream), "waiting for the GPU"); }

bool is_idle(Stream stream) {
  const cudaError_t status = cudaStreamQuery(stream);
  if (status == cudaErrorNotReady) return false;
  check(status, "asking whether a stream is idle");
  return true;
}

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "asking whether a stream is being captured");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace kvferry::gpu
