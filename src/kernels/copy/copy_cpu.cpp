#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <utility>

#include "kernels/backends.h"

// The routes are resolved once, into runs of bytes that are contiguous on both sides. Every layer
// of a batch then replays the same runs.

namespace kvferry::kernels::cpu {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr int64_t kPageBytes = 4096;
/// How far the prefetches lead the loads within a run.
constexpr int64_t kLeadBytes = 512;
/// Runs are prefetched this many at a time, and this many ahead.
constexpr size_t kPrefetchedRuns = 8;
constexpr int64_t kPrefetchedBytes = 8 * kPageBytes;

/// Offsets from the starts of two planes.
struct Run {
  int64_t source;
  int64_t destination;
  int64_t bytes;
};

/// One pair of planes, and the runs to copy between them.
struct Pass {
  const std::byte* source;
  std::byte* destination;
  std::span<const Run> runs;
  /// The source of the pass that follows, if any.
  const std::byte* next_source;
};

void touch(const std::byte* address) {
  __builtin_prefetch(address, 0, 2);
  // Or GCC takes a function that only prefetches for one without effect, and drops the call.
  asm volatile("");
}

/// Starts the misses of runs that are yet to come, which the processor cannot guess. Those in the
/// TLB cost the most, and they overlap only if they are issued together.
void prefetch_runs(const Pass& pass, size_t first) {
  const size_t count = pass.runs.size();
  for (size_t number = first; number < std::min(first + kPrefetchedRuns, 2 * count); ++number) {
    const bool is_next = number >= count;
    if (is_next && pass.next_source == nullptr) return;
    const Run& run = pass.runs[is_next ? number - count : number];
    const std::byte* const source = (is_next ? pass.next_source : pass.source) + run.source;
    for (int64_t at = 0; at < std::min(run.bytes, kPrefetchedBytes); at += kPageBytes) {
      touch(source + at);
    }
    for (int64_t at = kLineBytes; at < run.bytes && run.bytes <= 2 * kLeadBytes; at += kLineBytes) {
      touch(source + at);
    }
    if (is_next || number == 0) continue;
    const Run& previous = pass.runs[number - 1];
    if (previous.destination + previous.bytes == run.destination) continue;
    for (int64_t at = 0; at < std::min(run.bytes, kPrefetchedBytes); at += kPageBytes) {
      touch(pass.destination + run.destination + at);
    }
  }
}

/// Copies the two halves of a stretch side by side, since one core gets more from memory in two
/// streams than in one. Near their ends it prefetches those of `next`, a stretch of the same size.
template <class Line>
void copy_halves(std::byte* to, const std::byte* from, int64_t half_bytes, const std::byte* next) {
  for (int64_t at = 0; at < half_bytes; at += 2 * kLineBytes) {
    const int64_t lead = at + kLeadBytes;
    const std::byte* const ahead = lead < half_bytes ? from + lead : next + (lead - half_bytes);
#pragma GCC unroll 4
    for (const int64_t line : {int64_t{0}, kLineBytes, half_bytes, half_bytes + kLineBytes}) {
      __builtin_prefetch(ahead + line);
      Line::copy(to + at + line, from + at + line);
    }
  }
}

/// `Line::copy` moves one cache line to an aligned destination.
template <class Line>
void copy_lines(const Pass& pass) {
  for (size_t number = 0; number < pass.runs.size(); ++number) {
    if (number % kPrefetchedRuns == 0) {
      prefetch_runs(pass, std::min(number + kPrefetchedRuns, pass.runs.size()));
    }
    const Run& run = pass.runs[number];
    const std::byte* from = pass.source + run.source;
    std::byte* to = pass.destination + run.destination;
    int64_t left = run.bytes;
    const auto advance = [&](int64_t bytes) { from += bytes, to += bytes, left -= bytes; };
    const auto copy_part_of_line = [&](int64_t bytes) {
      if (bytes == 0) return;
      std::memcpy(to, from, static_cast<size_t>(bytes));
      advance(bytes);
    };

    copy_part_of_line(std::min<int64_t>(left, -reinterpret_cast<uintptr_t>(to) % kLineBytes));
    if (left > 2 * kLeadBytes) {
      const Run& next = pass.runs[std::min(number + 1, pass.runs.size() - 1)];
      const int64_t half_bytes = left / (4 * kLineBytes) * (2 * kLineBytes);
      copy_halves<Line>(to, from, half_bytes, pass.source + next.source);
      advance(2 * half_bytes);
    }
    for (; left >= kLineBytes; advance(kLineBytes)) Line::copy(to, from);
    copy_part_of_line(left);
  }
}

struct PortableLine {
  static void copy(std::byte* to, const std::byte* from) { std::memcpy(to, from, kLineBytes); }
};

#if defined(__x86_64__)

template <Stores kStores>
struct Avx2Line {
  [[gnu::target("avx2")]] static void copy(std::byte* to, const std::byte* from) {
    for (int half = 0; half < 2; ++half) {
      const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + half);
      if constexpr (kStores == Stores::kStreaming) {
        _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + half, bytes);
      } else {
        _mm256_store_si256(reinterpret_cast<__m256i*>(to) + half, bytes);
      }
    }
  }
  [[gnu::target("avx2"), gnu::flatten]] static void copy_pass(const Pass& pass) {
    copy_lines<Avx2Line>(pass);
  }
};

template <Stores kStores>
struct Avx512Line {
  [[gnu::target("avx512f")]] static void copy(std::byte* to, const std::byte* from) {
    const __m512i bytes = _mm512_loadu_si512(from);
    if constexpr (kStores == Stores::kStreaming) {
      _mm512_stream_si512(reinterpret_cast<__m512i*>(to), bytes);
    } else {
      _mm512_store_si512(to, bytes);
    }
  }
  [[gnu::target("avx512f"), gnu::flatten]] static void copy_pass(const Pass& pass) {
    copy_lines<Avx512Line>(pass);
  }
};

#endif

using CopyPass = void (*)(const Pass&);

template <Stores kStores>
CopyPass choose([[maybe_unused]] InstructionSet instructions) {
#if defined(__x86_64__)
  if (instructions == InstructionSet::kAvx512) return Avx512Line<kStores>::copy_pass;
  if (instructions == InstructionSet::kAvx2) return Avx2Line<kStores>::copy_pass;
#endif
  return copy_lines<PortableLine>;
}

std::byte* start_of(const Planes& planes, int64_t layer) {
  uint64_t address = planes.origin + static_cast<uint64_t>(layer * planes.layer_stride);
  if (planes.table != nullptr) address += planes.table[layer];
  if (!planes.list.empty()) address += planes.list[static_cast<size_t>(layer)];
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Collects a batch's runs, and copies them in every layer whenever it is full.
class RunList {
 public:
  RunList(const PlaneBatch& batch, CopyPass copy_pass) : batch_(batch), copy_pass_(copy_pass) {}

  void add(const Run& run) {
    if (size_ > 0) {
      Run& last = runs_[size_ - 1];
      if (last.source + last.bytes == run.source &&
          last.destination + last.bytes == run.destination) {
        last.bytes += run.bytes;
        return;
      }
    }
    if (size_ == runs_.size()) flush();
    runs_[size_++] = run;
  }

  void flush() {
    for (int64_t layer = 0; layer < batch_.layers && size_ > 0; ++layer) {
      copy_pass_({start_of(batch_.source, layer),
                  start_of(batch_.destination, layer),
                  {runs_.data(), size_},
                  layer + 1 < batch_.layers ? start_of(batch_.source, layer + 1) : nullptr});
    }
    size_ = 0;
  }

 private:
  const PlaneBatch& batch_;
  CopyPass copy_pass_;
  std::array<Run, 1024> runs_;
  size_t size_ = 0;
};

/// How many tokens, from this one on, have consecutive slots on both sides for certain.
int64_t run_from(const BlockRoutes& routes, int32_t token) {
  return std::min(routes.source.run_from(token), routes.destination.run_from(token));
}
int64_t run_from(const auto& /*routes*/, int32_t /*token*/) { return 1; }

/// How many of so many rows, from this slot's on, follow each other in memory.
int64_t adjacent_rows(const Planes& planes, int32_t slot, int64_t rows, int64_t row_bytes) {
  if (rows == 1) return 1;
  const int64_t step = planes.page_size == 1 ? planes.page_stride : planes.token_stride;
  if (step != row_bytes) return 1;
  if (planes.page_stride == planes.page_size * row_bytes) return rows;
  return std::min(rows, planes.page_size - slot % planes.page_size);
}

template <class RouteSource>
void copy_batch(const PlaneBatch& batch, const RouteSource& routes, int64_t tokens,
                CopyPass copy_pass) {
  const RowShape row(batch);
  if (row.piece_bytes == 0) return;
  const RowOffsets source_rows(batch.source);
  const RowOffsets destination_rows(batch.destination);

  RunList runs(batch, copy_pass);
  for (int64_t token = 0, rows = 1; token < tokens; token += rows) {
    const Route route = routes(static_cast<int32_t>(token));
    rows = std::min(row.pieces == 1 ? run_from(routes, static_cast<int32_t>(token)) : 1,
                    tokens - token);
    if (!route.moves()) continue;
    rows = adjacent_rows(batch.source, route.source, rows, row.piece_bytes);
    rows = adjacent_rows(batch.destination, route.destination, rows, row.piece_bytes);
    Run run{source_rows[route.source], destination_rows[route.destination], rows * row.piece_bytes};
    for (uint32_t piece = 0; piece < row.pieces; ++piece) {
      runs.add(run);
      run.source += batch.source.head_stride;
      run.destination += batch.destination.head_stride;
    }
  }
  runs.flush();
}

void copy_batches(std::span<const PlaneBatch> batches, const auto& routes, int64_t tokens,
                  Stores stores, InstructionSet instructions) {
  const CopyPass copy_pass = stores == Stores::kStreaming ? choose<Stores::kStreaming>(instructions)
                                                          : choose<Stores::kCached>(instructions);
  for (const PlaneBatch& batch : batches) copy_batch(batch, routes, tokens, copy_pass);
#if defined(__x86_64__)
  // Streaming stores are not ordered by a release.
  if (stores == Stores::kStreaming) _mm_sfence();
#endif
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> kSets = [] {
    std::vector<InstructionSet> sets{InstructionSet::kPortable};
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) sets.push_back(InstructionSet::kAvx2);
    if (__builtin_cpu_supports("avx512f")) sets.push_back(InstructionSet::kAvx512);
#endif
    return sets;
  }();
  return kSets;
}

void run(const Copy& copy, Stores stores, InstructionSet instructions) {
  std::visit(
      [&](const auto& routes) {
        copy_batches(copy.batches, routes, copy.tokens, stores, instructions);
      },
      copy.routes);
}

void run(const BlockCopy& copy, Stores stores, InstructionSet instructions) {
  copy_batches(copy.batches, copy.routes, copy.tokens, stores, instructions);
}

}  // namespace kvferry::kernels::cpu
