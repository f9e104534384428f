#include "kvferry/cache.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/require.h"
#include "bindings.h"
#include "core/cache/pool.h"

namespace kvferry::python {
namespace {

using nb::literals::operator""_a;

/// Base address, page stride, token stride, head stride.
using PlaneTuple = std::tuple<uintptr_t, int64_t, int64_t, int64_t>;

void make_part(Part* self, std::string name, std::string dtype, int64_t head_bytes, int heads,
               int total_heads, int64_t page_size, int64_t num_pages,
               const std::map<int, PlaneTuple>& planes, std::vector<float> scales) {
  Part part{.name = std::move(name),
            .dtype = std::move(dtype),
            .head_bytes = head_bytes,
            .heads = heads,
            .total_heads = total_heads,
            .page_size = page_size,
            .num_pages = num_pages,
            .scales = std::move(scales)};
  for (const auto& [layer, plane] : planes) {
    const auto [address, page_stride, token_stride, head_stride] = plane;
    auto* base = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    part.planes[layer] = {base, page_stride, token_stride, head_stride};
  }
  new (self) Part(std::move(part));
}

void make_cache(KvCache* self, int cuda_index, std::vector<Part> parts, int tp_rank, int tp_size,
                int total_layers, std::string format, int cp_rank, int cp_size) {
  new (self) KvCache({.device = {cuda_index},
                      .parts = std::move(parts),
                      .tp_rank = tp_rank,
                      .tp_size = tp_size,
                      .total_layers = total_layers,
                      .format = std::move(format),
                      .cp_rank = cp_rank,
                      .cp_size = cp_size});
}

/// Finds `values`, in order, among the first words of a framework's object, and anchors the pool to
/// them. That needs no knowledge of the object's layout, nor later the GIL.
void anchor(const KvCache& cache, uintptr_t object, const std::vector<uintptr_t>& values) {
  constexpr size_t kWords = 10;
  const auto* word =
      reinterpret_cast<const uintptr_t*>(object);  // NOLINT(performance-no-int-to-ptr)
  const uintptr_t* const end = word + kWords;
  for (const uintptr_t value : values) {
    word = std::find(word, end, value);
    KVFERRY_REQUIRE(word != end, "this tensor hides where its storage is; describe it with `view`");
    core::Pool::of(cache).anchor(word++);
  }
}

/// A tensor that its framework has lent through DLPack, for as long as this object lives.
struct DlpackTensor {
  nb::ndarray<nb::ro> array;
  bool read_only = false;

  explicit DlpackTensor(nb::handle tensor) {
    if (nb::ndarray<> writable; nb::try_cast(tensor, writable, /*convert=*/false)) {
      array = nb::ndarray<nb::ro>(writable);
    } else if (nb::try_cast(tensor, array, /*convert=*/false)) {
      read_only = true;
    } else {
      throw std::invalid_argument(std::string("expected a DLPack tensor, not ") +
                                  nb::inst_name(tensor).c_str());
    }
  }

  std::vector<int64_t> per_axis(const int64_t* values) const {
    return {values, values + array.ndim()};
  }
};

}  // namespace

void bind_cache(nb::module_& module) {
  nb::class_<Part>(module, "Part")
      .def("__init__", &make_part, "name"_a, "dtype"_a, "head_bytes"_a, "heads"_a, "total_heads"_a,
           "page_size"_a, "num_pages"_a, "planes"_a, "scales"_a);

  nb::class_<KvCache>(module, "KvCache")
      .def("__init__", &make_cache, "cuda_index"_a, "parts"_a, "tp_rank"_a, "tp_size"_a,
           "total_layers"_a, "format"_a, "cp_rank"_a, "cp_size"_a)
      .def("anchor", &anchor, "object"_a, "values"_a)
      .def_prop_ro("num_slots", &KvCache::num_slots)
      .def_prop_ro("claimed_slots", &KvCache::claimed_slots);

  using Lent = const DlpackTensor&;
  nb::class_<DlpackTensor>(module, "DlpackTensor")
      .def(nb::init<nb::handle>(), "tensor"_a.none())
      .def_ro("read_only", &DlpackTensor::read_only)
      .def_prop_ro("address", [](Lent t) { return reinterpret_cast<uintptr_t>(t.array.data()); })
      .def_prop_ro("shape", [](Lent t) { return t.per_axis(t.array.shape_ptr()); })
      .def_prop_ro("strides", [](Lent t) { return t.per_axis(t.array.stride_ptr()); })
      .def_prop_ro("device",
                   [](Lent t) { return std::tuple(t.array.device_type(), t.array.device_id()); })
      .def_prop_ro("dtype", [](Lent t) {
        const nb::dlpack::dtype dtype = t.array.dtype();
        return std::tuple<int, int, int>(dtype.code, dtype.bits, dtype.lanes);
      });
}

}  // namespace kvferry::python
