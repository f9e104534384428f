#include <optional>

#include "bindings.h"
#include "gpu/keep_alive.h"
#include "ops/cache_copy.h"
#include "slot_list.h"

namespace kvferry::python {
namespace {

using nb::literals::operator""_a;

/// Python's GpuSlots, or else whatever a SlotList takes.
class AnySlots {
 public:
  explicit AnySlots(nb::handle slots) {
    if (nb::isinstance<ops::PlacedSlots>(slots)) {
      placed_ = nb::cast<ops::PlacedSlots>(slots);
    } else {
      placed_ = {on_host_.emplace(slots).slots(), Device::host()};
    }
  }

  const ops::PlacedSlots& placed() const { return placed_; }

 private:
  std::optional<SlotList> on_host_;
  ops::PlacedSlots placed_;
};

template <class Value>
const Value* at(uintptr_t address) {
  return reinterpret_cast<const Value*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void make_gpu_slots(ops::PlacedSlots* self, uintptr_t address, size_t count, bool is_int64,
                    int cuda_index) {
  const Slots slots = is_int64 ? Slots(std::span(at<int64_t>(address), count))
                               : Slots(std::span(at<int32_t>(address), count));
  new (self) ops::PlacedSlots{slots, {cuda_index}};
}

void copy_staged(bool gathers, const KvCache& cache, nb::handle slots, uintptr_t address,
                 size_t bytes, int cuda_index, uintptr_t stream, int max_sms) {
  const AnySlots list(slots);
  const nb::gil_scoped_release released;
  ops::copy_staged(gathers ? ops::Direction::kGather : ops::Direction::kScatter, cache,
                   list.placed(), {at<std::byte>(address), bytes, {cuda_index}},
                   {to_stream(stream), max_sms});
}

void copy_between(const KvCache& src, nb::handle src_slots, const KvCache& dst,
                  nb::handle dst_slots, uintptr_t stream, int max_sms) {
  const AnySlots from(src_slots);
  const AnySlots to(dst_slots);
  const nb::gil_scoped_release released;
  ops::copy_between(src, from.placed(), dst, to.placed(), {to_stream(stream), max_sms});
}

void keep_until_passed(int cuda_index, uintptr_t stream, uintptr_t address, nb::object owner) {
  const gpu::OwnedMemory memory{at<void>(address), std::make_shared<nb::object>(std::move(owner))};
  gpu::keep_until_passed({{cuda_index}, to_stream(stream)}, {&memory, address != 0 ? 1U : 0U});
}

}  // namespace

void bind_copy(nb::module_& module) {
  nb::class_<ops::PlacedSlots>(module, "GpuSlots")
      .def("__init__", &make_gpu_slots, "address"_a, "count"_a, "is_int64"_a, "cuda_index"_a);
  module.def("copy_staged", &copy_staged, "gathers"_a, "cache"_a, "slots"_a.none(), "address"_a,
             "nbytes"_a, "cuda_index"_a, "stream"_a, "max_sms"_a);
  module.def("copy_between", &copy_between, "src"_a, "src_slots"_a.none(), "dst"_a,
             "dst_slots"_a.none(), "stream"_a, "max_sms"_a);
  module.def("keep_until_passed", &keep_until_passed, "cuda_index"_a, "stream"_a, "address"_a,
             "owner"_a);
  module.def(
      "check_indices",
      [](int cuda_index, uintptr_t stream) {
        if (gpu::count() > 0) check_indices({cuda_index}, to_stream(stream));
      },
      "cuda_index"_a, "stream"_a, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace kvferry::python
