#pragma once

#include <string>
#include <string_view>

#include "support/test_pool.h"

namespace kvferry::test {

/// The oracle of a node that holds a bfloat16 model in e4m3, with a scale for each layer.
class Narrowing {
 public:
  Narrowing(const Model& wide, const Rank& rank, Memory memory);

  static Model narrowed(Model wide);
  /// `narrow` with the scales.
  static CacheLayout scaled(CacheLayout narrow);
  static float scale_of(int layer) { return 0.75F * static_cast<float>(layer + 1); }

  /// Empty if those slots of `cache` hold the request's values, rounded; else names one that is
  /// off.
  std::string first_difference(const KvCache& cache, std::string_view request,
                               const SlotLists& slots, const Portion& portion);

 private:
  TestPool wide_;
};

}  // namespace kvferry::test
