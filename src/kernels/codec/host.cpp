#include "kernels/codec/host.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/codec/checksum.h"
#include "kernels/codec/chunk.h"

// One block at a time is worked on in the first-level cache, so the pages and the packed bytes each
// cross the memory bus once.

namespace kvferry::kernels {
namespace codec {
namespace {

/// A short block counts as if zeros followed.
void fill_up(std::byte* block, uint32_t bytes) {
  if (bytes < kBlockBytes) std::memset(block + bytes, 0, kBlockBytes - bytes);
}

/// For a few units, which is quicker than the string instruction that memcpy becomes.
void copy_units(std::byte* to, const std::byte* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kUnitBytes) std::memcpy(to + at, from + at, kUnitBytes);
}

/// Visits a chunk's blocks in order.
class BlockWalk {
 public:
  explicit BlockWalk(const Chunk& chunk)
      : slots_(chunk.slots),
        pieces_(chunk.pieces.size()),
        extent_(describe(chunk, pieces_.data())) {}

  const Extent& extent() const { return extent_; }

  /// Calls `visit(block, index, ahead)`, where `ahead` is the block to prefetch, or the last one.
  /// Stops, and returns false, as soon as that does.
  template <class Visit>
  bool for_each_block(const Visit& visit) const {
    constexpr uint32_t kLeadBlocks = 2;
    Block block{pieces_.data(), 0};
    Block ahead = block;
    for (uint32_t index = 0, ahead_index = 0; index < extent_.blocks; ++index, block.advance()) {
      for (; ahead_index < std::min(index + kLeadBlocks, extent_.blocks - 1); ++ahead_index) {
        ahead.advance();
      }
      if (!visit(block, index, ahead)) return false;
    }
    return true;
  }

  /// Lines that the list has no room for are fetched at once.
  void list_lines(const Block& block, UpcomingLines& lines) const {
    auto next = lines.begin();
    for_each_run(block, [&](const std::byte* run, uint32_t /*at*/, uint32_t bytes) {
      const auto start = reinterpret_cast<uintptr_t>(run);
      const uintptr_t end = start + bytes;
      uintptr_t line = start - start % kLineBytes;
      const uintptr_t listed_end = std::min(end, line + (lines.end() - next) * kLineBytes);
#pragma GCC unroll 4
      for (; line < listed_end; line += kLineBytes) *next++ = line;
      for (; line < end; line += kLineBytes) prefetch(line);
    });
    std::fill(next, lines.end(), lines[0]);
  }

  /// Returns kBlockBytes: the rows themselves if they are one run, or else a copy in `room`.
  const std::byte* gather(const Block& block, std::byte* room) const {
    const std::byte* gathered = room;
    for_each_run(block, [&](const std::byte* run, uint32_t at, uint32_t bytes) {
      if (bytes == kBlockBytes) {
        gathered = run;
      } else {
        std::memcpy(room + at, run, bytes);
      }
    });
    fill_up(room, block.bytes());
    return gathered;
  }

  /// The pages are cold: whole lines are streamed, and for anything else they are prefetched.
  void scatter(const Block& block, const Block& ahead, const std::byte* from,
               const BlockCoder& coder) const {
    const bool streams = coder.stream != nullptr && block.piece->word_bytes == kLineBytes;
    if (!streams) {
      UpcomingLines lines{};
      list_lines(ahead, lines);
      for (const uintptr_t line : lines) prefetch(line);
    }
    for_each_run(block, [&](std::byte* run, uint32_t at, uint32_t bytes) {
      if (streams) {
        coder.stream(run, from + at, bytes);
      } else {
        std::memcpy(run, from + at, bytes);
      }
    });
  }

 private:
  /// Runs that adjoin, as the rows of a page often do, are visited as one.
  template <class Visit>
  void for_each_run(const Block& block, const Visit& visit) const {
    const PieceRows piece = *block.piece;
    const uint32_t total = block.bytes();
    std::byte* start = piece.address_of(block.offset, slots_);
    uint32_t first = 0;
    for (uint32_t at = piece.run_bytes.value() - block.offset % piece.run_bytes; at < total;
         at += piece.run_bytes.value()) {
      std::byte* const address = piece.address_of(block.offset + at, slots_);
      if (address == start + (at - first)) continue;
      visit(start, first, at - first);
      start = address;
      first = at;
    }
    visit(start, first, total - first);
  }

  SlotBlocks slots_;
  std::vector<PieceRows> pieces_;
  Extent extent_;
};

struct Scratch {
  alignas(kLineBytes) std::byte block[kBlockBytes];
  alignas(kLineBytes) std::byte tail[kTailRoom] = {};
  UpcomingLines upcoming = {};
};

/// Returns the length of the record, or 0 if the block does not shrink.
uint32_t write_coded(const BlockCoder& coder, Element element, const std::byte* block,
                     Scratch& scratch, std::byte* record) {
  const Coding coding = coding_of(element);
  const uint32_t escapes = coder.encode(element, block, record, scratch.tail, scratch.upcoming);
  const uint32_t bytes = coding.record_bytes(escapes);
  if (bytes >= kBlockBytes) return 0;
  std::memset(scratch.tail + 1 + escapes, 0, kUnitBytes);
  copy_units(record + coding.fixed_bytes(), scratch.tail, bytes - coding.fixed_bytes());
  return bytes;
}

/// Returns the length of the record.
uint32_t write_raw(const std::byte* block, uint32_t bytes, const UpcomingLines& upcoming,
                   std::byte* record) {
  if (bytes < kBlockBytes) {
    copy_units(record, block, padded(bytes));
    return padded(bytes);
  }
  for (size_t line = 0; line < kBlockLines; ++line) {
    prefetch(upcoming[line]);
    std::memcpy(record + line * kLineBytes, block + line * kLineBytes, kLineBytes);
  }
  return kBlockBytes;
}

/// The tail is copied first, so that codes which claim too many escapes read the scratch alone.
bool read_coded(const BlockCoder& coder, Element element, std::span<const std::byte> record,
                Scratch& scratch) {
  const Coding coding = coding_of(element);
  const std::span<const std::byte> tail = record.subspan(coding.fixed_bytes());
  copy_units(scratch.tail, tail.data(), tail.size());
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
  walk.for_each_block([&](const Block& block, uint32_t index, const Block& ahead) {
    walk.list_lines(ahead, scratch.upcoming);
    const std::byte* const rows = walk.gather(block, scratch.block);
    const Element element = block.piece->element;
    uint32_t bytes = 0;
    if (compress && coding_of(element).covers(block.bytes())) {
      bytes = write_coded(coder, element, rows, scratch, out + records.bytes);
    }
    if (bytes == 0) bytes = write_raw(rows, block.bytes(), scratch.upcoming, out + records.bytes);
    if (checksum) records.checksum_terms += block_term(coder.sum(rows), index);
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
  const bool well_formed =
      walk.for_each_block([&](const Block& block, uint32_t index, const Block& ahead) {
        const uint32_t begin = end;
        end =
            sections->has_directory
                ? read_at<uint32_t>(packed, sections->records_bytes + index * kDirectoryEntryBytes)
                : begin + padded(block.bytes());
        const Element element = block.piece->element;
        const RecordForm form =
            record_form(coding_of(element), block.bytes(), begin, end, sections->records_bytes);
        if (form == RecordForm::kMalformed) return false;

        const std::span<const std::byte> record = packed.subspan(begin, end - begin);
        if (form == RecordForm::kRaw) {
          for (size_t line = 0; line < kBlockLines; ++line) prefetch_packed(record.data(), line);
          std::memcpy(scratch.block, record.data(), record.size());
          fill_up(scratch.block, record.size());
        } else if (!read_coded(coder, element, record, scratch)) {
          return false;
        }
        if (chunk.checksum) checksum_terms += block_term(coder.sum(scratch.block), index);
        walk.scatter(block, ahead, scratch.block, coder);
        return true;
      });
  if (coder.fence != nullptr) coder.fence();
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
