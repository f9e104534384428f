#include "ops/cache_copy.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "base/require.h"
#include "base/text.h"
#include "core/cache/overlap.h"
#include "core/cache/pool.h"
#include "core/cache/shard.h"
#include "kernels/index/flag.h"
#include "ops/listed_copy.h"

namespace kvferry {
namespace ops {
namespace {

size_t count_of(const PlacedSlots& slots) {
  return slots.slots.paging() ? core::Pool::count_tokens(slots.slots) : slots.slots.size();
}

/// One side of a copy. Staging has no cache, and its slots are the tokens' numbers.
struct Side {
  Device device;
  const KvCache* cache = nullptr;
  PlacedSlots slots = {};
  const char* slots_name = "slots";
  bool written = false;

  bool has_gpu_slots() const { return slots.device.is_cuda(); }

  std::vector<int32_t> host_slots(size_t tokens) const {
    if (cache == nullptr) {
      std::vector<int32_t> numbers(tokens);
      std::iota(numbers.begin(), numbers.end(), 0);
      return numbers;
    }
    core::Pool& pool = core::Pool::of(*cache);
    const core::Blocks checked = pool.checked(slots.slots);
    if (written) {
      // As a reader's, so that only a receive is in the way: a send may wait for these very rows.
      pool.claim(checked, core::Access::kRead);
      pool.release(checked);
    }
    return checked.expanded();
  }

  kernels::SlotList list_at(CallContext& call) const {
    if (cache == nullptr) return {};
    const auto capacity = static_cast<int32_t>(cache->num_slots());
    if (has_gpu_slots()) return {{slots.slots.data(), 1, slots.slots.is_int64()}, capacity};
    return call.slots(host_slots(count_of(slots)), slots_name);
  }
};

ListedCopy listed_copy_of(std::span<const kernels::PlanePair> pairs, Device source,
                          Device destination) {
  KVFERRY_REQUIRE(!source.is_cuda() || !destination.is_cuda() || source == destination,
                  "the source is on {}, but the destination is on {}", to_string(source),
                  to_string(destination));
  const auto memory = [&](Device device, Plane kernels::PlanePair::*side) {
    const auto is_pinned = [side](const kernels::PlanePair& pair) {
      return gpu::is_gpu_addressable((pair.*side).base);
    };
    return Memory{device, source != destination && !device.is_cuda() &&
                              std::all_of(pairs.begin(), pairs.end(), is_pinned)};
  };
  return {.source = memory(source, &kernels::PlanePair::source),
          .destination = memory(destination, &kernels::PlanePair::destination),
          .batches = kernels::batch_planes(pairs)};
}

void require_disjoint(std::vector<int32_t> read, std::span<const int32_t> written) {
  std::sort(read.begin(), read.end());
  for (const int32_t slot : written) {
    KVFERRY_REQUIRE(slot < 0 || !std::binary_search(read.begin(), read.end(), slot),
                    "slot {} is in both src_slots and dst_slots of one pool", slot);
  }
}

/// A GPU would mix the bytes of two tokens that go to one slot.
void drop_overwritten(std::span<const int32_t> from, std::span<int32_t> to) {
  std::vector<bool> written(std::ranges::max(to) + 1);
  for (size_t token = to.size(); token-- > 0;) {
    if (from[token] < 0 || to[token] < 0) continue;
    if (written[to[token]]) {
      to[token] = -1;
    } else {
      written[to[token]] = true;
    }
  }
}

/// `in_place` says that a slot of the source is the same memory as that slot of the destination.
void copy_planes(std::span<const kernels::PlanePair> pairs, const Side& source,
                 const Side& destination, size_t tokens, bool in_place,
                 const CopyOptions& options) {
  require_in_range("max_sms", options.max_sms, 0);
  require_in_range("the number of slots", static_cast<int64_t>(tokens), 0);
  for (const Side* side : {&source, &destination}) {
    if (side->cache != nullptr) core::Pool::of(*side->cache).check_unmoved();
    kernels::throw_if_flagged(side->device);
  }
  if (tokens == 0) return;
  const ListedCopy listed = listed_copy_of(pairs, source.device, destination.device);
  const CurrentStream stream = [&](Device) { return options.stream; };

  if (!source.has_gpu_slots() && !destination.has_gpu_slots()) {
    const std::vector<int32_t> from = source.host_slots(tokens);
    std::vector<int32_t> to = destination.host_slots(tokens);
    if (in_place) require_disjoint(from, to);
    if (listed.device().is_cuda()) drop_overwritten(from, to);
    listed.run(stream, from, to, options.max_sms, source.slots_name);
    return;
  }

  for (const Side* side : {&source, &destination}) {
    KVFERRY_REQUIRE(
        !side->has_gpu_slots() || (listed.is_direct() && side->slots.device == listed.device()),
        "{} is on {}, so one side must be there too, and the other there or pinned",
        side->slots_name, to_string(side->slots.device));
  }
  CallContext call(stream, listed.device());
  call.limit_sms(options.max_sms);
  listed.run(call, {source.list_at(call), destination.list_at(call)}, static_cast<int64_t>(tokens));
}

const Part& matching_part(const Part& part, const CacheLayout& destination) {
  const auto found = std::find_if(destination.parts.begin(), destination.parts.end(),
                                  [&](const Part& other) { return other.name == part.name; });
  const std::string name = quote(part.name);
  KVFERRY_REQUIRE(found != destination.parts.end(), "src has the part {}, but dst does not", name);
  const auto require_same = [&](const char* field, const auto& in_src, const auto& in_dst) {
    KVFERRY_REQUIRE(in_src == in_dst, "{} of part {} differs: src has {}, dst has {}", field, name,
                    in_src, in_dst);
  };
  require_same("dtype", part.dtype, found->dtype);
  require_same("head_bytes", part.head_bytes, found->head_bytes);
  require_same("heads", part.heads, found->heads);
  require_same("the number of layers", part.planes.size(), found->planes.size());
  return *found;
}

/// For each plane, the address of its first byte and that just past its last.
std::vector<std::pair<int64_t, int64_t>> bounds_of(const CacheLayout& layout) {
  std::vector<std::pair<int64_t, int64_t>> bounds;
  for (const Part& part : layout.parts) {
    for (const auto& [layer, plane] : part.planes) {
      const auto base = reinterpret_cast<int64_t>(plane.base);
      auto& [first, end] = bounds.emplace_back(base, base + part.head_bytes);
      for (const int64_t reach :
           {(part.num_pages - 1) * plane.page_stride, (part.page_size - 1) * plane.token_stride,
            (part.heads - 1) * plane.head_stride}) {
        (reach < 0 ? first : end) += reach;
      }
    }
  }
  return bounds;
}

/// As core::map_slots, which is too slow for each call where, as usual, the planes lie far apart.
std::vector<core::SlotMap> common_slots(const CacheLayout& from, const CacheLayout& to) {
  if (from.device != to.device) return {};
  const auto others = bounds_of(to);
  for (const auto& [first, end] : bounds_of(from)) {
    for (const auto& other : others) {
      if (first < other.second && other.first < end) return core::map_slots(from, to);
    }
  }
  return {};
}

/// For a writable layout, in which no other planes can have the same bounds.
bool shares_planes(const CacheLayout& layout) {
  auto bounds = bounds_of(layout);
  std::ranges::sort(bounds);
  return std::ranges::adjacent_find(bounds) != bounds.end();
}

/// Of two planes that would be written to one memory, one would be lost.
void require_shared_alike(const CacheLayout& from, const CacheLayout& to) {
  if (!shares_planes(to)) return;
  const core::GroupShape shape = core::shape_of("", to);
  const auto planes = core::shape_of("", from).find_unshared(shape);
  const auto name = [&](core::PlaneId plane) {
    return fmt::format("part {} of layer {}", quote(shape.parts[plane.part].name), plane.layer);
  };
  KVFERRY_REQUIRE(!planes, "{} and {} are one memory in dst, but not in src", name(planes->first),
                  name(planes->second));
}

PlacedSlots placed(Slots slots) { return {slots, gpu::device_holding(slots.data())}; }

Staging placed(std::span<const std::byte> staging) {
  return {staging.data(), staging.size(), gpu::device_holding(staging.data())};
}

}  // namespace

void copy_staged(Direction direction, const KvCache& cache, const PlacedSlots& slots,
                 const Staging& staging, const CopyOptions& options) {
  const bool gathers = direction == Direction::kGather;
  const char* const name = gathers ? "out" : "staging";
  const size_t tokens = count_of(slots);
  KVFERRY_REQUIRE(staging.bytes >= staging_bytes(cache, tokens),
                  "{} has {} bytes, but {} tokens of this cache take {}", name, staging.bytes,
                  tokens, staging_bytes(cache, tokens));

  struct LayerPart {
    int layer;
    const Part* part;
    const Plane* plane;
  };
  std::vector<LayerPart> order;
  for (const Part& part : cache.layout().parts) {
    for (const auto& [layer, plane] : part.planes) order.push_back({layer, &part, &plane});
  }
  std::sort(order.begin(), order.end(), [](const LayerPart& a, const LayerPart& b) {
    return std::tie(a.layer, a.part) < std::tie(b.layer, b.part);
  });

  std::vector<kernels::PlanePair> pairs;
  pairs.reserve(order.size());
  auto* next = const_cast<std::byte*>(staging.data);
  for (const auto& [layer, part, plane] : order) {
    const int64_t row_bytes = part->heads * part->head_bytes;
    const Plane dense{next, row_bytes, 0, part->head_bytes};
    pairs.push_back(
        gathers
            ? kernels::PlanePair{*plane, dense, part->page_size, 1, part->head_bytes, part->heads}
            : kernels::PlanePair{dense, *plane, 1, part->page_size, part->head_bytes, part->heads});
    next += tokens * row_bytes;
  }
  Part bytes{.name = name, .dtype = "uint8", .head_bytes = next - staging.data, .num_pages = 1};
  bytes.planes[0].base = const_cast<std::byte*>(staging.data);
  KVFERRY_REQUIRE(tokens == 0 || common_slots({staging.device, {bytes}}, cache.layout()).empty(),
                  "{} overlaps the cache", name);
  if (!gathers) {
    core::Pool::of(cache).check_writable();
    KVFERRY_REQUIRE(!shares_planes(cache.layout()),
                    "this cache cannot be written from staging: some of its planes are one memory; "
                    "put None in the place of each repeat");
  }
  const Side paged{cache.layout().device, &cache, slots, "slots", !gathers};
  const Side flat{staging.device};
  copy_planes(pairs, gathers ? paged : flat, gathers ? flat : paged, tokens, /*in_place=*/false,
              options);
}

void copy_between(const KvCache& src, const PlacedSlots& src_slots, const KvCache& dst,
                  const PlacedSlots& dst_slots, const CopyOptions& options) {
  const CacheLayout& from = src.layout();
  const CacheLayout& to = dst.layout();
  KVFERRY_REQUIRE(count_of(src_slots) == count_of(dst_slots),
                  "src_slots has {} entries, but dst_slots has {}", count_of(src_slots),
                  count_of(dst_slots));
  KVFERRY_REQUIRE(from.format == to.format, "format differs: src has {}, dst has {}",
                  quote(from.format), quote(to.format));
  KVFERRY_REQUIRE(from.parts.size() == to.parts.size(), "src has {} parts, but dst has {}",
                  from.parts.size(), to.parts.size());

  std::vector<kernels::PlanePair> pairs;
  for (const Part& part : from.parts) {
    const Part& other = matching_part(part, to);
    const int first = core::heads_of(from.tp_rank, from.tp_size, part.total_heads).begin;
    const int other_first = core::heads_of(to.tp_rank, to.tp_size, other.total_heads).begin;
    KVFERRY_REQUIRE(first == other_first && part.total_heads == other.total_heads,
                    "the heads of part {} differ: src's start at {} of {}, dst's at {} of {}",
                    quote(part.name), first, part.total_heads, other_first, other.total_heads);
    const auto scale_of = [](const Part& one, size_t index) {
      return one.scales.empty() ? 1 : one.scales[std::min(index, one.scales.size() - 1)];
    };
    for (size_t index = 0; index < part.planes.size(); ++index) {
      KVFERRY_REQUIRE(scale_of(part, index) == scale_of(other, index),
                      "the scales of part {} differ", quote(part.name));
    }
    for (const auto& [layer, plane] : part.planes) {
      const auto target = other.planes.find(layer);
      KVFERRY_REQUIRE(target != other.planes.end(), "src has layer {} of part {}, but dst does not",
                      layer, quote(part.name));
      pairs.push_back(
          {plane, target->second, part.page_size, other.page_size, part.head_bytes, part.heads});
    }
  }
  core::Pool::of(dst).check_writable();
  bool in_place = &from == &to;
  if (!in_place) {
    require_shared_alike(from, to);
    for (const core::SlotMap& map : common_slots(from, to)) {
      KVFERRY_REQUIRE(map == core::SlotMap{},
                      "src and dst are overlapping views of one pool; give one cache for both");
      in_place = true;
    }
  }
  copy_planes(pairs, {from.device, &src, src_slots, "src_slots"},
              {to.device, &dst, dst_slots, "dst_slots", true}, count_of(src_slots), in_place,
              options);
}

}  // namespace ops

size_t staging_bytes(const KvCache& cache, size_t tokens) {
  size_t token_bytes = 0;
  for (const Part& part : cache.layout().parts) {
    token_bytes += part.planes.size() * part.heads * part.head_bytes;
  }
  size_t bytes = 0;
  KVFERRY_REQUIRE(!__builtin_mul_overflow(token_bytes, tokens, &bytes),
                  "{} tokens of this cache take more bytes than 64 bits can count", tokens);
  return bytes;
}

void gather(const KvCache& cache, Slots slots, std::span<std::byte> out,
            const CopyOptions& options) {
  ops::copy_staged(ops::Direction::kGather, cache, ops::placed(slots), ops::placed(out), options);
}

void scatter(std::span<const std::byte> staging, const KvCache& cache, Slots slots,
             const CopyOptions& options) {
  ops::copy_staged(ops::Direction::kScatter, cache, ops::placed(slots), ops::placed(staging),
                   options);
}

void copy(const KvCache& src, Slots src_slots, const KvCache& dst, Slots dst_slots,
          const CopyOptions& options) {
  ops::copy_between(src, ops::placed(src_slots), dst, ops::placed(dst_slots), options);
}

void check_indices(Device device, Stream stream) {
  if (!device.is_cuda()) return;
  const gpu::DeviceScope scope(device);
  KVFERRY_REQUIRE(!gpu::is_capturing(stream),
                  "check_indices waits for the GPU, so no CUDA graph can capture it");
  gpu::synchronize(stream);
  kernels::throw_if_flagged(device);
}

}  // namespace kvferry
