// What takes the place of the CUDA runtime in a build without the toolkit.

#include "gpu/device.h"
#include "gpu/ipc.h"
#include "gpu/scratch.h"

namespace kvferry::gpu {
namespace {

[[noreturn]] void refuse() {
  throw CudaError("this build of kvferry has no CUDA support; build it again with nvcc on PATH");
}

}  // namespace

int count() { return 0; }
std::string name(Device /*device*/) { refuse(); }
std::string pci_address(Device /*device*/) { refuse(); }
int64_t memory_bytes(Device /*device*/) { refuse(); }
int multiprocessor_count(Device /*device*/) { refuse(); }
Device current() { refuse(); }
bool is_gpu_addressable(const void* /*address*/) { return false; }

DeviceScope::DeviceScope(Device device) {
  if (device.is_cuda()) refuse();
}
DeviceScope::~DeviceScope() = default;

Buffer Buffer::on_gpu(Device /*device*/, size_t /*bytes*/) { refuse(); }
Buffer Buffer::pinned(size_t /*bytes*/) { refuse(); }
Buffer Buffer::registered() const { refuse(); }

OwnedStream::OwnedStream(Priority /*priority*/) : stream_(nullptr, nullptr) { refuse(); }

// NOLINTBEGIN(readability-convert-member-functions-to-static)
Event::Event(Timing /*timing*/) : event_(nullptr, nullptr) { refuse(); }
void Event::record(Stream /*stream*/) { refuse(); }
bool Event::reached() const { refuse(); }
double Event::seconds_since(const Event& /*start*/) const { refuse(); }
// NOLINTEND(readability-convert-member-functions-to-static)

void memcpy_async(void* /*destination*/, const void* /*source*/, size_t /*bytes*/,
                  Stream /*stream*/) {
  refuse();
}
void synchronize(Stream /*stream*/) { refuse(); }
bool is_capturing(Stream /*stream*/) { refuse(); }
bool is_idle(Stream /*stream*/) { refuse(); }

Allocation allocation_of(const void* /*address*/) { refuse(); }
IpcHandle export_allocation(const Allocation& /*allocation*/) { refuse(); }
Buffer import_allocation(const IpcHandle& /*handle*/) { refuse(); }
Link link_to(const std::string& /*address*/) { refuse(); }

Scratch::Scratch(int64_t /*bytes*/, const Executor& /*executor*/) { refuse(); }
Device device_holding(const void* /*address*/) { return Device::host(); }

}  // namespace kvferry::gpu
