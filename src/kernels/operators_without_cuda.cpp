// What takes the place of the operators' kernels in a build without the toolkit.

#include "kernels/backends.h"
#include "kernels/scratch.h"

namespace kvferry::kernels {
namespace {

/// In such a build, asking for a GPU throws the error that says what to do.
void refuse_gpu() { current_gpu(); }

}  // namespace

Scratch::Scratch(int64_t /*bytes*/, const Executor& /*executor*/) { refuse_gpu(); }
Device device_holding(const void* /*address*/) { return Device::host(); }

namespace cuda {

void run(const Move& /*move*/, const Executor& /*executor*/) { refuse_gpu(); }
void run(const Store& /*store*/, const Executor& /*executor*/) { refuse_gpu(); }
void run(const Expansion& /*expansion*/, const Executor& /*executor*/) { refuse_gpu(); }
bool take_out_of_range(Stream /*stream*/) { return false; }

}  // namespace cuda
}  // namespace kvferry::kernels
