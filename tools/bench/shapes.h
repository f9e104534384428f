#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace kvferry::bench {

/// What a model keeps per token, in bf16.
struct Shape {
  std::string_view name;
  int layers = 0;
  /// 2 for K and V, 1 for MLA's latent.
  int parts = 0;
  int heads = 0;
  int head_bytes = 0;
  /// The usual one. Benchmarks also run each shape at page size 1.
  int page_size = 0;

  constexpr int64_t token_bytes() const { return int64_t{layers} * parts * heads * head_bytes; }
};

inline constexpr Shape kLlama8b{"llama3-8b", 32, 2, 8, 256, 16};
inline constexpr Shape kLlama70bTp8{"llama3-70b-tp8", 80, 2, 1, 256, 16};
inline constexpr Shape kDeepSeekV3{"deepseek-v3", 61, 1, 1, 1152, 64};
/// Small enough for a laptop to hold a request of 128K tokens.
inline constexpr Shape kQwen05b{"qwen2.5-0.5b", 24, 2, 2, 128, 16};
/// The planes of llama3-8b with almost nothing in them, for costs that do not depend on bytes.
inline constexpr Shape kNarrow{"narrow", 32, 2, 1, 16, 16};
/// As vLLM allocates: K and V of 64 tokens make one block of 256 KiB in each layer.
inline constexpr Shape kVllmBlocks{"vllm-blocks", 32, 1, 16, 256, 64};

inline constexpr std::array kStandardShapes{kLlama8b, kLlama70bTp8, kDeepSeekV3};
inline constexpr std::array kShapes{kLlama8b, kLlama70bTp8, kDeepSeekV3,
                                    kQwen05b, kNarrow,      kVllmBlocks};

/// A standard request has this many tokens, on shuffled pages of a pool that holds ten of them.
inline constexpr int64_t kStandardTokens = 8192;
inline constexpr int kRequestsPerPool = 10;

inline const Shape& shape_named(std::string_view name) {
  for (const Shape& shape : kShapes) {
    if (shape.name == name) return shape;
  }
  throw std::invalid_argument("unknown shape " + std::string(name));
}

}  // namespace kvferry::bench
