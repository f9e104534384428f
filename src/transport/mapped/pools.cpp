#include "transport/mapped/pools.h"

#include <algorithm>
#include <mutex>
#include <stdexcept>

#include "base/limits.h"
#include "gpu/ipc.h"

namespace kvferry::transport {
namespace {

/// Calls `visit(group, part, layer)` in the order in which an offer lists planes.
template <typename Visit>
void for_each_gpu_plane(const core::Shard& shard, Visit visit) {
  for (const core::GroupShape& group : shard.groups) {
    if (!group.on_gpu) continue;
    for (const core::PartShape& part : group.parts) {
      for (const core::Range layers : part.layers) {
        for (int32_t layer = layers.begin; layer < layers.end; ++layer) visit(group, part, layer);
      }
    }
  }
}

/// Whether all of a plane lies within an allocation of `bytes`. Strides may be negative.
bool fits(const signal::MappedPlane& plane, const Part& part, size_t bytes) {
  if (plane.page_size() <= 0 || plane.num_pages() <= 0 ||
      plane.num_pages() > kMaxSlots / plane.page_size()) {
    return false;
  }
  __extension__ using Wide = __int128;
  Wide least = plane.offset();
  Wide end = least + part.head_bytes;
  for (const Wide reach : {Wide{plane.page_stride()} * (plane.num_pages() - 1),
                           Wide{plane.token_stride()} * (plane.page_size() - 1),
                           Wide{plane.head_stride()} * (part.heads - 1)}) {
    (reach < 0 ? least : end) += reach;
  }
  return least >= 0 && end <= static_cast<Wide>(bytes);
}

std::shared_ptr<std::vector<gpu::Buffer>> import_allocations(const std::vector<uint8_t>& handles) {
  auto allocations = std::make_shared<std::vector<gpu::Buffer>>();
  gpu::IpcHandle handle{};
  for (auto next = handles.begin(); handles.end() - next >= std::ssize(handle);
       next += handle.size()) {
    std::copy_n(next, handle.size(), handle.begin());
    allocations->push_back(gpu::import_allocation(handle));
  }
  return allocations;
}

struct Directory {
  std::mutex mutex;
  std::map<core::NodeId, std::shared_ptr<const MappedPools>> senders;
};

Directory& directory() {
  static auto* const instance = new Directory;  // a sender may outlast static destructors
  return *instance;
}

}  // namespace

void export_pools(const NodeResources& sender, signal::MapOfferT& offer) {
  std::map<std::byte*, int64_t> numbers;
  std::vector<uint8_t> handles;
  std::vector<signal::MappedPlane> planes;
  for_each_gpu_plane(sender.hello.shard, [&](const auto& group, const auto& shape, int32_t layer) {
    const std::vector<Part>& parts = sender.caches.at(group.name).layout().parts;
    const Part& part = *std::ranges::find(parts, shape.name, &Part::name);
    const Plane& plane = part.planes.at(layer);
    const gpu::Allocation allocation = gpu::allocation_of(plane.base);
    const auto [known, fresh] = numbers.emplace(allocation.base, numbers.size());
    if (fresh) {
      const gpu::IpcHandle handle = gpu::export_allocation(allocation);
      handles.insert(handles.end(), handle.begin(), handle.end());
    }
    planes.emplace_back(known->second, static_cast<std::byte*>(plane.base) - allocation.base,
                        plane.page_stride, plane.token_stride, plane.head_stride, part.page_size,
                        part.num_pages);
    if (!fits(planes.back(), part, allocation.bytes)) {
      throw std::runtime_error("a layer spans several allocations");
    }
  });
  offer.handles = std::move(handles);
  offer.planes = std::move(planes);
  offer.gpu = gpu::pci_address(sender.device);
}

std::shared_ptr<const MappedPools> import_pools(const core::Shard& sender,
                                                const signal::MapOfferT& offer) {
  const auto allocations = import_allocations(offer.handles);
  auto pools = std::make_shared<MappedPools>();
  size_t next = 0;
  for_each_gpu_plane(sender, [&](const auto& group, const auto& shape, int32_t layer) {
    if (next == offer.planes.size()) throw std::runtime_error("the sender left out a plane");
    const signal::MappedPlane& plane = offer.planes[next++];
    CacheLayout& layout = (*pools)[group.name];
    layout.tp_rank = sender.tp_rank;
    layout.tp_size = sender.tp_size;
    layout.owner = allocations;
    if (layout.parts.empty() || layout.parts.back().name != shape.name) {
      layout.parts.push_back(
          {.name = shape.name,
           .dtype = shape.dtype,
           .head_bytes = shape.head_bytes,
           .heads = core::heads_of(sender.tp_rank, sender.tp_size, shape.total_heads).size(),
           .total_heads = shape.total_heads,
           .page_size = plane.page_size(),
           .num_pages = plane.num_pages()});
    }
    Part& part = layout.parts.back();
    const auto number = static_cast<size_t>(plane.allocation());
    if (number >= allocations->size() || plane.page_size() != part.page_size ||
        plane.num_pages() != part.num_pages || !fits(plane, part, (*allocations)[number].size())) {
      throw std::runtime_error("the sender named a plane outside its memory");
    }
    part.planes[layer] = {(*allocations)[number].data() + plane.offset(), plane.page_stride(),
                          plane.token_stride(), plane.head_stride()};
  });
  return pools;
}

std::shared_ptr<void> share_pools_in_process(const NodeResources& sender) {
  auto pools = std::make_shared<MappedPools>();
  for (const auto& [name, cache] : sender.caches) {
    if (cache.layout().device.is_cuda()) pools->emplace(name, cache.layout());
  }
  const core::NodeId id = sender.hello.node;
  const std::lock_guard lock(directory().mutex);
  directory().senders.emplace(id, std::move(pools));
  return {nullptr, [id](void*) {
            const std::lock_guard unlisting(directory().mutex);
            directory().senders.erase(id);
          }};
}

std::shared_ptr<const MappedPools> find_pools_in_process(core::NodeId sender) {
  const std::lock_guard lock(directory().mutex);
  const auto it = directory().senders.find(sender);
  return it == directory().senders.end() ? nullptr : std::make_shared<MappedPools>(*it->second);
}

}  // namespace kvferry::transport
