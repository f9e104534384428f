#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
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

  struct Paging {
    int64_t num_tokens = 0;
    int64_t first_token = 0;
  };
  /// Set if the list is of Pages.
  const std::optional<Paging>& paging() const { return paging_; }

 protected:
  Slots(Slots pages, Paging paging) : Slots(pages) { paging_ = paging; }

 private:
  std::optional<Paging> paging_;
  const void* data_ = nullptr;
  size_t size_ = 0;
  bool wide_ = false;
};

/// A borrowed block table, which goes wherever slots do, at a cost that follows its pages.
class Pages : public Slots {
 public:
  /// The tokens from `first_token` on, of a sequence that fills the pages `ids` in their order.
  /// Those of a negative page are left out.
  Pages(Slots ids, int64_t num_tokens, int64_t first_token = 0)
      : Slots(ids, {num_tokens, first_token}) {}
};

}  // namespace kvferry
