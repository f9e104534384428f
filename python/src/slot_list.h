#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <vector>

#include "bindings.h"
#include "kvferry/slots.h"

namespace kvferry::python {

/// Slots from Python: a range, a sequence of integers, or a host array of int32 or int64, which is
/// borrowed if it is contiguous. Made and destroyed with the GIL held.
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
