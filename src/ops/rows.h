#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "kernels/copy/planes.h"
#include "ops/tensor.h"

namespace kvferry::ops {

/// A buffer as the copy sees it: slots, each with a row of the same shape. An operator's whole job
/// is to say this of its arguments.
struct Rows {
  /// The row of slot 0.
  Tensor row;
  int64_t page_size = 1;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  /// The slots that the buffer is known to hold.
  int64_t capacity = kernels::kMaxSlots;
  /// If set, the row's first axis runs through these addresses, and its `data` is an offset.
  const uint64_t* table = nullptr;

  static Rows by_slot(const Tensor& tensor, int slot_axis = 0);
  /// `page_axis` comes before `token_axis`.
  static Rows by_page(const Tensor& tensor, int page_axis, int token_axis);

  /// Where slots lie in a buffer whose shape is not consulted, in bytes.
  struct Spacing {
    int64_t offset = 0;
    int64_t page_size = 1;
    int64_t page_stride = 0;
    int64_t token_stride = 0;
  };
  /// As many whole pages as lie between the tensor's first byte and its last. Throws if that is
  /// none, unless the tensor is empty.
  static Rows within(const Tensor& tensor, const Spacing& spacing, std::initializer_list<Axis> row);
  /// One buffer for each of `addresses`, which come from `tensor`. The row's first axis counts
  /// them.
  static Rows behind(const Tensor& tensor, const uint64_t* addresses, const Spacing& spacing,
                     std::initializer_list<Axis> row);
};

/// Appends the batches that copy one row to the other, with every axis merged that can be. Throws
/// if the rows' shapes differ, or if the destination repeats its memory along an axis.
void pair_rows(const Rows& source, const Rows& destination,
               std::vector<kernels::PlaneBatch>& batches);

/// What turns one tensor's elements into the other's. Throws if there is no such conversion.
kernels::Conversion conversion_between(const Tensor& source, const Tensor& destination,
                                       kernels::Scaling scaling = kernels::Scaling::kNone);

}  // namespace kvferry::ops
