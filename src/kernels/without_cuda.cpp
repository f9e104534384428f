// What takes the place of the kernels in a build without the toolkit.

#include "kernels/backends.h"
#include "kernels/copy/upload.h"

namespace kvferry::kernels::cuda {
namespace {

/// In such a build, asking for a GPU throws the error that says what to do.
void refuse() { gpu::current(); }

}  // namespace

void load_upload() { refuse(); }
void upload(const std::byte* /*pinned*/, std::byte* /*on_gpu*/, size_t /*bytes*/,
            const gpu::Executor& /*executor*/) {
  refuse();
}

void load_copy() { refuse(); }
void run(const Copy& /*copy*/, const gpu::Executor& /*executor*/) { refuse(); }
void run(const Move& /*move*/, const gpu::Executor& /*executor*/) { refuse(); }
void run(const Store& /*store*/, const gpu::Executor& /*executor*/) { refuse(); }
void run(const Expansion& /*expansion*/, const gpu::Executor& /*executor*/) { refuse(); }

}  // namespace kvferry::kernels::cuda
