// What takes the place of the kernels in a build without the toolkit.

#include "kernels/backends.h"
#include "kernels/codec/gpu.h"
#include "kernels/copy/upload.h"

namespace kvferry::kernels {
namespace {

/// In such a build, asking for a GPU throws the error that says what to do.
void refuse() { gpu::current(); }

}  // namespace

void cuda::load_upload() { refuse(); }
void cuda::upload(const std::byte* /*pinned*/, std::byte* /*on_gpu*/, size_t /*bytes*/,
                  const gpu::Executor& /*executor*/) {
  refuse();
}

void cuda::load_conversions() { refuse(); }
void cuda::run(const ConvertedRows& /*rows*/, const gpu::Executor& /*executor*/) { refuse(); }

void cuda::load_copy() { refuse(); }
void cuda::run(const Copy& /*copy*/, const gpu::Executor& /*executor*/) { refuse(); }
void cuda::run(const BlockCopy& /*copy*/, const gpu::Executor& /*executor*/) { refuse(); }
void cuda::run(const Move& /*move*/, const gpu::Executor& /*executor*/) { refuse(); }
void cuda::run(const Store& /*store*/, const gpu::Executor& /*executor*/) { refuse(); }
void cuda::run(const Expansion& /*expansion*/, const gpu::Executor& /*executor*/) { refuse(); }

void codec::on_gpu::load_kernels() { refuse(); }
void codec::on_gpu::pack(const Job& /*job*/, bool /*compress*/, std::byte* /*out*/,
                         const Budget& /*budget*/) {
  refuse();
}
void codec::on_gpu::unpack(const Job& /*job*/, const Sections& /*sections*/,
                           const std::byte* /*packed*/, const Budget& /*budget*/) {
  refuse();
}

}  // namespace kvferry::kernels
