#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "kernels/convert/store.h"
#include "ops/call_context.h"
#include "ops/rows.h"

// What the operators that store a layer's new tokens share.

namespace kvferry::ops {

/// K, V or the like: its new tokens, the cache that they go to, and what happens to them on the
/// way.
struct StoredPart {
  Rows tokens;
  Rows cache;
  kernels::Conversion conversion = {};

  /// Has it store `fp8(x / scale)`. There is one scale, or one for each of `heads`, which are then
  /// the first of a row's two axes.
  void divide_by(CallContext& call, const Tensor& scale, int64_t heads = 1);
};

/// Parts that go to the same slots.
class StoredParts {
 public:
  /// Throws unless their caches have one page size.
  StoredParts(std::initializer_list<StoredPart> parts);

  /// The slots that every cache has.
  int32_t capacity() const { return capacity_; }

  /// `slots_name` is that of the arguments that the routes come from.
  void run(const CallContext& call, const kernels::Routes& routes, int64_t tokens,
           const char* slots_name, bool last_wins = false) const;
  /// With a slot for each token. A negative one leaves its token out.
  void run(CallContext& call, const Tensor& slot_mapping, int64_t tokens,
           bool last_wins = false) const;

 private:
  std::vector<kernels::ConvertedBatch> batches_;
  int32_t capacity_ = kernels::kMaxSlots;
};

/// Whether vLLM's `kv_cache_dtype` asks for anything but the input as it is.
bool is_quantized(std::string_view kv_cache_dtype);

/// The cache, with the dtype that `kv_cache_dtype` gives its elements. Throws if it cannot hold
/// `tokens` in that way.
Tensor as_stored(Tensor cache, const Tensor& tokens, std::string_view kv_cache_dtype);

}  // namespace kvferry::ops
