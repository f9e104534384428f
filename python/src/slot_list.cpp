#include "slot_list.h"

#include <span>
#include <stdexcept>
#include <string>

#include "base/limits.h"
#include "base/require.h"

namespace kvferry::python {
namespace {

std::string type_of(nb::handle object) { return nb::inst_name(object).c_str(); }

int64_t read_slot(nb::handle item) {
  if (!PyLong_CheckExact(item.ptr()) && (PyBool_Check(item.ptr()) || !PyIndex_Check(item.ptr()))) {
    throw std::invalid_argument("slots must be integers, not " + type_of(item));
  }
  int overflow = 0;
  const int64_t slot = PyLong_AsLongAndOverflow(item.ptr(), &overflow);
  if (overflow != 0) throw std::invalid_argument("a slot is out of range: it exceeds 64 bits");
  if (slot == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return slot;
}

std::vector<int64_t> read_range(nb::handle range) {
  const Py_ssize_t size = PyObject_Length(range.ptr());
  if (size < 0 || size > kMaxTokens) {
    PyErr_Clear();
    throw std::invalid_argument("the range has more tokens than the limit of " +
                                std::to_string(kMaxTokens));
  }
  std::vector<int64_t> slots(size);
  if (slots.empty()) return slots;
  // With both ends in range, so is everything between them.
  read_slot(range[nb::int_(-1)]);
  auto slot = static_cast<uint64_t>(read_slot(range.attr("start")));
  const auto step = static_cast<uint64_t>(read_slot(range.attr("step")));
  for (int64_t& entry : slots) {
    entry = static_cast<int64_t>(slot);
    slot += step;
  }
  return slots;
}

std::vector<int64_t> read_sequence(nb::handle sequence) {
  const nb::object items = nb::steal(PySequence_Fast(sequence.ptr(), "slots must be a sequence"));
  if (!items.is_valid()) throw nb::python_error();
  const bool is_list = PyList_Check(items.ptr());
  const Py_ssize_t size = Py_SIZE(items.ptr());
  std::vector<int64_t> slots(size);
  for (Py_ssize_t i = 0; i < size; ++i) {
    PyObject* item = is_list ? NB_LIST_GET_ITEM(items.ptr(), i) : NB_TUPLE_GET_ITEM(items.ptr(), i);
    if (PyLong_CheckExact(item)) {
      slots[i] = read_slot(item);
      continue;
    }
    // This runs the item's __index__, during which any code may change the list.
    slots[i] = read_slot(nb::borrow(item));
    if (Py_SIZE(items.ptr()) != size) {
      throw std::invalid_argument("slots changed size during the call");
    }
  }
  return slots;
}

}  // namespace

template <typename Integer>
void SlotList::read_array() {
  const auto* data = static_cast<const Integer*>(array_.data());
  const int64_t stride = array_.stride(0);
  if (stride == 1) {
    slots_ = std::span(data, array_.size());
    return;
  }
  copy_.resize(array_.size());
  for (size_t i = 0; i < copy_.size(); ++i) copy_[i] = data[static_cast<int64_t>(i) * stride];
  slots_ = copy_;
}

SlotList::SlotList(nb::handle slots) {
  if (nb::isinstance<PageTable>(slots)) {
    const auto& pages = nb::cast<const PageTable&>(slots);
    slots_ = Pages(*pages.ids, pages.num_tokens, pages.first_token);  // NOLINT(*-slicing)
    return;
  }
  if (!PyList_CheckExact(slots.ptr()) && nb::try_cast(slots, array_, /*convert=*/false)) {
    if (array_.device_type() != nb::device::cpu::value &&
        array_.device_type() != nb::device::cuda_host::value) {
      throw std::invalid_argument("slots must be in host memory, not on a GPU");
    }
    if (array_.ndim() != 1) {
      throw std::invalid_argument("slots must have one dimension, not " +
                                  std::to_string(array_.ndim()));
    }
    if (array_.dtype() == nb::dtype<int64_t>()) {
      read_array<int64_t>();
    } else if (array_.dtype() == nb::dtype<int32_t>()) {
      read_array<int32_t>();
    } else if (array_.size() != 0) {
      throw std::invalid_argument("an array of slots must have dtype int32 or int64");
    }
    return;
  }
  if (PySequence_Check(slots.ptr()) == 0) {
    throw std::invalid_argument("slots must be a list, a range or an array, not " + type_of(slots));
  }
  copy_ = PyRange_Check(slots.ptr()) ? read_range(slots) : read_sequence(slots);
  slots_ = copy_;
}

void bind_pages(nb::module_& module) {
  using nb::literals::operator""_a;
  const auto make = [](PageTable* self, nb::handle block_ids, int64_t num_tokens) {
    KVFERRY_REQUIRE(num_tokens >= 0 && num_tokens <= kMaxTokens,
                    "num_tokens is {}; it must be from 0 to {}", num_tokens, kMaxTokens);
    const SlotList list(block_ids);
    const Slots ids = list.slots();
    KVFERRY_REQUIRE(!ids.paging(), "block_ids must be numbers, not Pages");
    const auto copy = [&]<typename Id>(Id /*type*/) {
      const auto* const first = static_cast<const Id*>(ids.data());
      return std::make_shared<const std::vector<int64_t>>(first, first + ids.size());
    };
    new (self) PageTable{ids.is_int64() ? copy(int64_t{}) : copy(int32_t{}), num_tokens};
  };
  const auto slice = [](const PageTable& self, const nb::slice& tokens) {
    const auto [start, stop, step, length] = tokens.compute(self.num_tokens);
    KVFERRY_REQUIRE(step == 1, "Pages cannot be sliced with a step");
    return PageTable{self.ids, static_cast<int64_t>(length), self.first_token + start};
  };
  nb::class_<PageTable>(module, "Pages",
                        "A block table, wherever slots are taken: `num_tokens` tokens fill the "
                        "pages `block_ids` in order.\n\nThose of a negative page are left out. It "
                        "keeps a copy of the ids, and is sliced by token.")
      .def("__init__", make, "block_ids"_a, "num_tokens"_a)
      .def("__len__", [](const PageTable& self) { return self.num_tokens; })
      .def("__getitem__", slice)
      .def("__repr__", [](const PageTable& self) {
        return nb::str("<kvferry.Pages of {} tokens>").format(self.num_tokens);
      });
}

}  // namespace kvferry::python
