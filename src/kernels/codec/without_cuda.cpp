// In a build without the toolkit, PackLauncher's constructor throws before it comes to these.

#include <cstdlib>

#include "kernels/codec/gpu.h"

namespace kvferry::kernels::codec::on_gpu {

void load_kernels() { std::abort(); }

void pack(const Job& /*job*/, bool /*compress*/, std::byte* /*out*/, const Budget& /*budget*/) {
  std::abort();
}

void unpack(const Job& /*job*/, const Sections& /*sections*/, const std::byte* /*packed*/,
            const Budget& /*budget*/) {
  std::abort();
}

}  // namespace kvferry::kernels::codec::on_gpu
