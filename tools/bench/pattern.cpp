#include "bench/pattern.h"

namespace kvferry::bench {

void sweep_on_host(const Pattern& pattern, uint64_t* wrong) {
  const int words = pattern.pool.head_words;
  uint64_t differing = 0;
  for (int plane = 0; plane < pattern.pool.layers * pattern.pool.parts; ++plane) {
    for (int token = 0; token < pattern.tokens; ++token) {
      if (pattern.slots[token] < 0) continue;
      for (int head = 0; head < pattern.pool.heads; ++head) {
        const PatternHead at = head_of(pattern, plane, token, head);
        if (wrong == nullptr) {
          for (int i = 0; i < words; ++i) at.fill(i);
        } else {
          for (int i = 0; i < words; ++i) differing += at.is_wrong(i) ? 1 : 0;
        }
      }
    }
  }
  if (wrong != nullptr) *wrong += differing;
}

}  // namespace kvferry::bench
