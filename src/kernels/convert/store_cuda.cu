#include <algorithm>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#include "kernels/backends.h"
#include "kernels/convert/store.h"
#include "kernels/convert/store_units.cuh"
#include "kernels/index/flag.h"
#include "kernels/index/slot_search.cuh"
#include "kernels/launch.cuh"

// A thread takes its share of one token, in each of two batches. A decode step's store is all
// latency, so a thread works out its addresses while the kernel before is still running, and loads
// its data while it looks for the token's slot.

namespace kvferry::kernels::cuda {
namespace {

/// ListedRoutes without a list of sources.
struct TokenRoutes {
  SlotList destination;

  __device__ Route operator()(int32_t token) const {
    return {token, destination.check(destination.indices.at(token))};
  }
};

template <class RouteSource>
struct StoreLaunch {
  RouteSource routes;
  uint32_t* out_of_range;
  Divisor shares_per_token = {};
  uint32_t first_token = 0;
  uint32_t end_token = 0;
  /// Where the last token wins: how many a block takes, and the size of its search.
  uint32_t tokens_per_block = 0;
  uint32_t search_bits = 0;
  StorePart parts[2];
};

/// The units with one number in a token, one of each part.
template <class First, class Second>
class Share {
 public:
  static constexpr uint32_t kLanes = First::kLanes;
  /// void unless both units are of one kind.
  using CommonUnit = std::conditional_t<std::is_same_v<First, Second>, First, void>;

  /// Shares are numbered from the first of `first_token`.
  template <class Launch>
  __device__ __forceinline__ Share(const Launch& launch, uint32_t first_token, uint32_t number)
      : token_(first_token + number / launch.shares_per_token),
        unit_(number % launch.shares_per_token) {
    first_.locate(launch.parts[0], token_, unit_);
    second_.locate(launch.parts[1], token_, unit_);
  }

  __device__ uint32_t token() const { return token_; }

  __device__ __forceinline__ void prefetch(const StorePart (&parts)[2]) const {
    if (unit_ < parts[0].units) first_.prefetch();
    if (unit_ < parts[1].units) second_.prefetch();
  }

  __device__ __forceinline__ void load(const StorePart (&parts)[2]) {
    if (unit_ < parts[0].units) first_.load(parts[0]);
    if (unit_ < parts[1].units) second_.load(parts[1]);
  }

  __device__ __forceinline__ void store(const StorePart (&parts)[2], Route route) const {
    if (unit_ < parts[0].units) first_.store(parts[0], route);
    if (unit_ < parts[1].units) second_.store(parts[1], route);
  }

 private:
  uint32_t token_;
  uint32_t unit_;
  First first_;
  Second second_;
};

/// One unit, of the part that the block's y names.
template <class Unit>
class HalfShare {
 public:
  template <class Launch>
  __device__ __forceinline__ HalfShare(const Launch& launch, uint32_t first_token, uint32_t number)
      : token_(first_token + number / launch.shares_per_token) {
    const uint32_t unit = number % launch.shares_per_token;
    exists_ = unit < launch.parts[blockIdx.y].units;
    unit_.locate(launch.parts[blockIdx.y], token_, unit);
  }

  __device__ uint32_t token() const { return token_; }

  __device__ __forceinline__ void prefetch(const StorePart (&/*parts*/)[2]) const {
    if (exists_) unit_.prefetch();
  }

  __device__ __forceinline__ void load(const StorePart (&parts)[2]) {
    if (exists_) unit_.load(parts[blockIdx.y]);
  }

  __device__ __forceinline__ void store(const StorePart (&parts)[2], Route route) const {
    if (exists_) unit_.store(parts[blockIdx.y], route);
  }

 private:
  uint32_t token_;
  bool exists_;
  Unit unit_;
};

constexpr int kThreads = 128;
/// Up to here, a store takes as long as one thread's code, so two threads halve each share.
constexpr int64_t kFewShares = 16384;
/// Those of a launch are counted in 31 bits, with room for the threads past their end.
constexpr int64_t kMaxShares = int64_t{1} << 30;

template <class Share, class RouteSource>
__global__ void __launch_bounds__(kThreads)
    store_shares(const __grid_constant__ StoreLaunch<RouteSource> launch) {
  Share share(launch, launch.first_token, blockIdx.x * kThreads + threadIdx.x);
  if (share.token() >= launch.end_token) return;
  share.prefetch(launch.parts);
  await_earlier_kernels();
  admit_next_kernel();
  share.load(launch.parts);
  const Route route = launch.routes(static_cast<int32_t>(share.token()));
  if (route.moves()) {
    share.store(launch.parts, route);
  } else if (route.out_of_range()) {
    *launch.out_of_range = 1;
  }
}

/// A block takes a stretch of tokens, and leaves out those whose slot a later one of the launch
/// has.
template <class Share, class RouteSource>
__global__ void __launch_bounds__(SlotSearch::kMaxThreads)
    store_last_shares(const __grid_constant__ StoreLaunch<RouteSource> launch) {
  __shared__ SlotSearch::Table table;
  __shared__ int32_t slots[SlotSearch::kMaxThreads];
  SlotSearch search(table, launch.search_bits);
  const uint32_t first = launch.first_token + blockIdx.x * launch.tokens_per_block;
  const uint32_t end = min(first + launch.tokens_per_block, launch.end_token);
  Share share(launch, first, threadIdx.x);
  if (share.token() < end) share.prefetch(launch.parts);
  await_earlier_kernels();
  admit_next_kernel();
  if (share.token() < end) share.load(launch.parts);

  const SlotList& list = launch.routes.destination;
  const uint32_t own = first + threadIdx.x;
  const int32_t entry = search.run(list.indices, end, launch.end_token, [&] {
    const int32_t slot = own < end ? list.check(list.indices.at(own)) : kSkipped;
    if (slot == kOutOfRange) *launch.out_of_range = 1;
    return SlotSearch::Entry{slot, static_cast<int32_t>(own)};
  });
  const bool wins = entry != SlotSearch::kNone && search[entry].last == own;
  slots[threadIdx.x] = wins ? search[entry].slot : kSkipped;
  __syncthreads();

  for (uint32_t number = threadIdx.x; share.token() < end;) {
    const Route route{static_cast<int32_t>(share.token()), slots[share.token() - first]};
    if (route.moves()) share.store(launch.parts, route);
    number += blockDim.x;
    share = Share(launch, first, number);
    if (share.token() < end) share.load(launch.parts);
  }
}

enum class Unit : uint8_t { kElement, kBits, kMultiplied, kDivided, kTile };

/// A batch, ready for a launch.
struct Prepared {
  Unit unit = Unit::kBits;
  StorePart part = {};

  /// Whether `next` can be the second part of a launch in which this is the first.
  bool pairs_with(const Prepared& next) const {
    if (unit == Unit::kTile) return next.unit == Unit::kBits;
    const Conversion& own = part.conversion;
    const Conversion& other = next.part.conversion;
    return unit == next.unit &&
           (unit == Unit::kElement || (own.from == other.from && own.to == other.to));
  }
};

bool is_aligned(const Planes& planes, int64_t bytes) {
  return (planes.origin | planes.page_stride | planes.token_stride | planes.head_stride) % bytes ==
         0;
}

bool has_row_for_each_token(const Store& store) {
  const auto* listed = std::get_if<ListedRoutes>(&store.routes);
  return listed == nullptr ||
         (listed->destination.indices.data != nullptr && listed->source.indices.data == nullptr &&
          listed->source.capacity >= store.tokens);
}

Unit unit_for(const Store& store, const PlaneBatch& batch, const Conversion& conversion) {
  const auto if_fits = [&](Unit unit, int64_t stored_bytes) {
    const bool fits = has_row_for_each_token(store) && batch.layers == 1 &&
                      batch.source.page_size == 1 && batch.head_bytes % kVectorBytes == 0 &&
                      conversion.elements_per_scale % kVectorHalves == 0 &&
                      is_aligned(batch.source, kVectorBytes) &&
                      is_aligned(batch.destination, stored_bytes);
    return fits ? unit : Unit::kElement;
  };
  if (conversion.keeps_bits()) return if_fits(Unit::kBits, kVectorBytes);
  if (conversion.from != NumberType::kFloat16 && conversion.from != NumberType::kBfloat16) {
    return Unit::kElement;
  }
  if (conversion.scaling == Scaling::kMultiply && conversion.to == conversion.from &&
      conversion.stored_scales == nullptr) {
    return if_fits(Unit::kMultiplied, kVectorBytes);
  }
  if (store.last_wins) return Unit::kElement;
  const bool to_e4m3 = conversion.to == NumberType::kFloat8E4m3;
  if (conversion.scaling == Scaling::kDivideByTile && to_e4m3) {
    return if_fits(Unit::kTile, kVectorHalves);
  }
  const bool to_fp8 = to_e4m3 || conversion.to == NumberType::kFloat8E5m2;
  return conversion.scaling == Scaling::kDivideAndSaturate && to_fp8
             ? if_fits(Unit::kDivided, kVectorHalves)
             : Unit::kElement;
}

Prepared prepare(const Store& store, const ConvertedBatch& converted) {
  PlaneBatch batch = converted.batch;
  if (batch.heads == 1) {
    std::swap(batch.heads, batch.layers);
    for (Planes* planes : {&batch.source, &batch.destination}) {
      planes->head_stride = std::exchange(planes->layer_stride, 0);
    }
  }
  // As bytes, so that NaNs keep their payloads.
  const Conversion conversion =
      converted.conversion.keeps_bits() ? Conversion{} : converted.conversion;
  const Unit unit = unit_for(store, batch, conversion);
  const int64_t unit_bytes = unit == Unit::kElement ? bytes_of(conversion.from) : kVectorBytes;
  const int64_t units = batch.layers * batch.row_bytes() / unit_bytes;
  if (units == 0) return {};
  if (units > kMaxShares) {
    throw std::invalid_argument("one token of the store is more than a launch can hold");
  }
  const int64_t scale_bytes = conversion.elements_per_scale * bytes_of(conversion.from);
  return {unit,
          {.source = batch.source.origin,
           .destination = batch.destination.origin,
           .source_token_stride = batch.source.page_stride,
           .source_head_stride = batch.source.head_stride,
           .destination_head_stride = batch.destination.head_stride,
           .destination_rows = RowOffsets(batch.destination),
           .units_per_head = Divisor(batch.head_bytes / unit_bytes),
           .units = static_cast<uint32_t>(units),
           .units_per_scale = Divisor(scale_bytes > 0 ? scale_bytes / unit_bytes : units),
           .scale = static_cast<float>(conversion.scale),
           .stored_scales = conversion.stored_scales,
           .conversion = conversion,
           .heads = Divisor(batch.heads),
           .source_layer_stride = batch.source.layer_stride,
           .destination_layer_stride = batch.destination.layer_stride,
           .source_rows = RowOffsets(batch.source)}};
}

constexpr int64_t round_up(int64_t value, int64_t step) { return divide_up(value, step) * step; }

/// Launches the kernels for two parts, of which the second may be empty.
class PairLauncher {
 public:
  PairLauncher(const Store& store, const StorePart& first, const StorePart& second,
               const gpu::Executor& executor)
      : store_(store), first_(first), second_(second), executor_(executor) {}

  void launch(Unit unit) const {
    using Bits = Share<BitsUnit, BitsUnit>;
    if (const auto* table = std::get_if<PageTableRoutes>(&store_.routes)) {
      return any_wins<Bits>(*table);
    }
    if (const auto* prefix = std::get_if<ValidPrefixRoutes>(&store_.routes)) {
      return any_wins<Bits>(*prefix);
    }
    const auto& listed = std::get<ListedRoutes>(store_.routes);
    if (unit == Unit::kElement) return as_asked<Share<ElementUnit, ElementUnit>>(listed);
    const TokenRoutes routes{listed.destination};
    if (unit == Unit::kBits) return as_asked<Bits>(routes);
    if (first_.conversion.from == NumberType::kFloat16) return convert<__half>(unit, routes);
    convert<__nv_bfloat16>(unit, routes);
  }

 private:
  template <class Half>
  void convert(Unit unit, const TokenRoutes& routes) const {
    using Multiplied = MultipliedUnit<Half>;
    using E4m3 = DividedUnit<Half, __NV_E4M3>;
    using E5m2 = DividedUnit<Half, __NV_E5M2>;
    if (unit == Unit::kMultiplied) return as_asked<Share<Multiplied, Multiplied>>(routes);
    if (unit == Unit::kTile) return any_wins<Share<TileUnit<Half>, BitsUnit>>(routes);
    if (first_.conversion.to == NumberType::kFloat8E4m3) return any_wins<Share<E4m3, E4m3>>(routes);
    any_wins<Share<E5m2, E5m2>>(routes);
  }

  template <class Share, class RouteSource>
  void as_asked(const RouteSource& routes) const {
    store_.last_wins ? last_wins<Share>(routes) : any_wins<Share>(routes);
  }

  template <class Share, class RouteSource>
  void any_wins(const RouteSource& routes) const {
    in_stretches<Share>(routes, kMaxSlots, [&](auto& launch, int64_t tokens, int64_t shares) {
      const int64_t blocks = divide_up(tokens * shares, kThreads);
      if constexpr (!std::is_void_v<typename Share::CommonUnit>) {
        if (tokens * shares <= kFewShares) {
          return launch_kernel(store_shares<HalfShare<typename Share::CommonUnit>, RouteSource>,
                               dim3(blocks, 2), kThreads, launch, executor_);
        }
      }
      launch_kernel(store_shares<Share, RouteSource>, dim3(blocks), kThreads, launch, executor_);
    });
  }

  /// Every block reads all later slots, so there is only one for each multiprocessor.
  template <class Share, class RouteSource>
  void last_wins(const RouteSource& routes) const {
    constexpr int64_t kWarpSize = 32;
    const int64_t blocks = gpu::multiprocessor_count(executor_.device);
    const int64_t most_tokens = blocks * SlotSearch::kMaxThreads;
    in_stretches<Share>(routes, most_tokens, [&](auto& launch, int64_t tokens, int64_t shares) {
      const int64_t own = divide_up(tokens, blocks);
      const int64_t busy = round_up(std::max(own * shares, tokens / SlotSearch::kSteps), kWarpSize);
      launch.tokens_per_block = static_cast<uint32_t>(own);
      launch.search_bits = SlotSearch::size_bits(own);
      launch_kernel(store_last_shares<Share, RouteSource>, dim3(divide_up(tokens, own)),
                    std::min<int64_t>(busy, SlotSearch::kMaxThreads), launch, executor_);
    });
  }

  template <class Share, class RouteSource, class Send>
  void in_stretches(const RouteSource& routes, int64_t most_tokens, Send send) const {
    const int64_t shares = round_up(std::max(first_.units, second_.units), Share::kLanes);
    StoreLaunch<RouteSource> launch{.routes = routes,
                                    .out_of_range = out_of_range_flag(executor_.device),
                                    .shares_per_token = Divisor(shares),
                                    .parts = {first_, second_}};
    most_tokens = std::min(most_tokens, kMaxShares / shares);
    for (int64_t first = 0; first < store_.tokens; first += most_tokens) {
      const int64_t tokens = std::min(most_tokens, store_.tokens - first);
      launch.first_token = static_cast<uint32_t>(first);
      launch.end_token = static_cast<uint32_t>(first + tokens);
      send(launch, tokens, shares);
    }
  }

  const Store& store_;
  const StorePart& first_;
  const StorePart& second_;
  const gpu::Executor& executor_;
};

}  // namespace

void run(const Store& store, const gpu::Executor& executor) {
  const std::span<const ConvertedBatch> batches = store.batches;
  const auto keeps_bits = [](const ConvertedBatch& batch) { return batch.conversion.keeps_bits(); };
  std::vector<Prepared> prepared;
  for (const ConvertedBatch& batch : batches) prepared.push_back(prepare(store, batch));
  std::erase_if(prepared, [](const Prepared& batch) { return batch.part.units == 0; });

  // The copy is the better at odd widths and addresses, and keeps to a budget.
  if (!store.last_wins && std::ranges::all_of(batches, keeps_bits) &&
      (executor.max_sms > 0 || std::ranges::count(prepared, Unit::kElement, &Prepared::unit) > 0)) {
    std::vector<PlaneBatch> plain;
    for (const ConvertedBatch& batch : batches) plain.push_back(batch.batch);
    cuda::run(Copy{plain, store.routes, store.tokens}, executor);
    return;
  }
  for (auto next = prepared.begin(); next != prepared.end();) {
    const Prepared& first = *next++;
    const bool paired = next != prepared.end() && first.pairs_with(*next);
    const StorePart second = paired ? next++->part : StorePart{};
    PairLauncher(store, first.part, second, executor).launch(first.unit);
  }
}

}  // namespace kvferry::kernels::cuda
