// LMCache's transfers, between a buffer with a row for each token and an engine's pages.

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/require.h"
#include "ops/operator.h"

namespace kvferry::ops {
namespace {

/// The values of EngineKVFormat that a transfer treats specially.
enum Format : uint8_t {
  kCrossLayer = 0,
  kKvFirstNhd = 1,
  kBlockFirstNhd = 2,
  kMla = 3,
  kFlatMla = 5,
  kKvFirstHnd = 6,
  kBlockFirstHnd = 7,
  kSplitPackedHnd = 10,
  kSplitPackedNhd = 11,
  kPackedHnd = 12,
  kPackedNhd = 13,
  kIndexer = 14,
};
constexpr int64_t kLastFormat = 19;

bool is_one_of(int64_t format, std::initializer_list<Format> formats) {
  return std::count(formats.begin(), formats.end(), format) > 0;
}

bool is_mla(int64_t format) { return is_one_of(format, {kMla, kFlatMla, kIndexer}); }

/// One call's copies, in its direction.
class Exchange {
 public:
  explicit Exchange(int64_t direction)
      : to_engine_(require_in_range("direction", direction, 0, 1) == 0) {}

  void add(const Rows& buffer, const Rows& engine) {
    buffers_.add(to_engine_ ? buffer : engine, to_engine_ ? engine : buffer);
  }

  /// Row `t` of the buffers pairs with slot `slot_mapping[t]`.
  void run(CallContext& call, const Tensor& slot_mapping) const {
    const kernels::SlotList slots{call.indices(slot_mapping), to_engine_
                                                                  ? buffers_.destination_capacity()
                                                                  : buffers_.source_capacity()};
    const auto routes = to_engine_ ? kernels::ListedRoutes{.destination = slots}
                                   : kernels::ListedRoutes{.source = slots};
    buffers_.run(call, routes, slot_mapping.numel(), slot_mapping.name, slot_mapping.name);
  }

 private:
  bool to_engine_;
  BufferPairs buffers_;
};

/// The arguments of a multi-layer transfer that place a row in an engine's layer.
struct Paging {
  int64_t format;
  int64_t page_buffer_size;
  int64_t block_size = 0;
  int64_t head_size = 0;
  int64_t block_stride_elems = 0;
};

/// Where an engine keeps one plane of a token, in bytes. The row is `heads` equal pieces.
struct EngineLayout {
  Rows::Spacing spacing;
  int64_t plane_stride = 0;
  int64_t heads = 1;
  int64_t head_stride = 0;
};

EngineLayout engine_layout(const Paging& paging, const Tensor& key_value) {
  const int64_t format = paging.format;
  const int64_t row_bytes = key_value.size(3) * key_value.dtype.bytes();
  if (format == kFlatMla || (format == kMla && paging.block_stride_elems == 0)) {
    return {{.page_stride = row_bytes}};
  }

  const int64_t block_size = require_in_range("block_size", paging.block_size, 1);
  const int64_t block_bytes = block_size * row_bytes;
  EngineLayout layout{{0, block_size, block_bytes, row_bytes}};
  if (is_one_of(format, {kKvFirstHnd, kBlockFirstHnd, kSplitPackedHnd, kPackedHnd})) {
    // In a packed format a head holds K and then V, of `head_size` each.
    const bool packed = format == kSplitPackedHnd || format == kPackedHnd;
    const int64_t head_elements =
        require_in_range("head_size", paging.head_size, 1) * (packed ? 2 : 1);
    KVFERRY_REQUIRE(key_value.size(3) % head_elements == 0,
                    "{}head_size = {} does not divide key_value's rows of {}",
                    packed ? "K and V together, 2 * " : "", head_elements, key_value.size(3));
    layout.heads = key_value.size(3) / head_elements;
    layout.spacing.token_stride = head_elements * key_value.dtype.bytes();
    layout.head_stride = block_size * layout.spacing.token_stride;
  }

  if (is_one_of(format, {kCrossLayer, kKvFirstNhd, kKvFirstHnd})) {
    layout.plane_stride =
        require_in_range("page_buffer_size", paging.page_buffer_size, 1) * row_bytes;
  } else if (format == kBlockFirstNhd || format == kBlockFirstHnd) {
    layout.plane_stride = block_bytes;
    layout.spacing.page_stride = 2 * block_bytes;
  } else if (paging.block_stride_elems != 0) {
    layout.spacing.page_stride = require_in_range("block_stride_elems", paging.block_stride_elems,
                                                  block_size * key_value.size(3), kMaxBytes) *
                                 key_value.dtype.bytes();
  }
  return layout;
}

/// What the two multi-layer transfers share.
class LayerExchange {
 public:
  LayerExchange(const CurrentStream& current_stream, const Tensor& key_value, const Tensor& table,
                const Tensor& slot_mapping, int64_t cuda_index, int64_t direction)
      : key_value_(key_value),
        table_(table),
        slot_mapping_(slot_mapping),
        exchange_(direction),
        call_(current_stream, {key_value}, {slot_mapping}, {table}, gpu_or_host(cuda_index)) {
    const Device paged = gpu_or_host(cuda_index);
    KVFERRY_REQUIRE(!paged.is_cuda() || paged == call_.executor().device,
                    "paged_memory_device is {}, but the tensors are on {}", to_string(paged),
                    to_string(call_.executor().device));
  }

  /// Checks the buffer, and leaves its first `skipped` tokens out.
  void expect(int64_t planes, int64_t tables, int64_t skipped) {
    key_value_.require_shape({planes, kAny, kAny, kAny}, "planes, layers, tokens, row");
    KVFERRY_REQUIRE(key_value_.size(3) <= 1 || key_value_.stride(3) == key_value_.dtype.bytes(),
                    "the rows of key_value must be contiguous");
    const int64_t tokens = key_value_.size(2);
    slot_mapping_.require_shape({kAny}, "tokens");
    KVFERRY_REQUIRE(slot_mapping_.size(0) >= tokens,
                    "slot_mapping has {} entries, but key_value has {} tokens",
                    slot_mapping_.size(0), tokens);
    skipped = std::min(require_in_range("skip_prefix_n_tokens", skipped, 0, INT64_MAX), tokens);
    key_value_ = key_value_.slice(2, skipped, tokens - skipped);
    slot_mapping_ = slot_mapping_.slice(0, skipped, tokens - skipped);
    addresses_ = call_.addresses(table_, tables * key_value_.size(1));
  }

  /// Pairs `bytes` of each row of a plane, from `column` on, with the layers of one table.
  void add(int64_t plane, int64_t column, int64_t bytes, const EngineLayout& layout, int64_t table,
           int64_t page_buffer_size) {
    if (key_value_.empty()) return;
    const int64_t layers = key_value_.size(1);
    const int64_t head_bytes = bytes / layout.heads;
    Tensor buffer = key_value_.select(0, plane).as_bytes(
        {key_value_.axes[1], key_value_.axes[2], {layout.heads, head_bytes}, {head_bytes, 1}});
    buffer.data += column;
    Rows engine = Rows::behind(table_, addresses_ + table * layers, layout.spacing,
                               {{layers, 0}, {layout.heads, layout.head_stride}, {head_bytes, 1}});
    if (page_buffer_size > 0) engine.capacity = std::min(engine.capacity, page_buffer_size);
    exchange_.add(Rows::by_slot(buffer, 1), engine);
  }

  int64_t row_bytes() const { return key_value_.size(3) * key_value_.dtype.bytes(); }
  void run() { exchange_.run(call_, slot_mapping_); }

 private:
  static Device gpu_or_host(int64_t cuda_index) {
    return {static_cast<int>(require_in_range("paged_memory_device", cuda_index, -1))};
  }

  Tensor key_value_;
  const Tensor& table_;
  Tensor slot_mapping_;
  Exchange exchange_;
  CallContext call_;
  const uint64_t* addresses_ = nullptr;
};

void multi_layer_kv_transfer(const CurrentStream& current_stream, const Tensor& key_value,
                             const Tensor& key_value_ptrs, const Tensor& slot_mapping,
                             int64_t cuda_index, int64_t page_buffer_size, int64_t direction,
                             int64_t format, int64_t block_size, int64_t head_size,
                             int64_t skip_prefix_n_tokens, int64_t block_stride_elems) {
  const bool two_planes =
      is_one_of(format, {kCrossLayer, kKvFirstNhd, kBlockFirstNhd, kKvFirstHnd, kBlockFirstHnd});
  KVFERRY_REQUIRE(
      two_planes || is_mla(format) || (format >= kSplitPackedHnd && format <= kPackedNhd),
      "engine_kv_format must be 0 to 3, 5 to 7 or 10 to 14, not {}", format);
  LayerExchange exchange(current_stream, key_value, key_value_ptrs, slot_mapping, cuda_index,
                         direction);
  const int64_t planes = two_planes ? 2 : 1;
  exchange.expect(planes, 1, skip_prefix_n_tokens);
  EngineLayout layout = engine_layout(
      {format, page_buffer_size, block_size, head_size, block_stride_elems}, key_value);

  if (format == kIndexer) {
    // A block holds the values of all its tokens, and then their scales.
    constexpr int64_t kValueBytes = 128;
    constexpr int64_t kScaleBytes = 4;
    KVFERRY_REQUIRE(exchange.row_bytes() == kValueBytes + kScaleBytes,
                    "engine_kv_format 14 has rows of 132 bytes, but key_value's have {}",
                    exchange.row_bytes());
    layout.spacing.token_stride = kValueBytes;
    exchange.add(0, 0, kValueBytes, layout, 0, page_buffer_size);
    layout.spacing.offset = block_size * kValueBytes;
    layout.spacing.token_stride = kScaleBytes;
    exchange.add(0, kValueBytes, kScaleBytes, layout, 0, page_buffer_size);
  } else {
    for (int64_t plane = 0; plane < planes; ++plane) {
      layout.spacing.offset = plane * layout.plane_stride;
      exchange.add(plane, 0, exchange.row_bytes(), layout, 0, page_buffer_size);
    }
  }
  exchange.run();
}

void multi_layer_kv_transfer_unilateral(const CurrentStream& current_stream,
                                        const Tensor& key_value, const Tensor& key_value_ptrs,
                                        const Tensor& slot_mapping, int64_t cuda_index,
                                        int64_t page_buffer_size, int64_t direction,
                                        int64_t format) {
  if (is_mla(require_in_range("engine_kv_format", format, 0, kLastFormat))) {
    multi_layer_kv_transfer(current_stream, key_value, key_value_ptrs, slot_mapping, cuda_index,
                            page_buffer_size, direction, format, 0, 0, 0, 0);
    return;
  }
  LayerExchange exchange(current_stream, key_value, key_value_ptrs, slot_mapping, cuda_index,
                         direction);
  exchange.expect(2, 2, 0);
  for (const int64_t plane : {0, 1}) {
    exchange.add(plane, 0, exchange.row_bytes(), {{.page_stride = exchange.row_bytes()}}, plane,
                 page_buffer_size);
  }
  exchange.run();
}

/// Pairs one plane: `buffer` is [tokens, row] and `pages` is [blocks, block_size, heads,
/// head_size].
void add_plane(Exchange& exchange, const Tensor& buffer, const Tensor& pages,
               const Tensor& slot_mapping) {
  KVFERRY_REQUIRE(buffer.dtype.bytes() == pages.dtype.bytes(),
                  "the dtypes differ in size: {} is {} and {} is {}", buffer.name,
                  buffer.dtype.name(), pages.name, pages.dtype.name());
  KVFERRY_REQUIRE(buffer.size(1) == pages.size(2) * pages.size(3),
                  "{} has rows of {}, but {} has {} heads of {}", buffer.name, buffer.size(1),
                  pages.name, pages.size(2), pages.size(3));
  KVFERRY_REQUIRE(buffer.size(0) >= slot_mapping.numel(), "{} has {} tokens, but {} has {}",
                  buffer.name, buffer.size(0), slot_mapping.name, slot_mapping.numel());
  exchange.add(Rows::by_slot(buffer.split(1, pages.size(2), pages.size(3))),
               Rows::by_page(pages, 0, 1));
}

/// `buffer` is [2, tokens, row].
void exchange_layer(const CurrentStream& current_stream, const Tensor& buffer, const Tensor& keys,
                    const Tensor& values, const Tensor& slot_mapping, int64_t direction) {
  keys.require_shape({kAny, kAny, kAny, kAny}, "blocks, block_size, heads, head_size");
  values.require_shape({kAny, keys.size(1), kAny, kAny}, "blocks, block_size, heads, head_size");
  Exchange exchange(direction);
  add_plane(exchange, buffer.select(0, 0), keys, slot_mapping);
  add_plane(exchange, buffer.select(0, 1), values, slot_mapping);
  CallContext call(current_stream, {buffer, keys, values}, {slot_mapping});
  exchange.run(call, slot_mapping);
}

Tensor planes_first(const Tensor& buffer, bool token_major) {
  if (token_major) {
    buffer.require_shape({kAny, 2, kAny}, "tokens, 2, row");
    return buffer.transposed(0, 1);
  }
  buffer.require_shape({2, kAny, kAny}, "2, tokens, row");
  return buffer;
}

void single_layer_kv_transfer(const CurrentStream& current_stream, const Tensor& buffer,
                              const Tensor& engine, const Tensor& slot_mapping, int64_t direction,
                              int64_t format, bool token_major) {
  if (format == kMla) {
    engine.require_shape({kAny, kAny, kAny}, "blocks, block_size, head_size");
    buffer.require_shape({kAny, kAny}, "tokens, head_size");
    Exchange exchange(direction);
    add_plane(exchange, buffer, engine.split(2, 1, engine.size(2)), slot_mapping);
    CallContext call(current_stream, {buffer, engine}, {slot_mapping});
    exchange.run(call, slot_mapping);
    return;
  }
  KVFERRY_REQUIRE(is_one_of(format, {kKvFirstNhd, kBlockFirstNhd, kKvFirstHnd, kBlockFirstHnd}),
                  "engine_kv_format must be 1, 2, 3, 6 or 7, not {}", format);
  Tensor pages = engine;
  if (format == kKvFirstNhd || format == kKvFirstHnd) {
    engine.require_shape({2, kAny, kAny, kAny, kAny}, "2, blocks, ...");
  } else {
    engine.require_shape({kAny, 2, kAny, kAny, kAny}, "blocks, 2, ...");
    pages = pages.transposed(0, 1);
  }
  if (format == kKvFirstHnd || format == kBlockFirstHnd) pages = pages.transposed(2, 3);
  exchange_layer(current_stream, planes_first(buffer, token_major), pages.select(0, 0),
                 pages.select(0, 1), slot_mapping, direction);
}

void single_layer_kv_transfer_sgl(const CurrentStream& current_stream, const Tensor& buffer,
                                  const Tensor& keys, const Tensor& values,
                                  const Tensor& slot_mapping, int64_t direction, bool token_major) {
  exchange_layer(current_stream, planes_first(buffer, token_major), keys, values, slot_mapping,
                 direction);
}

template <int64_t kDirection>
void exchange_flash_layer(const CurrentStream& current_stream, const Tensor& key_value,
                          const Tensor& key_cache, const Tensor& value_cache,
                          const Tensor& slot_mapping, int64_t layer_idx) {
  key_value.require_shape({2, kAny, kAny, kAny}, "2, layers, tokens, row");
  require_in_range("layer_idx", layer_idx, 0, key_value.size(1) - 1);
  exchange_layer(current_stream, key_value.select(1, layer_idx), key_cache, value_cache,
                 slot_mapping, kDirection);
}

void lmcache_memcpy_async(const CurrentStream& current_stream, int64_t dest, int64_t src,
                          int64_t nbytes, int64_t direction, int64_t host_buffer_offset,
                          int64_t chunk_bytes) {
  require_in_range("nbytes", nbytes, 0, kMaxBytes);
  require_in_range("direction", direction, 0, 1);
  require_in_range("host_buffer_offset", host_buffer_offset, 0, kMaxBytes);
  KVFERRY_REQUIRE(chunk_bytes > 0 && std::has_single_bit(static_cast<uint64_t>(chunk_bytes)),
                  "host_buffer_alignments must be a power of two, not {}", chunk_bytes);
  if (nbytes == 0) return;
  // NOLINTBEGIN(performance-no-int-to-ptr)
  auto* const to = reinterpret_cast<std::byte*>(require_in_range("dest", dest, 1, INT64_MAX));
  auto* const from = reinterpret_cast<std::byte*>(require_in_range("src", src, 1, INT64_MAX));
  // NOLINTEND(performance-no-int-to-ptr)

  Device device = gpu::device_holding(to);
  if (!device.is_cuda()) device = gpu::device_holding(from);
  if (!device.is_cuda()) {
    std::memmove(to, from, static_cast<size_t>(nbytes));
    return;
  }
  // One CUDA copy cannot span two separately pinned chunks.
  const CallContext call(current_stream, device);
  for (int64_t done = 0; done < nbytes;) {
    const int64_t bytes =
        std::min(nbytes - done, chunk_bytes - (host_buffer_offset + done) % chunk_bytes);
    gpu::memcpy_async(to + done, from + done, bytes, call.executor().stream);
    done += bytes;
  }
}

}  // namespace

std::vector<Operator> lmcache_operators() {
  const std::string multi =
      "key_value! key_value_ptrs! slot_mapping paged_memory_cuda_index page_buffer_size direction "
      "engine_kv_format";
  return {
      Operator::of<multi_layer_kv_transfer>(
          "multi_layer_kv_transfer",
          multi + " block_size head_size skip_prefix_n_tokens block_stride_elems"),
      Operator::of<multi_layer_kv_transfer_unilateral>("multi_layer_kv_transfer_unilateral", multi),
      Operator::of<single_layer_kv_transfer>(
          "single_layer_kv_transfer",
          "lmc_key_value_cache! vllm_key_value_cache! slot_mapping direction engine_kv_format "
          "token_major"),
      Operator::of<single_layer_kv_transfer_sgl>(
          "single_layer_kv_transfer_sgl",
          "lmc_key_value_cache! sgl_key_cache! sgl_value_cache! slot_mapping direction "
          "token_major"),
      Operator::of<exchange_flash_layer<1>>(
          "load_and_reshape_flash", "key_value! key_cache value_cache slot_mapping layer_idx"),
      Operator::of<exchange_flash_layer<0>>(
          "reshape_and_cache_back_flash",
          "key_value key_cache! value_cache! slot_mapping layer_idx"),
      Operator::of<lmcache_memcpy_async>(
          "lmcache_memcpy_async",
          "dest src nbytes direction host_buffer_offset host_buffer_alignments"),
  };
}

}  // namespace kvferry::ops
