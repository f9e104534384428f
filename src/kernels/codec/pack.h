#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "kernels/index/slot_blocks.h"
#include "kvferry/cache.h"
#include "kvferry/device.h"

// Gather and scatter with a checksum and lossless coding. The host and a GPU write the same bytes,
// and each reads the other's. docs/coding.md has the format, which is part of the wire version.

namespace kvferry::kernels {

/// Where an element keeps its exponent. A wrong one costs room, never a bit. The checksum has these
/// numbers.
enum class Element : uint8_t { kOpaque, kBfloat16, kFloat16, kFloat8E4, kFloat8E5 };

/// By torch's names. Anything else is kOpaque, which is never coded.
Element element_of(std::string_view dtype);

/// Some heads of one plane.
struct ChunkPiece {
  /// This side's own. The base points at the first head moved.
  Plane plane;
  int64_t page_size = 1;

  // The rest is the same on both sides.
  int64_t head_bytes = 0;
  int heads = 1;
  Element element = Element::kOpaque;
  /// Global numbers. `part` is any number that both sides give to the part.
  int32_t layer = 0;
  uint32_t part = 0;
  int32_t first_head = 0;
};

/// The same tokens of some pieces, at most 1 GiB in all. The tables are host memory.
struct Chunk {
  std::span<const ChunkPiece> pieces;
  int64_t tokens = 0;
  SlotBlocks slots = {};
  /// Positions in the request. Only the checksum reads them.
  SlotBlocks token_numbers = {};
  /// Tells this chunk from any other that could be in the same buffer.
  uint64_t nonce = 0;
  /// Both sides must agree on it.
  bool checksum = false;
  /// The sender's choice, chunk by chunk. Unpacking ignores it.
  bool compress = false;
};

/// After any but kIntact, the chunk's own rows may hold anything. Nothing else has been written.
enum class Verdict : uint32_t {
  kIntact,
  /// No sender packs this chunk into such bytes: they were cut short, or damaged.
  kMalformed,
  /// They are damaged, or are those of other rows or another nonce.
  kWrongChecksum,
};

/// Room for any chunk whose pieces, each rounded up to 128 bytes, take `staged_bytes`. It keeps
/// multiples of 128.
constexpr int64_t packed_bound(int64_t staged_bytes) { return staged_bytes + 128; }

/// Returns the bytes written to `out`, which has room for the bound.
int64_t pack_on_host(const Chunk& chunk, std::byte* out);

/// `packed` is exactly what arrived, and may be anything. On return the rows are visible to
/// whichever thread synchronises with this one.
Verdict unpack_on_host(const Chunk& chunk, std::span<const std::byte> packed);

/// Packs and unpacks chunks whose planes are on the current GPU. The packed bytes start at a
/// multiple of 16, on that GPU or in pinned memory.
///
/// It owns its tables, so a launch neither allocates nor synchronises, and the next launch must
/// wait until the last one has finished. `chunk` need not outlive the call. A `max_sms` of 0 is the
/// whole GPU. A chunk past the limits throws std::invalid_argument.
class PackLauncher {
 public:
  /// At the protocol's limits it takes 152 KiB of pinned memory, and on the GPU 218 KiB and a
  /// thousandth of `max_staged_bytes`.
  PackLauncher(int max_pieces, int64_t max_tokens, int64_t max_staged_bytes);
  ~PackLauncher();
  PackLauncher(const PackLauncher&) = delete;
  PackLauncher& operator=(const PackLauncher&) = delete;

  void pack(const Chunk& chunk, std::byte* out, int max_sms, Stream stream);
  void unpack(const Chunk& chunk, std::span<const std::byte> packed, int max_sms, Stream stream);

  /// The result of the last `pack`, once the stream has passed it.
  int64_t packed_bytes() const;
  /// The result of the last `unpack`, once the stream has passed it.
  Verdict verdict() const;

 private:
  struct Tables;
  std::unique_ptr<Tables> tables_;
};

}  // namespace kvferry::kernels
