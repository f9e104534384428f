#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace kvferry {

/// A borrowed list of slots, one per token, as int32 or int64. A slot is
/// `page * page_size + offset`; a negative one stands for a token that is left out.
class Slots {
 public:
  Slots() = default;
  // NOLINTBEGIN(google-explicit-constructor): a view, converted to as freely as std::span is.
  Slots(std::span<const int32_t> slots) : data_(slots.data()), size_(slots.size()) {}
  Slots(std::span<const int64_t> slots) : data_(slots.data()), size_(slots.size()), wide_(true) {}
  Slots(const std::vector<int32_t>& slots) : Slots(std::span(slots)) {}
  Slots(const std::vector<int64_t>& slots) : Slots(std::span(slots)) {}
  // NOLINTEND(google-explicit-constructor)

  const void* data() const { return data_; }
  size_t size() const { return size_; }
  bool is_int64() const { return wide_; }

 private:
  const void* data_ = nullptr;
  size_t size_ = 0;
  bool wide_ = false;
};

}  // namespace kvferry
