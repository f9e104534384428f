#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "bindings.h"
#include "kvferry/slots.h"

namespace kvferry::python {

/// Python's Pages.
struct PageTable {
  std::shared_ptr<const std::vector<int64_t>> ids;
  int64_t num_tokens = 0;
  int64_t first_token = 0;
};

void bind_pages(nb::module_& module);

/// Slots from Python: Pages, a range, a sequence of integers, or a host array of int32 or int64,
/// which is borrowed if it is contiguous. Made and destroyed with the GIL held.
class SlotList {
 public:
  /// Throws std::invalid_argument for anything else.
  explicit SlotList(nb::handle slots);
  SlotList(const SlotList&) = delete;
  SlotList& operator=(const SlotList&) = delete;

  /// Valid for as long as this object.
  Slots slots() const { return slots_; }

 private:
  template <typename Integer>
  void read_array();

  nb::ndarray<nb::ro> array_;
  std::vector<int64_t> copy_;
  Slots slots_;
};

}  // namespace kvferry::python
