#include "transport/mapped/shared_memory.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>
#include <system_error>

#include "base/fork.h"
#include "base/text.h"

namespace kvferry::transport {
namespace {

void check(bool succeeded, const char* doing) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), doing);
}

class File {
 public:
  File(const std::function<int()>& open, const char* doing) : descriptor_(open_unshared(open)) {
    check(descriptor_ >= 0, doing);
  }
  ~File() {
    close_unshared(descriptor_, [this] { close(descriptor_); });
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

std::string name_for(core::NodeId owner) { return "kvferry-" + core::to_hex(owner); }

/// Writable even for a reader, because CUDA pins nothing else on every GPU.
gpu::Buffer map(const File& file, size_t bytes, std::shared_ptr<File> keep_open) {
  void* const start =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.descriptor(), 0);
  check(start != MAP_FAILED, "mapping shared memory");
  static_cast<void>(madvise(start, bytes, MADV_DONTFORK));  // or a child would keep it allocated
  return {{static_cast<std::byte*>(start),
           [bytes, keep_open = std::move(keep_open)](std::byte* base) { munmap(base, bytes); }},
          bytes};
}

}  // namespace

SharedMemory create_shared_memory(core::NodeId owner, size_t bytes) {
  const auto file = std::make_shared<File>(
      [&] { return memfd_create(name_for(owner).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING); },
      "making shared memory");
  check(ftruncate(file->descriptor(), static_cast<off_t>(bytes)) == 0, "sizing shared memory");
  check(fcntl(file->descriptor(), F_ADD_SEALS, F_SEAL_SHRINK) == 0, "sealing shared memory");
  return {map(*file, bytes, file), file->descriptor()};
}

gpu::Buffer map_shared_memory(core::NodeId owner, int process, int descriptor) {
  const std::string path = fmt::format("/proc/{}/fd/{}", process, descriptor);
  std::array<char, 128> target{};
  if (readlink(path.c_str(), target.data(), target.size() - 1) < 0 ||
      !std::string_view(target.data()).starts_with("/memfd:" + name_for(owner))) {
    throw std::runtime_error(
        "the two are not on one machine, under one user and in one PID namespace");
  }

  const File file([&] { return open(path.c_str(), O_RDWR | O_CLOEXEC); },
                  "opening the sender's staging memory");
  const int seals = fcntl(file.descriptor(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    throw std::runtime_error("the sender's staging memory is not sealed");
  }
  struct stat status {};
  check(fstat(file.descriptor(), &status) == 0, "measuring the sender's staging memory");
  return map(file, static_cast<size_t>(status.st_size), nullptr);
}

}  // namespace kvferry::transport
