#include "engine/copy_job.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "base/limits.h"

namespace kvferry::engine {
namespace {

using core::Piece;

/// A piece where it lies in one pool.
struct Located {
  const Part& part;
  Plane plane;
};

/// Finds a job's pieces in one pool. There may be hundreds, each nearly always in the layer after
/// its part's last, so it remembers where it was.
class Locator {
 public:
  Locator(const CacheLayout& layout, const core::GroupShape& shape)
      : layout_(layout), shape_(shape), cursors_(shape.parts.size()) {}

  Located locate(const Piece& piece) {
    auto& [part, first_head, next] = cursors_[piece.part];
    if (part == nullptr) {
      part = &*std::ranges::find(layout_.parts, shape_.parts[piece.part].name, &Part::name);
      first_head = core::heads_of(layout_.tp_rank, layout_.tp_size, part->total_heads).begin;
      next = part->planes.begin();
    }
    const bool follows = next != part->planes.end() && next->first == piece.layer;
    Plane plane = follows ? next->second : part->planes.at(piece.layer);
    next = follows ? std::next(next) : part->planes.upper_bound(piece.layer);
    plane.base =
        static_cast<std::byte*>(plane.base) + (piece.heads.begin - first_head) * plane.head_stride;
    return {*part, plane};
  }

 private:
  struct Cursor {
    const Part* part = nullptr;
    int32_t first_head = 0;
    std::map<int, Plane>::const_iterator next;
  };

  const CacheLayout& layout_;
  const core::GroupShape& shape_;
  std::vector<Cursor> cursors_;
};

Plane dense_plane(std::byte* start, const Piece& piece) {
  return {start, piece.row_bytes, piece.row_bytes, piece.row_bytes / piece.heads.size()};
}

kernels::SlotBlocks table_of(const core::Blocks& slots) {
  return {slots.starts().data(), slots.block_tokens(), slots.offset()};
}

int64_t plain_bytes(const CopyJob& job) {
  int64_t bytes = 0;
  for (const Piece& piece : job.copy.pieces)
    bytes += core::staged_bytes(piece, job.copy.tokens.count());
  return bytes;
}

/// Calls `run` with the job as a copy between the pool and a plain chunk, or the sender's pool.
template <typename Run>
void as_row_copy(const CopyJob& job, std::byte* plain, Run run) {
  const int32_t tokens = job.copy.tokens.count();
  std::vector<kernels::PlanePair> pairs;
  std::vector<kernels::ConvertedPair> converted;
  pairs.reserve(job.copy.pieces.size());
  Locator own_pool(*job.own, *job.shape);
  std::optional<Locator> their_pool;
  if (job.theirs != nullptr) their_pool.emplace(*job.theirs, *job.shape);
  for (const Piece& piece : job.copy.pieces) {
    const Located own = own_pool.locate(piece);
    kernels::PlanePair pair{.destination = own.plane,
                            .destination_page_size = own.part.page_size,
                            .heads = piece.heads.size()};
    if (their_pool) {
      const Located theirs = their_pool->locate(piece);
      pair.source = theirs.plane;
      pair.source_page_size = theirs.part.page_size;
      pair.head_bytes = theirs.part.head_bytes;
    } else {
      pair.source = dense_plane(plain, piece);
      pair.head_bytes = pair.source.head_stride;
      plain += core::staged_bytes(piece, tokens);
    }
    if (job.gathers()) {
      std::swap(pair.source, pair.destination);
      std::swap(pair.source_page_size, pair.destination_page_size);
      pair.head_bytes = own.part.head_bytes;
    }
    job.converts(piece) ? converted.push_back({pair, *piece.conversion}) : pairs.push_back(pair);
  }

  const core::Blocks& from = job.gathers() ? job.copy.slots : job.copy.peer_slots;
  const core::Blocks& to = job.gathers() ? job.copy.peer_slots : job.copy.slots;
  run(kernels::RowCopy{pairs, table_of(from), table_of(to), tokens,
                       job.gathers() && job.copy.path.in_place, converted});
}

/// FNV-1a. Two ranks may number their parts differently, but they name them alike.
uint32_t number_of(std::string_view part) {
  uint32_t hash = 2166136261U;
  for (const char letter : part) hash = (hash ^ static_cast<uint8_t>(letter)) * 16777619U;
  return hash;
}

/// Calls `run` with the job as a chunk to pack or unpack: in the pool, or else in a plain chunk.
template <typename Run>
void as_packed_chunk(const CopyJob& job, std::byte* plain, Run run) {
  const core::TokenSet& tokens = job.copy.tokens;
  const bool is_range = tokens.words().empty();
  std::vector<int32_t> numbers;
  is_range ? numbers.push_back(tokens.bounds().begin)
           : tokens.for_each([&](int32_t token) { numbers.push_back(token); });

  std::vector<kernels::ChunkPiece> pieces;
  pieces.reserve(job.copy.pieces.size());
  Locator pool(*job.own, *job.shape);
  for (const Piece& piece : job.copy.pieces) {
    const Located own = pool.locate(piece);
    const std::string_view dtype =
        piece.conversion ? core::kNumberNames[core::number(piece.conversion->on_wire())]
                         : own.part.dtype;
    pieces.push_back({.plane = plain != nullptr ? dense_plane(plain, piece) : own.plane,
                      .page_size = plain != nullptr ? 1 : own.part.page_size,
                      .head_bytes = piece.row_bytes / piece.heads.size(),
                      .heads = piece.heads.size(),
                      .element = kernels::element_of(dtype),
                      .layer = piece.layer,
                      .part = number_of(own.part.name),
                      .first_head = piece.heads.begin});
    if (plain != nullptr) plain += core::staged_bytes(piece, tokens.count());
  }
  run(kernels::Chunk{pieces,
                     tokens.count(),
                     plain != nullptr ? kernels::SlotBlocks() : table_of(job.copy.slots),
                     {numbers.data(), is_range ? tokens.count() : 1},
                     job.copy.nonce,
                     job.copy.checksum,
                     job.copy.compress});
}

/// Takes a job through its one or two passes. The codec does not convert, so a job that does both
/// has a plain chunk between them.
template <typename Copy, typename Code>
void in_passes(const CopyJob& job, gpu::Buffer& scratch, Copy copy, Code code) {
  if (!job.packed()) return as_row_copy(job, job.staged.data(), copy);
  if (!job.converts()) return as_packed_chunk(job, nullptr, code);
  const auto bytes = static_cast<size_t>(plain_bytes(job));
  if (scratch.size() < bytes) scratch = gpu::Buffer::on(job.own->device, std::bit_ceil(bytes));
  if (job.gathers()) as_row_copy(job, scratch.data(), copy);
  as_packed_chunk(job, scratch.data(), code);
  if (!job.gathers()) as_row_copy(job, scratch.data(), copy);
}

/// Of all but a packing gather, whose size is only known afterwards.
int64_t known_wire_bytes(const CopyJob& job) {
  if (!job.theirs) return job.gathers() ? plain_bytes(job) : std::ssize(job.staged);
  int64_t row_bytes = 0;
  for (const Piece& piece : job.copy.pieces) row_bytes += piece.row_bytes;
  return row_bytes * job.copy.tokens.count();
}

std::string_view damage_of(kernels::Verdict verdict) {
  return verdict == kernels::Verdict::kWrongChecksum ? "failed its checksum"
         : verdict == kernels::Verdict::kMalformed   ? "is damaged or cut short"
                                                     : "";
}

}  // namespace

std::vector<std::span<std::byte>> runs_of(const core::action::Copy& copy,
                                          const core::GroupShape& shape, const CacheLayout& pool,
                                          std::span<std::byte> buffer) {
  std::vector<std::span<std::byte>> runs;
  const auto add = [&](std::byte* start, size_t bytes) {
    if (runs.empty() || runs.back().data() + runs.back().size() != start)
      runs.emplace_back(start, 0);
    runs.back() = {runs.back().data(), runs.back().size() + bytes};
  };
  Locator locator(pool, shape);
  const int32_t tokens = copy.slots.size();
  for (const Piece& piece : copy.pieces) {
    const Located own = locator.locate(piece);
    const auto page_size = static_cast<int32_t>(own.part.page_size);
    copy.slots.for_each_block([&](int32_t /*position*/, core::Range slots) {
      while (!slots.empty()) {
        const auto [page, offset] = std::div(slots.begin, page_size);
        const int32_t count = std::min(slots.size(), page_size - offset);
        add(static_cast<std::byte*>(own.plane.base) + page * own.plane.page_stride +
                offset * own.plane.token_stride,
            count * piece.row_bytes);
        slots.begin += count;
      }
    });
    const int64_t padding = core::staged_bytes(piece, tokens) - tokens * piece.row_bytes;
    if (padding > 0) add(buffer.data(), padding);
  }
  return runs;
}

bool CopyJob::has_valid_peer_slots() const {
  int64_t capacity = kMaxSlots;
  for (const Part& part : theirs->parts) {
    capacity = std::min(capacity, part.num_pages * part.page_size);
  }
  return copy.peer_slots.all_below(capacity);
}

void CopyJob::run_on_host() {
  const core::Time start = core::Time::clock::now();
  result.wire_bytes = known_wire_bytes(*this);
  thread_local gpu::Buffer scratch;
  in_passes(*this, scratch, kernels::copy_on_host, [&](const kernels::Chunk& rows) {
    if (gathers()) {
      result.wire_bytes = kernels::pack_on_host(rows, staged.data());
    } else {
      result.damage = damage_of(kernels::unpack_on_host(rows, staged));
    }
  });
  result.host_time = core::Time::clock::now() - start;
}

GpuLauncher::GpuLauncher(int64_t max_packed_bytes)
    : copier_(kMaxChunkPieces, kMaxChunkTokens),
      packer_(kMaxChunkPieces, kMaxChunkTokens, max_packed_bytes) {}

void GpuLauncher::launch(const CopyJob& job, Stream stream, gpu::Buffer& scratch) {
  in_passes(
      job, scratch,
      [&](const kernels::RowCopy& copy) { copier_.launch(copy, job.max_sms, stream); },
      [&](const kernels::Chunk& rows) {
        job.gathers() ? packer_.pack(rows, job.staged.data(), job.max_sms, stream)
                      : packer_.unpack(rows, job.staged, job.max_sms, stream);
      });
  end_.record(stream);
}

bool GpuLauncher::collect(CopyJob& job) const {
  if (!end_.reached()) return false;
  job.result.wire_bytes =
      job.packed() && job.gathers() ? packer_.packed_bytes() : known_wire_bytes(job);
  if (job.packed() && !job.gathers()) job.result.damage = damage_of(packer_.verdict());
  return true;
}

}  // namespace kvferry::engine
