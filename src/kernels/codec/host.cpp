#include "kernels/codec/host.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/codec/checksum.h"
#include "kernels/codec/chunk.h"

// One block at a time passes through a buffer that stays in the first-level cache, so the pages and
// the packed bytes are each touched once.

namespace kvferry::kernels {
namespace codec {
namespace {

constexpr uintptr_t kLineBytes = 64;
constexpr uint32_t kPrefetchBlocks = 2;

/// Visits a chunk's blocks in order, and prefetches the rows of those to come.
class BlockWalk {
 public:
  explicit BlockWalk(const Chunk& chunk)
      : slots_(chunk.slots),
        pieces_(chunk.pieces.size()),
        extent_(describe(chunk, pieces_.data())) {}

  const Extent& extent() const { return extent_; }

  /// Stops, and returns false, as soon as `visit(block, index)` does.
  template <class Visit>
  bool for_each_block(const Visit& visit) const {
    Block block{pieces_.data(), 0};
    Block ahead = block;
    uint32_t fetched = 0;
    for (uint32_t index = 0; index < extent_.blocks; ++index, block.advance()) {
      for (; fetched < extent_.blocks && fetched <= index + kPrefetchBlocks; ++fetched) {
        prefetch(ahead);
        ahead.advance();
      }
      if (!visit(block, index)) return false;
    }
    return true;
  }

  void gather(const Block& block, std::byte* to) const {
    for_each_run(block, [to](const std::byte* run, uint32_t at, uint32_t bytes) {
      std::memcpy(to + at, run, bytes);
    });
  }

  void scatter(const Block& block, const std::byte* from) const {
    for_each_run(block, [from](std::byte* run, uint32_t at, uint32_t bytes) {
      std::memcpy(run, from + at, bytes);
    });
  }

 private:
  template <class Visit>
  void for_each_run(const Block& block, const Visit& visit) const {
    const PieceRows& piece = *block.piece;
    const uint32_t total = block.bytes();
    uint32_t in_run = block.offset % piece.run_bytes;
    for (uint32_t at = 0; at < total; in_run = 0) {
      const uint32_t bytes = std::min(piece.run_bytes.value() - in_run, total - at);
      visit(reinterpret_cast<std::byte*>(piece.address_of(block.offset + at, slots_)), at, bytes);
      at += bytes;
    }
  }

  void prefetch(const Block& block) const {
    for_each_run(block, [](const std::byte* run, uint32_t /*at*/, uint32_t bytes) {
      const auto start = reinterpret_cast<uintptr_t>(run);
      for (uintptr_t line = start - start % kLineBytes; line < start + bytes; line += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      }
      // A prefetch is no side effect to GCC, which would drop the whole walk.
      asm volatile("");
    });
  }

  const int32_t* slots_;
  std::vector<PieceRows> pieces_;
  Extent extent_;
};

struct Scratch {
  alignas(kLineBytes) std::byte block[kBlockBytes];
  alignas(kLineBytes) std::byte tail[kTailRoom] = {};

  void zero_block_from(uint32_t offset) { std::fill(block + offset, std::end(block), std::byte{}); }
};

/// Returns the length of the record, or 0 if the block does not shrink.
uint32_t write_coded(const BlockCoder& coder, Element element, Scratch& scratch,
                     std::byte* record) {
  const Coding coding = coding_of(element);
  const uint32_t escapes = coder.encode(element, scratch.block, record, scratch.tail);
  const uint32_t bytes = coding.record_bytes(escapes);
  if (bytes >= kBlockBytes) return 0;
  std::memset(scratch.tail + 1 + escapes, 0, kUnitBytes);
  std::memcpy(record + coding.fixed_bytes(), scratch.tail, bytes - coding.fixed_bytes());
  return bytes;
}

/// The tail is copied first, so that codes which claim too many escapes read the scratch alone.
bool read_coded(const BlockCoder& coder, Element element, std::span<const std::byte> record,
                Scratch& scratch) {
  const Coding coding = coding_of(element);
  const std::span<const std::byte> tail = record.subspan(coding.fixed_bytes());
  std::memcpy(scratch.tail, tail.data(), tail.size());
  const uint32_t escapes = coder.decode(element, record.data(), scratch.tail, scratch.block);
  return coding.record_bytes(escapes) == record.size() &&
         std::all_of(scratch.tail + 1 + escapes, scratch.tail + tail.size(),
                     [](std::byte padding) { return padding == std::byte{}; });
}

struct Records {
  uint32_t bytes = 0;
  uint64_t checksum_terms = 0;
  /// Empty unless they were coded.
  std::vector<uint32_t> ends;
};

/// No record starts later than in the plain form, so `out` has room for each to be raw.
Records write_records(const BlockWalk& walk, bool checksum, bool compress, const BlockCoder& coder,
                      std::byte* out) {
  Records records;
  if (compress) records.ends.resize(walk.extent().blocks);
  Scratch scratch;
  walk.for_each_block([&](const Block& block, uint32_t index) {
    walk.gather(block, scratch.block);
    scratch.zero_block_from(block.bytes());
    if (checksum) records.checksum_terms += block_term(coder.sum(scratch.block), index);

    const Element element = block.piece->element;
    uint32_t bytes = 0;
    if (compress && coding_of(element).covers(block.bytes())) {
      bytes = write_coded(coder, element, scratch, out + records.bytes);
    }
    if (bytes == 0) {
      bytes = padded(block.bytes());
      std::memcpy(out + records.bytes, scratch.block, bytes);
    }
    records.bytes += bytes;
    if (compress) records.ends[index] = records.bytes;
    return true;
  });
  return records;
}

template <class Value>
Value read_at(std::span<const std::byte> packed, uint32_t offset) {
  Value value;
  std::memcpy(&value, packed.data() + offset, sizeof(value));
  return value;
}

}  // namespace

std::span<const BlockCoder> block_coders() {
  static const std::vector<BlockCoder> kCoders = [] {
    std::vector<BlockCoder> coders{portable_coder()};
    if (const BlockCoder* avx2 = avx2_coder()) coders.push_back(*avx2);
    return coders;
  }();
  return kCoders;
}

int64_t pack(const Chunk& chunk, std::byte* out, const BlockCoder& coder) {
  const BlockWalk walk(chunk);
  const Extent& extent = walk.extent();
  Records records = write_records(walk, chunk.checksum, chunk.compress, coder, out);

  uint32_t bytes = extent.plain_bytes;
  if (extent.shrinks_to(records.bytes)) {
    std::memcpy(out + records.bytes, records.ends.data(), extent.directory_bytes());
    bytes = records.bytes + extent.directory_bytes();
  } else if (records.bytes != extent.plain_bytes) {
    // Some blocks shrank, but by less than a directory takes.
    records = write_records(walk, chunk.checksum, false, coder, out);
  }
  if (!chunk.checksum) return bytes;
  const uint64_t checksum = checksum_seed(chunk) + records.checksum_terms;
  std::memcpy(out + bytes, &checksum, kChecksumBytes);
  return bytes + kChecksumBytes;
}

Verdict unpack(const Chunk& chunk, std::span<const std::byte> packed, const BlockCoder& coder) {
  const BlockWalk walk(chunk);
  const std::optional<Sections> sections =
      sections_of(walk.extent(), chunk.checksum, packed.size());
  if (!sections) return Verdict::kMalformed;

  Scratch scratch;
  uint64_t checksum_terms = 0;
  uint32_t end = 0;
  const bool well_formed = walk.for_each_block([&](const Block& block, uint32_t index) {
    const uint32_t begin = end;
    end = sections->has_directory
              ? read_at<uint32_t>(packed, sections->records_bytes + index * kDirectoryEntryBytes)
              : begin + padded(block.bytes());
    const Element element = block.piece->element;
    const RecordForm form =
        record_form(coding_of(element), block.bytes(), begin, end, sections->records_bytes);
    if (form == RecordForm::kMalformed) return false;

    const std::span<const std::byte> record = packed.subspan(begin, end - begin);
    if (form == RecordForm::kRaw) {
      std::memcpy(scratch.block, record.data(), record.size());
      scratch.zero_block_from(record.size());
    } else if (!read_coded(coder, element, record, scratch)) {
      return false;
    }
    if (chunk.checksum) checksum_terms += block_term(coder.sum(scratch.block), index);
    walk.scatter(block, scratch.block);
    return true;
  });
  if (!well_formed || end != sections->records_bytes) return Verdict::kMalformed;
  if (chunk.checksum &&
      read_at<uint64_t>(packed, sections->body_bytes) != checksum_seed(chunk) + checksum_terms) {
    return Verdict::kWrongChecksum;
  }
  return Verdict::kIntact;
}

}  // namespace codec

int64_t pack_on_host(const Chunk& chunk, std::byte* out) {
  return codec::pack(chunk, out, codec::block_coders().back());
}

Verdict unpack_on_host(const Chunk& chunk, std::span<const std::byte> packed) {
  return codec::unpack(chunk, packed, codec::block_coders().back());
}

}  // namespace kvferry::kernels
