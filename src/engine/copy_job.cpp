#include "engine/copy_job.h"

#include <algorithm>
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

/// Calls `run` with the job as a plain copy.
template <typename Run>
void as_row_copy(const CopyJob& job, Run run) {
  const auto tokens = static_cast<int32_t>(job.copy.slots.size());
  std::vector<kernels::PlanePair> pairs;
  pairs.reserve(job.copy.pieces.size());
  std::byte* staged = job.staged.data();
  Locator own_pool(*job.own, *job.shape);
  std::optional<Locator> their_pool;
  if (job.theirs != nullptr) their_pool.emplace(*job.theirs, *job.shape);
  for (const Piece& piece : job.copy.pieces) {
    const Located own = own_pool.locate(piece);
    kernels::PlanePair pair{
        .source = {staged, piece.row_bytes, piece.row_bytes, own.part.head_bytes},
        .destination = own.plane,
        .destination_page_size = own.part.page_size,
        .head_bytes = own.part.head_bytes,
        .heads = piece.heads.size()};
    if (their_pool) {
      const Located theirs = their_pool->locate(piece);
      pair.source = theirs.plane;
      pair.source_page_size = theirs.part.page_size;
    } else {
      staged += core::staged_bytes(piece, tokens);
    }
    if (job.gathers()) {
      std::swap(pair.source, pair.destination);
      std::swap(pair.source_page_size, pair.destination_page_size);
    }
    pairs.push_back(pair);
  }

  const int32_t* const own_slots = job.copy.slots.data();
  const int32_t* const other_slots = job.theirs != nullptr ? job.copy.peer_slots.data() : nullptr;
  run(job.gathers() ? kernels::RowCopy{pairs, own_slots, nullptr, tokens, job.copy.path.in_place}
                    : kernels::RowCopy{pairs, other_slots, own_slots, tokens});
}

/// FNV-1a. Two ranks may number their parts differently, but they name them alike.
uint32_t number_of(std::string_view part) {
  uint32_t hash = 2166136261U;
  for (const char letter : part) hash = (hash ^ static_cast<uint8_t>(letter)) * 16777619U;
  return hash;
}

/// Calls `run` with the job as a chunk to pack or unpack.
template <typename Run>
void as_packed_chunk(const CopyJob& job, Run run) {
  std::vector<kernels::ChunkPiece> pieces;
  pieces.reserve(job.copy.pieces.size());
  Locator pool(*job.own, *job.shape);
  for (const Piece& piece : job.copy.pieces) {
    const Located own = pool.locate(piece);
    pieces.push_back({.plane = own.plane,
                      .page_size = own.part.page_size,
                      .head_bytes = own.part.head_bytes,
                      .heads = piece.heads.size(),
                      .element = kernels::element_of(own.part.dtype),
                      .layer = piece.layer,
                      .part = number_of(own.part.name),
                      .first_head = piece.heads.begin});
  }
  std::vector<int32_t> tokens;
  tokens.reserve(job.copy.slots.size());
  for (const core::Range range : job.copy.tokens) {
    for (int32_t token = range.begin; token < range.end; ++token) tokens.push_back(token);
  }
  run(kernels::Chunk{pieces, std::ssize(tokens), job.copy.slots.data(), tokens.data(),
                     job.copy.nonce, job.copy.checksum, job.copy.compress});
}

/// Of all but a packing gather, whose size is only known afterwards.
int64_t known_wire_bytes(const CopyJob& job) {
  if (!job.gathers() && !job.theirs) return std::ssize(job.staged);
  const int32_t tokens = job.copy.tokens.count();
  int64_t bytes = 0;
  for (const Piece& piece : job.copy.pieces) {
    bytes += job.theirs ? piece.row_bytes * tokens : core::staged_bytes(piece, tokens);
  }
  return bytes;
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
  const auto tokens = static_cast<int32_t>(copy.slots.size());
  for (const Piece& piece : copy.pieces) {
    const auto& [part, plane] = locator.locate(piece);
    const auto page_size = static_cast<int32_t>(part.page_size);
    for (int32_t first = 0, end = 1; first < tokens; first = end++) {
      const auto [page, offset] = std::div(copy.slots[first], page_size);
      const int32_t limit = std::min<int64_t>(tokens, int64_t{first} + page_size - offset);
      while (end < limit && copy.slots[end] == copy.slots[end - 1] + 1) ++end;
      add(static_cast<std::byte*>(plane.base) + page * plane.page_stride +
              offset * plane.token_stride,
          (end - first) * piece.row_bytes);
    }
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
  // No exit from the loop, so that it vectorises. A negative slot becomes a large one.
  uint32_t greatest = 0;
  for (const int32_t slot : copy.peer_slots) {
    greatest = std::max(greatest, static_cast<uint32_t>(slot));
  }
  return greatest < capacity;
}

void CopyJob::run_on_host() {
  const core::Time start = core::Time::clock::now();
  result.wire_bytes = known_wire_bytes(*this);
  if (!packed()) {
    as_row_copy(*this, kernels::copy_on_host);
  } else if (gathers()) {
    as_packed_chunk(*this, [&](const kernels::Chunk& rows) {
      result.wire_bytes = kernels::pack_on_host(rows, staged.data());
    });
  } else {
    as_packed_chunk(*this, [&](const kernels::Chunk& rows) {
      result.damage = damage_of(kernels::unpack_on_host(rows, staged));
    });
  }
  result.host_time = core::Time::clock::now() - start;
}

GpuLauncher::GpuLauncher(int64_t max_packed_bytes)
    : copier_(kMaxChunkPieces, kMaxChunkTokens),
      packer_(kMaxChunkPieces, kMaxChunkTokens, max_packed_bytes) {}

void GpuLauncher::launch(const CopyJob& job, Stream stream) {
  if (!job.packed()) {
    as_row_copy(job,
                [&](const kernels::RowCopy& copy) { copier_.launch(copy, job.max_sms, stream); });
  } else {
    as_packed_chunk(job, [&](const kernels::Chunk& rows) {
      job.gathers() ? packer_.pack(rows, job.staged.data(), job.max_sms, stream)
                    : packer_.unpack(rows, job.staged, job.max_sms, stream);
    });
  }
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
