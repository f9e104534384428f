#include <algorithm>
#include <new>

#include "base/require.h"
#include "gpu/device.h"
#include "kernels/codec/checksum.h"
#include "kernels/codec/gpu.h"
#include "kernels/copy/upload.h"

namespace kvferry::kernels {
namespace {

namespace on_gpu = codec::on_gpu;

void require_room(int64_t count, int64_t room, const char* what) {
  KVFERRY_REQUIRE(count <= room,
                  "a chunk of {} {} is more than the {} that its launcher was made for", count,
                  what, room);
}

void require_aligned(const std::byte* packed) {
  KVFERRY_REQUIRE(reinterpret_cast<uintptr_t>(packed) % codec::kUnitBytes == 0,
                  "a packed chunk must start at a multiple of 16 bytes");
}

/// One upload carries the totals, the pieces and the slots, in that order.
size_t slots_offset(size_t pieces) {
  return sizeof(on_gpu::Totals) + pieces * sizeof(codec::PieceRows);
}

size_t upload_bytes(size_t pieces, int64_t slots) {
  return codec::padded(slots_offset(pieces) + static_cast<size_t>(slots) * sizeof(int32_t));
}

}  // namespace

struct PackLauncher::Tables {
  Device device;
  int max_pieces;
  int64_t max_tokens;
  int64_t max_staged_bytes;
  int gpu_sms;
  /// The upload, with the outcome after the room for the largest.
  gpu::Buffer pinned;
  /// The upload, the shares and the notes.
  gpu::Buffer on_gpu;
  size_t upload_room;

  on_gpu::Outcome& outcome() const {
    return *reinterpret_cast<on_gpu::Outcome*>(pinned.data() + upload_room);
  }

  /// Until the kernels say otherwise, the outcome is a failure.
  on_gpu::Job prepare(const Chunk& chunk) const {
    require_room(std::ssize(chunk.pieces), max_pieces, "pieces");
    require_room(chunk.tokens, max_tokens, "tokens");
    new (pinned.data()) on_gpu::Totals{};
    const codec::Extent extent = codec::describe(
        chunk, reinterpret_cast<codec::PieceRows*>(pinned.data() + sizeof(on_gpu::Totals)));
    require_room(extent.plain_bytes, max_staged_bytes, "bytes");
    outcome() = {0, Verdict::kMalformed};

    const size_t slots_at = slots_offset(chunk.pieces.size());
    std::copy_n(chunk.slots.starts, chunk.slots.count(chunk.tokens),
                reinterpret_cast<int32_t*>(pinned.data() + slots_at));
    std::byte* const scratch = on_gpu.data() + upload_room;
    return {.pieces = reinterpret_cast<codec::PieceRows*>(on_gpu.data() + sizeof(on_gpu::Totals)),
            .piece_count = static_cast<uint32_t>(chunk.pieces.size()),
            .slots = chunk.slots.at(reinterpret_cast<const int32_t*>(on_gpu.data() + slots_at)),
            .extent = extent,
            .checksum = chunk.checksum,
            .checksum_seed = chunk.checksum ? codec::checksum_seed(chunk) : 0,
            .totals = reinterpret_cast<on_gpu::Totals*>(on_gpu.data()),
            .outcome = &outcome(),
            .notes = reinterpret_cast<on_gpu::BlockNote*>(scratch + sizeof(on_gpu::Shares)),
            .shares = reinterpret_cast<on_gpu::Shares*>(scratch)};
  }

  void upload(const Chunk& chunk, const on_gpu::Budget& budget) const {
    const int64_t slots = chunk.slots.count(chunk.tokens);
    cuda::upload(pinned.data(), on_gpu.data(), upload_bytes(chunk.pieces.size(), slots),
                 {device, budget.stream, budget.max_sms});
  }
};

PackLauncher::PackLauncher(int max_pieces, int64_t max_tokens, int64_t max_staged_bytes) {
  const Device device = gpu::current();
  const gpu::DeviceScope scope(device);
  const size_t upload_room = upload_bytes(max_pieces, max_tokens);
  // Each piece may end in a short block.
  const size_t max_blocks = max_staged_bytes / codec::kBlockBytes + max_pieces;
  const size_t scratch_bytes = sizeof(on_gpu::Shares) + max_blocks * sizeof(on_gpu::BlockNote);
  tables_ = std::make_unique<Tables>(
      Tables{device, max_pieces, max_tokens, max_staged_bytes, gpu::multiprocessor_count(device),
             gpu::Buffer::pinned(upload_room + sizeof(on_gpu::Outcome)),
             gpu::Buffer::on(device, upload_room + scratch_bytes), upload_room});
  cuda::load_upload();
  on_gpu::load_kernels();
}

PackLauncher::~PackLauncher() = default;

void PackLauncher::pack(const Chunk& chunk, std::byte* out, int max_sms, Stream stream) {
  require_aligned(out);
  const on_gpu::Job job = tables_->prepare(chunk);
  const bool compress = chunk.compress && std::ranges::any_of(chunk.pieces, [](const auto& piece) {
                          return piece.element != Element::kOpaque;
                        });
  const on_gpu::Budget budget{max_sms, tables_->gpu_sms, stream};
  tables_->upload(chunk, budget);
  on_gpu::pack(job, compress, out, budget);
}

void PackLauncher::unpack(const Chunk& chunk, std::span<const std::byte> packed, int max_sms,
                          Stream stream) {
  require_aligned(packed.data());
  const on_gpu::Job job = tables_->prepare(chunk);
  const auto sections = codec::sections_of(job.extent, chunk.checksum, packed.size());
  if (!sections) return;
  const on_gpu::Budget budget{max_sms, tables_->gpu_sms, stream};
  tables_->upload(chunk, budget);
  on_gpu::unpack(job, *sections, packed.data(), budget);
}

int64_t PackLauncher::packed_bytes() const { return tables_->outcome().packed_bytes; }

Verdict PackLauncher::verdict() const { return tables_->outcome().verdict; }

}  // namespace kvferry::kernels
