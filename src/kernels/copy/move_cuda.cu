#include <algorithm>
#include <bit>

#include "gpu/scratch.h"
#include "kernels/backends.h"
#include "kernels/copy/move.h"
#include "kernels/index/flag.h"
#include "kernels/launch.cuh"

// Rows depend on each other, columns do not. So a block takes a strip of columns through all the
// rows that move, reads it whole, and only then writes it: no block waits for another.

namespace kvferry::kernels::cuda {
namespace {

constexpr int kSteps = 4;
constexpr int kMaxThreads = 1024;
/// The words that a block holds in registers.
constexpr int64_t kHeldWords = kSteps * kMaxThreads;
/// A strip of fewer 16-byte words would use half of each DRAM sector.
constexpr int64_t kMinStripWords = 2;
constexpr int64_t kLineWords = 8;
constexpr int64_t kScratchBytes = int64_t{64} << 20;
constexpr int64_t kMaxGridY = 65535;

struct MoveLaunch {
  Move move;
  uint32_t* out_of_range;
  /// A strip is 2^strip_bits words wide.
  uint32_t strip_bits = 0;
  /// Room for one strip per block, where registers are too few.
  uint4* scratch = nullptr;

  __device__ uint32_t column() const { return threadIdx.x & ((1U << strip_bits) - 1); }
  __device__ uint32_t first_token() const { return threadIdx.x >> strip_bits; }
  __device__ uint32_t tokens_per_step() const { return blockDim.x >> strip_bits; }

  __device__ Route route(int64_t token) const {
    if (token >= move.tokens) return {};
    const Route found = move.routes(static_cast<int32_t>(token));
    if (found.out_of_range()) *out_of_range = 1;
    return found;
  }
};

/// Holds a strip in registers.
class HeldStrip {
 public:
  __device__ explicit HeldStrip(const MoveLaunch& launch) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      routes_[step] = launch.route(launch.first_token() + step * launch.tokens_per_step());
    }
  }

  template <class Word>
  __device__ __forceinline__ void move(Word* column, int64_t row_words, bool in_row) const {
    Word words[kSteps] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Route& route = routes_[step];
      if (in_row && route.moves()) words[step] = __ldcg(column + route.source * row_words);
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Route& route = routes_[step];
      if (in_row && route.moves()) __stcg(column + route.destination * row_words, words[step]);
    }
  }

 private:
  Route routes_[kSteps];
};

/// Holds a strip in scratch memory. Each thread reads back only what it wrote.
class SpilledStrip {
 public:
  __device__ explicit SpilledStrip(const MoveLaunch& launch) : launch_(launch) {}

  template <class Word>
  __device__ __forceinline__ void move(Word* column, int64_t row_words, bool in_row) const {
    const int64_t block = blockIdx.y * gridDim.x + blockIdx.x;
    uint4* const room = launch_.scratch + (block * launch_.move.tokens << launch_.strip_bits);
    Word* const held = reinterpret_cast<Word*>(room) + launch_.column();
    const int64_t tokens = in_row ? launch_.move.tokens : 0;

    for (int64_t token = launch_.first_token(); token < tokens;
         token += launch_.tokens_per_step()) {
      const Route route = launch_.route(token);
      if (route.moves()) held[token << launch_.strip_bits] = column[route.source * row_words];
    }
    __syncthreads();
    for (int64_t token = launch_.first_token(); token < tokens;
         token += launch_.tokens_per_step()) {
      const Route route = launch_.route(token);
      if (route.moves()) column[route.destination * row_words] = held[token << launch_.strip_bits];
    }
    // The next buffer may have another word, and with it another thread to each byte of the room.
    __syncthreads();
  }

 private:
  const MoveLaunch& launch_;
};

template <class Word, class Strip>
__device__ __forceinline__ void move_strips(const MoveLaunch& launch, const Strip& strip,
                                            uint64_t buffer, int64_t row_bytes) {
  const int64_t row_words = row_bytes / static_cast<int64_t>(sizeof(Word));
  for (int64_t first = int64_t{blockIdx.x} << launch.strip_bits; first < row_words;
       first += int64_t{gridDim.x} << launch.strip_bits) {
    const int64_t column = first + launch.column();
    strip.move(reinterpret_cast<Word*>(buffer) + column, row_words, column < row_words);
  }
}

/// Strips along x, so that blocks which run together share DRAM pages; buffers along y.
template <class Strip>
__global__ void __launch_bounds__(kMaxThreads)
    move_in_place(const __grid_constant__ MoveLaunch launch) {
  await_earlier_kernels();
  // These loads are under way before the slots are waited for.
  uint64_t buffer = launch.move.buffers[blockIdx.y];
  int64_t row_bytes = launch.move.row_bytes[blockIdx.y];
  const Strip strip(launch);

  for (int64_t number = blockIdx.y;;) {
    if (row_bytes < 0) *launch.out_of_range = 1;
    const auto bits = static_cast<uint32_t>(buffer | row_bytes);
    if (bits % 16 == 0) {
      move_strips<uint4>(launch, strip, buffer, row_bytes);
    } else if (bits % 8 == 0) {
      move_strips<uint2>(launch, strip, buffer, row_bytes);
    } else if (bits % 4 == 0) {
      move_strips<uint32_t>(launch, strip, buffer, row_bytes);
    } else {
      move_strips<uint8_t>(launch, strip, buffer, row_bytes);
    }
    number += gridDim.y;
    if (number >= launch.move.num_buffers) return;
    buffer = launch.move.buffers[number];
    row_bytes = launch.move.row_bytes[number];
  }
}

int64_t strips_per_row(const Move& move, int64_t strip_words) {
  // Rows are described on the GPU. Without a guess there are blocks enough to fill it, of which
  // those past the end of a row retire at once.
  constexpr int64_t kBlocks = 1024;
  const int64_t strip_bytes = strip_words * static_cast<int64_t>(sizeof(uint4));
  return move.expected_row_bytes > 0
             ? std::min(divide_up(move.expected_row_bytes, strip_bytes), kBlocks)
             : divide_up(kBlocks, move.num_buffers);
}

uint32_t log2_of(int64_t power_of_two) {
  return static_cast<uint32_t>(std::countr_zero(static_cast<uint64_t>(power_of_two)));
}

void launch_held(MoveLaunch launch, const gpu::Executor& executor) {
  const int64_t tokens = launch.move.tokens;
  const auto most_words = std::bit_floor(static_cast<uint64_t>(kHeldWords / tokens));
  const int64_t strip_words = std::min<int64_t>(most_words, tokens <= 64 ? 16 : kLineWords);
  launch.strip_bits = log2_of(strip_words);
  const dim3 grid(strips_per_row(launch.move, strip_words),
                  std::min(launch.move.num_buffers, kMaxGridY));
  const auto threads = static_cast<int>(divide_up(tokens * strip_words, kSteps * 32) * 32);
  launch_kernel(move_in_place<HeldStrip>, grid, threads, launch, executor);
}

void launch_spilled(MoveLaunch launch, const gpu::Executor& executor) {
  constexpr int64_t kEnoughBlocks = 256;
  const int64_t column_bytes = launch.move.tokens * static_cast<int64_t>(sizeof(uint4));
  const int64_t strip_words =
      kEnoughBlocks * kLineWords * column_bytes <= 2 * kScratchBytes ? kLineWords : kMinStripWords;
  const int64_t blocks = std::max<int64_t>(kScratchBytes / (strip_words * column_bytes), 1);
  const int64_t strips = std::min(strips_per_row(launch.move, strip_words), blocks);
  const dim3 grid(strips, std::min(launch.move.num_buffers, blocks / strips));

  const gpu::Scratch scratch(strips * grid.y * strip_words * column_bytes, executor);
  launch.strip_bits = log2_of(strip_words);
  launch.scratch = reinterpret_cast<uint4*>(scratch.data());
  launch_kernel(move_in_place<SpilledStrip>, grid, kMaxThreads, launch, executor);
}

}  // namespace

void run(const Move& move, const gpu::Executor& executor) {
  const MoveLaunch launch{.move = move, .out_of_range = out_of_range_flag(executor.device)};
  if (move.tokens * kMinStripWords <= kHeldWords) {
    launch_held(launch, executor);
  } else {
    launch_spilled(launch, executor);
  }
}

}  // namespace kvferry::kernels::cuda
