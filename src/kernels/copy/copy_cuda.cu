#include <algorithm>
#include <type_traits>

#include "kernels/backends.h"
#include "kernels/copy/copy_kernel.cuh"
#include "kernels/index/flag.h"
#include "kernels/launch.cuh"

namespace kvferry::kernels::cuda {
namespace {

// A launch costs more the larger its parameter, so the operators' one or two batches get a small
// one.
template <class RouteSource>
using SmallLaunch = Launch<RouteSource, 2, 1>;
template <class RouteSource>
using LargeLaunch = Launch<RouteSource, 6, 336>;
static_assert(std::max(sizeof(LargeLaunch<ListedRoutes>), sizeof(LargeLaunch<BlockRoutes>)) <= 4096,
              "the most that every toolkit allows a kernel");

constexpr int kBlockThreads = 128;
/// Up to here a block is one warp, which spreads a small copy over more multiprocessors.
constexpr uint32_t kFewTiles = 1024;
constexpr int64_t kMaxTiles = kMaxSlots;

/// Fills launches with batches, and sends each off when it is full.
template <class Launch>
class LaunchBuilder {
 public:
  LaunchBuilder(const decltype(Launch::routes)& routes, int64_t tokens,
                const gpu::Executor& executor)
      : executor_(executor) {
    launch_.routes = routes;
    launch_.out_of_range = out_of_range_flag(executor.device);
    launch_.tokens = static_cast<uint32_t>(tokens);
  }

  void add(const PlaneBatch& batch) {
    const RowShape row(batch);
    const int64_t segments_per_piece = divide_up(row.piece_bytes, kSegmentBytes);
    const int64_t segments_per_row = row.pieces * segments_per_piece;
    if (segments_per_row == 0) return;
    const int64_t tiles_per_layer = divide_up(launch_.tokens * segments_per_row, kTileSegments);
    const int lists = !batch.source.list.empty() + !batch.destination.list.empty();
    if (tiles_per_layer > kMaxTiles / kTileSegments || lists > Launch::kMaxAddresses) {
      throw std::invalid_argument("one layer of the copy is more than a launch can hold");
    }

    for (int64_t layer = 0; layer < batch.layers;) {
      int64_t layers =
          std::min(batch.layers - layer, (kMaxTiles - launch_.tiles) / tiles_per_layer);
      if (lists > 0)
        layers = std::min<int64_t>(layers, (Launch::kMaxAddresses - addresses_) / lists);
      if (layers == 0 || batches_ == Launch::kMaxBatches) {
        send();
        continue;
      }
      const uint32_t first_tile = launch_.tiles;
      launch_.tiles += static_cast<uint32_t>(layers * tiles_per_layer);
      launch_.batches[batches_++] = {.source = add_planes(batch.source, layer, layers),
                                     .destination = add_planes(batch.destination, layer, layers),
                                     .tiles_per_layer = Divisor(tiles_per_layer),
                                     .segments_per_row = Divisor(segments_per_row),
                                     .segments_per_piece = Divisor(segments_per_piece),
                                     .piece_bytes = row.piece_bytes,
                                     .first_tile = first_tile,
                                     .end_tile = launch_.tiles};
      layer += layers;
    }
  }

  void send() {
    if (launch_.tiles == 0) return;
    // With the whole GPU, a warp takes one tile and retires. Blocks start in order, so the accesses
    // under way stay close together, which DRAM rewards. On a budget, a block fills its SM and
    // loops.
    const bool budgeted = executor_.max_sms > 0;
    const int unbudgeted_threads = launch_.tiles <= kFewTiles ? kWarpSize : kBlockThreads;
    const int threads = budgeted ? kMaxBlockThreads : unbudgeted_threads;
    int64_t blocks = divide_up(launch_.tiles, threads / kWarpSize);
    if (budgeted) blocks = std::min<int64_t>(blocks, executor_.max_sms);

    launch_kernel(copy_tiles<Launch>, dim3(blocks), threads, launch_, executor_);
    launch_.tiles = batches_ = addresses_ = 0;
  }

 private:
  TiledPlanes add_planes(const Planes& planes, int64_t first, int64_t layers) {
    TiledPlanes tiled{.origin = planes.origin + first * planes.layer_stride,
                      .layer_stride = planes.layer_stride,
                      .table = planes.table != nullptr ? planes.table + first : nullptr,
                      .rows = RowOffsets(planes),
                      .piece_stride = planes.head_stride,
                      .first_address = planes.list.empty() ? -1 : addresses_};
    if (!planes.list.empty()) {
      std::copy_n(planes.list.begin() + first, layers, launch_.addresses + addresses_);
      addresses_ += static_cast<int>(layers);
    }
    return tiled;
  }

  const gpu::Executor& executor_;
  Launch launch_{};
  int batches_ = 0;
  int addresses_ = 0;
};

template <class Launch, class AnyCopy, class RouteSource>
void launch(const AnyCopy& copy, const RouteSource& routes, const gpu::Executor& executor) {
  LaunchBuilder<Launch> builder(routes, copy.tokens, executor);
  for (const PlaneBatch& batch : copy.batches) builder.add(batch);
  builder.send();
}

bool is_small(std::span<const PlaneBatch> batches) {
  return batches.size() <= SmallLaunch<ListedRoutes>::kMaxBatches &&
         std::all_of(batches.begin(), batches.end(), [](const PlaneBatch& batch) {
           return batch.source.list.empty() && batch.destination.list.empty();
         });
}

}  // namespace

void load_copy() {
  load_kernel(copy_tiles<SmallLaunch<BlockRoutes>>);
  load_kernel(copy_tiles<LargeLaunch<BlockRoutes>>);
  out_of_range_flag(gpu::current());
}

void run(const BlockCopy& copy, const gpu::Executor& executor) {
  is_small(copy.batches) ? launch<SmallLaunch<BlockRoutes>>(copy, copy.routes, executor)
                         : launch<LargeLaunch<BlockRoutes>>(copy, copy.routes, executor);
}

void run(const Copy& copy, const gpu::Executor& executor) {
  if (const auto* listed = std::get_if<ListedRoutes>(&copy.routes);
      listed && !is_small(copy.batches)) {
    launch<LargeLaunch<ListedRoutes>>(copy, *listed, executor);
    return;
  }
  std::visit(
      [&]<class RouteSource>(const RouteSource& routes) {
        launch<SmallLaunch<RouteSource>>(copy, routes, executor);
      },
      copy.routes);
}

}  // namespace kvferry::kernels::cuda
