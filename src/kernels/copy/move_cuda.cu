#include <algorithm>
#include <bit>

#include "gpu/scratch.h"
#include "kernels/backends.h"
#include "kernels/copy/move.h"
#include "kernels/index/flag.h"
#include "kernels/index/slot_search.cuh"
#include "kernels/launch.cuh"

// Rows depend on each other, columns do not. So a block takes a strip of columns through all the
// rows that move, reads it whole, and only then writes it: no block waits for another.
//
// Strips through many rows are narrow and slow, so a long list is sorted first. Tokens whose
// destination nobody reads depend on nothing, and go ahead in small groups. Only the rest, often
// none, need strips through all their rows.

namespace kvferry::kernels::cuda {
namespace {

constexpr int kSteps = 4;
constexpr int kMaxThreads = 1024;
/// The words that a block holds in registers.
constexpr int64_t kHeldWords = kSteps * kMaxThreads;
/// A strip of fewer 16-byte words would use half of each DRAM sector.
constexpr int64_t kMinStripWords = 2;
constexpr int64_t kLineWords = 8;
constexpr int64_t kWideStripWords = 16;
/// The tokens of a block where none depends on another.
constexpr int64_t kGroupTokens = 32;
/// Up to here, one strip through all the rows is faster than sorting them.
constexpr int64_t kUnsortedTokens = 1024;
/// More would be slower, because less of it stays in L2.
constexpr int64_t kScratchBytes = int64_t{32} << 20;
constexpr int64_t kMaxGridY = 65535;

struct MoveLaunch {
  Move move;
  uint32_t* out_of_range;
  /// A strip is 2^strip_bits words wide.
  uint32_t strip_bits = 0;
  /// The blocks along x that share the strips of one group of tokens.
  Divisor blocks_per_group = {};
  /// Room for one strip per block, where registers are too few, and the tokens that it has to hold.
  uint4* scratch = nullptr;
  const uint32_t* spilled_tokens = nullptr;

  __device__ uint32_t group() const { return blockIdx.x / blocks_per_group; }
  __device__ uint32_t first_strip() const { return blockIdx.x % blocks_per_group; }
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

/// Holds a strip through one group of tokens in registers.
class HeldStrip {
 public:
  __device__ explicit HeldStrip(const MoveLaunch& launch) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int64_t steps = int64_t{launch.group()} * kSteps + step;
      routes_[step] = launch.route(launch.first_token() + steps * launch.tokens_per_step());
    }
  }

  __device__ bool empty() const { return false; }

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
  __device__ explicit SpilledStrip(const MoveLaunch& launch)
      : launch_(launch), tokens_(*launch.spilled_tokens) {}

  __device__ bool empty() const { return tokens_ == 0; }

  template <class Word>
  __device__ __forceinline__ void move(Word* column, int64_t row_words, bool in_row) const {
    const int64_t block = blockIdx.y * gridDim.x + blockIdx.x;
    uint4* const room = launch_.scratch + (block * tokens_ << launch_.strip_bits);
    Word* const held = reinterpret_cast<Word*>(room) + launch_.column();
    const int64_t tokens = in_row ? tokens_ : 0;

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
  int64_t tokens_;
};

template <class Word, class Strip>
__device__ __forceinline__ void move_strips(const MoveLaunch& launch, const Strip& strip,
                                            uint64_t buffer, int64_t row_bytes) {
  const int64_t row_words = row_bytes / static_cast<int64_t>(sizeof(Word));
  for (int64_t first = int64_t{launch.first_strip()} << launch.strip_bits; first < row_words;
       first += int64_t{launch.blocks_per_group.value()} << launch.strip_bits) {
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
  if (strip.empty()) return;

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

struct SortLaunch {
  ListedRoutes routes;
  uint32_t* out_of_range;
  uint32_t tokens;
  uint32_t tokens_per_block;
  uint32_t search_bits;
  /// For each token, its route if nobody reads its destination, and otherwise none.
  Route* independent;
  /// The routes of the others, in any order, and their number, which starts at 0.
  Route* dependent;
  uint32_t* dependent_tokens;
};

__global__ void __launch_bounds__(SlotSearch::kMaxThreads)
    sort_routes(const __grid_constant__ SortLaunch launch) {
  __shared__ SlotSearch::Table table;
  SlotSearch search(table, launch.search_bits);
  await_earlier_kernels();
  const uint32_t token = blockIdx.x * launch.tokens_per_block + threadIdx.x;
  const bool owns = threadIdx.x < launch.tokens_per_block && token < launch.tokens;
  Route route = owns ? launch.routes(static_cast<int32_t>(token)) : Route{};
  if (route.out_of_range()) *launch.out_of_range = 1;
  if (!route.moves() || route.source == route.destination) route = {};

  const int32_t entry = search.run(launch.routes.source.indices, 0, launch.tokens, [&] {
    return SlotSearch::Entry{route.destination, SlotSearch::kNone};
  });
  const bool is_read = entry != SlotSearch::kNone && search[entry].last != SlotSearch::kNone;
  if (is_read) launch.dependent[atomicAdd(launch.dependent_tokens, 1)] = route;
  if (owns) launch.independent[token] = is_read ? Route{} : route;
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

/// If there are several groups, each must fill whole warps in every step.
void launch_held(MoveLaunch launch, int64_t tokens_per_group, int64_t strip_words, int64_t strips,
                 const gpu::Executor& executor) {
  launch.strip_bits = log2_of(strip_words);
  launch.blocks_per_group = Divisor(strips);
  const dim3 grid(strips * divide_up(launch.move.tokens, tokens_per_group),
                  std::min(launch.move.num_buffers, kMaxGridY));
  const auto threads =
      static_cast<int>(divide_up(tokens_per_group * strip_words, kSteps * 32) * 32);
  launch_kernel(move_in_place<HeldStrip>, grid, threads, launch, executor);
}

void launch_whole(const MoveLaunch& launch, const gpu::Executor& executor) {
  const int64_t tokens = launch.move.tokens;
  const auto most_words = std::bit_floor(static_cast<uint64_t>(kHeldWords / tokens));
  const int64_t strip_words =
      std::min<int64_t>(most_words, tokens <= 64 ? kWideStripWords : kLineWords);
  launch_held(launch, tokens, strip_words, strips_per_row(launch.move, strip_words), executor);
}

ListedRoutes routes_in(const Route* routes) {
  constexpr int32_t kStride = sizeof(Route) / sizeof(int32_t);
  return {{{&routes->source, kStride}}, {{&routes->destination, kStride}}};
}

void launch_sorted(MoveLaunch launch, const gpu::Executor& executor) {
  constexpr int64_t kEnoughBlocks = 128;
  const int64_t tokens = launch.move.tokens;
  const int64_t column_bytes = tokens * static_cast<int64_t>(sizeof(uint4));
  const auto most_words = static_cast<uint64_t>(kScratchBytes / (kEnoughBlocks * column_bytes));
  const auto strip_words =
      std::clamp<int64_t>(std::bit_floor(most_words), kMinStripWords, kLineWords);
  const int64_t blocks = std::max<int64_t>(kScratchBytes / (strip_words * column_bytes), 1);
  const int64_t strips = std::min(strips_per_row(launch.move, strip_words), blocks);
  const dim3 grid(strips, std::min({launch.move.num_buffers, blocks / strips, kMaxGridY}));

  const int64_t spilled_bytes = strips * grid.y * strip_words * column_bytes;
  const gpu::Scratch scratch(spilled_bytes + (2 * tokens + 1) * sizeof(Route), executor);
  auto* const routes = reinterpret_cast<Route*>(scratch.data() + spilled_bytes);
  const int64_t own = std::min<int64_t>(
      divide_up(tokens, gpu::multiprocessor_count(executor.device)), SlotSearch::kMaxThreads);
  const SortLaunch sort{.routes = launch.move.routes,
                        .out_of_range = launch.out_of_range,
                        .tokens = static_cast<uint32_t>(tokens),
                        .tokens_per_block = static_cast<uint32_t>(own),
                        .search_bits = SlotSearch::size_bits(SlotSearch::kMaxThreads),
                        .independent = routes,
                        .dependent = routes + tokens,
                        .dependent_tokens = reinterpret_cast<uint32_t*>(routes + 2 * tokens)};
  gpu::check(cudaMemsetAsync(sort.dependent_tokens, 0, sizeof(uint32_t), executor.stream),
             "clearing a counter");
  launch_kernel(sort_routes, dim3(divide_up(tokens, own)), SlotSearch::kMaxThreads, sort, executor);

  launch.move.routes = routes_in(sort.independent);
  launch_held(launch, kGroupTokens, kWideStripWords, 1, executor);

  launch.move.routes = routes_in(sort.dependent);
  launch.strip_bits = log2_of(strip_words);
  launch.blocks_per_group = Divisor(strips);
  launch.scratch = reinterpret_cast<uint4*>(scratch.data());
  launch.spilled_tokens = sort.dependent_tokens;
  launch_kernel(move_in_place<SpilledStrip>, grid, kMaxThreads, launch, executor);
}

}  // namespace

void run(const Move& move, const gpu::Executor& executor) {
  const MoveLaunch launch{.move = move, .out_of_range = out_of_range_flag(executor.device)};
  if (move.tokens <= kUnsortedTokens) {
    launch_whole(launch, executor);
  } else {
    launch_sorted(launch, executor);
  }
}

}  // namespace kvferry::kernels::cuda
