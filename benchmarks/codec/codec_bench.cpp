// Times packing and unpacking of real KV beside memcpy and the plain copy, and checks every byte.
// docs/coding.md has the method.
//
//   codec_bench host|cuda DTYPE FILE [SETTING...]

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <deque>
#include <fstream>
#include <functional>
#include <iterator>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/codec/host.h"
#include "kernels/copy/copy.h"

namespace kvferry::kernels {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kHeadBytes = 256;
constexpr int64_t kPoolTokens = 8192;

struct Setting {
  std::string_view name;
  bool on_gpu = true;
  int64_t chunk_bytes = 64 * kMiB;
  int64_t pool_bytes = 512 * kMiB;
  int max_sms = 0;
  bool pinned_staging = false;
  int heads = 8;
  int64_t page_size = 16;
  bool head_major = false;
  bool portable = false;

  int64_t row_bytes() const { return heads * kHeadBytes; }
  int64_t page_bytes() const { return page_size * row_bytes(); }
  int64_t plane_bytes() const { return kPoolTokens * row_bytes(); }
  int64_t chunks() const { return pool_bytes / chunk_bytes; }
  int64_t chunk_tokens() const { return std::min(kPoolTokens, chunk_bytes / row_bytes()); }
  int64_t chunk_pieces() const { return chunk_bytes / (chunk_tokens() * row_bytes()); }
};

constexpr Setting kSettings[] = {
    {"host", false, 2 * kMiB, 256 * kMiB},
    {.name = "host-hnd",
     .on_gpu = false,
     .chunk_bytes = 2 * kMiB,
     .pool_bytes = 256 * kMiB,
     .head_major = true},
    {.name = "host-portable",
     .on_gpu = false,
     .chunk_bytes = 2 * kMiB,
     .pool_bytes = 256 * kMiB,
     .portable = true},
    {"64MiB"},
    {.name = "32MiB", .chunk_bytes = 32 * kMiB},
    {.name = "hnd", .head_major = true},
    {.name = "narrow", .heads = 1, .page_size = 1},
    {.name = "8sms", .max_sms = 8},
    {.name = "pinned", .chunk_bytes = 2 * kMiB, .pool_bytes = 64 * kMiB, .pinned_staging = true},
};

/// One side's planes, each on the same shuffled pages.
class Side {
 public:
  Side(const Setting& setting, uint64_t seed)
      : setting_(setting),
        pool_(
            gpu::Buffer::on(setting.on_gpu ? Device::cuda() : Device::host(), setting.pool_bytes)),
        pages_(kPoolTokens / setting.page_size) {
    std::iota(pages_.begin(), pages_.end(), 0);
    std::shuffle(pages_.begin(), pages_.end(), std::mt19937_64(seed));
    for (const int32_t page : pages_) {
      for (int i = 0; i < setting.page_size; ++i) slots_.push_back(page * setting.page_size + i);
    }
    for (int64_t at = 0; at < setting.pool_bytes; at += setting.plane_bytes()) {
      pieces_.push_back({.plane = {pool_.data() + at, setting.page_bytes(),
                                   setting.head_major ? kHeadBytes : setting.row_bytes(),
                                   (setting.head_major ? setting.page_size : 1) * kHeadBytes},
                         .page_size = setting.page_size,
                         .head_bytes = kHeadBytes,
                         .heads = setting.heads,
                         .layer = static_cast<int32_t>(pieces_.size())});
    }
  }

  std::byte* pool() const { return pool_.data(); }

  void set_element(Element element) {
    for (ChunkPiece& piece : pieces_) piece.element = element;
  }

  Chunk chunk(int64_t index) const {
    const int64_t tokens = setting_.chunk_tokens();
    const int64_t pieces = setting_.chunk_pieces();
    return {.pieces = std::span(pieces_).subspan(index * tokens / kPoolTokens * pieces, pieces),
            .tokens = tokens,
            .slots = &slots_[index * tokens % kPoolTokens],
            .nonce = static_cast<uint64_t>(index)};
  }

  /// Visits each head of each token: its offset in the pool, and in `kv` repeated end to end.
  template <class Visit>
  void for_each_head(size_t kv_bytes, const Visit& visit) const {
    size_t in_kv = 0;
    for (const ChunkPiece& piece : pieces_) {
      const Plane& plane = piece.plane;
      for (const int32_t slot : slots_) {
        int64_t at = static_cast<std::byte*>(plane.base) - pool() +
                     slot / piece.page_size * plane.page_stride +
                     slot % piece.page_size * plane.token_stride;
        for (int head = 0; head < piece.heads; ++head, at += plane.head_stride) {
          visit(at, in_kv);
          in_kv = in_kv + 2 * kHeadBytes <= kv_bytes ? in_kv + kHeadBytes : 0;
        }
      }
    }
  }

 private:
  const Setting& setting_;
  gpu::Buffer pool_;
  std::vector<int32_t> pages_;
  std::vector<int32_t> slots_;
  std::vector<ChunkPiece> pieces_;
};

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

/// A sender, a receiver and a staging slot for each chunk.
class Trial {
 public:
  Trial(const Setting& setting, Element element, std::span<const char> kv)
      : setting_(setting), source_(setting, 1), destination_(setting, 2) {
    const Device device = setting.on_gpu ? Device::cuda() : Device::host();
    const size_t staging_bytes = setting.chunks() * packed_bound(setting.chunk_bytes);
    staging_ = setting.pinned_staging ? gpu::Buffer::pinned(staging_bytes)
                                      : gpu::Buffer::on(device, staging_bytes);
    zeros_ = gpu::Buffer::on(device, setting.pool_bytes);
    image_ = gpu::Buffer::on(Device::host(), setting.pool_bytes);
    wanted_ = gpu::Buffer::on(Device::host(), setting.pool_bytes);
    std::memset(image_.data(), 0, image_.size());
    copy_now(zeros_.data(), image_.data());

    source_.set_element(element);
    destination_.set_element(element);
    const auto lay_out = [&](const Side& side, const gpu::Buffer& image) {
      side.for_each_head(kv.size(), [&](int64_t at, size_t in_kv) {
        std::memcpy(image.data() + at, &kv[in_kv], kHeadBytes);
      });
    };
    lay_out(source_, image_);
    lay_out(destination_, wanted_);
    copy_now(source_.pool(), image_.data());

    for (int64_t i = 0; setting.on_gpu && i < setting.chunks(); ++i) {
      copiers_.emplace_back(setting.chunk_pieces(), kPoolTokens);
      packers_.emplace_back(setting.chunk_pieces(), kPoolTokens, setting.chunk_bytes);
    }
  }

  void run() {
    const int64_t bytes = setting_.chunk_bytes;
    ceiling_ = {rate([&](int64_t i) { copy(slot(i), source_.pool() + i * bytes, bytes); }),
                rate([&](int64_t i) { copy(destination_.pool() + i * bytes, slot(i), bytes); })};
    print("memcpy", ceiling_, 1);
    run_copy();
    run_codec("checksum", true, false);
    run_codec("coded", false, true);
    run_codec("both", true, true);
  }

 private:
  struct Rates {
    double gather_gbps = 0;
    double scatter_gbps = 0;
  };

  std::byte* slot(int64_t index) const {
    return staging_.data() + index * packed_bound(setting_.chunk_bytes);
  }

  void copy(void* to, const void* from, size_t bytes) const {
    if (setting_.on_gpu) {
      gpu::memcpy_async(to, from, bytes, nullptr);
    } else {
      std::memcpy(to, from, bytes);
    }
  }

  void copy_now(void* to, const void* from) const {
    copy(to, from, setting_.pool_bytes);
    if (setting_.on_gpu) gpu::synchronize(nullptr);
  }

  /// Of the median pass over all chunks, after one that is not timed.
  double rate(const std::function<void(int64_t)>& step) const {
    const auto pass = [&] {
      for (int64_t i = 0; i < setting_.chunks(); ++i) step(i);
    };
    std::vector<double> seconds(setting_.on_gpu ? 12 : 6);
    for (double& taken : seconds) {
      if (setting_.on_gpu) {
        gpu::Event start(gpu::Event::Timing::kOn);
        gpu::Event stop(gpu::Event::Timing::kOn);
        start.record(nullptr);
        pass();
        stop.record(nullptr);
        taken = stop.seconds_since(start);
      } else {
        const double start = thread_seconds();
        pass();
        taken = thread_seconds() - start;
      }
    }
    std::sort(seconds.begin() + 1, seconds.end());
    return static_cast<double>(setting_.pool_bytes) / seconds[seconds.size() / 2] / 1e9;
  }

  Rates round_trip(const std::function<void(int64_t)>& gather,
                   const std::function<void(int64_t)>& scatter) {
    copy_now(destination_.pool(), zeros_.data());
    const Rates rates{rate(gather), rate(scatter)};
    copy_now(image_.data(), destination_.pool());
    if (std::memcmp(image_.data(), wanted_.data(), image_.size()) != 0) {
      throw std::runtime_error("wrong bytes have arrived");
    }
    return rates;
  }

  void run_copy() {
    const auto move = [&](int64_t index, bool gather) {
      const Chunk chunk = (gather ? source_ : destination_).chunk(index);
      const int64_t row_bytes = setting_.row_bytes();
      std::vector<PlanePair> pairs;
      for (const ChunkPiece& piece : chunk.pieces) {
        const Plane dense{slot(index) + std::ssize(pairs) * chunk.tokens * row_bytes, row_bytes,
                          row_bytes, kHeadBytes};
        pairs.push_back(
            gather ? PlanePair{piece.plane, dense, piece.page_size, 1, kHeadBytes, piece.heads}
                   : PlanePair{dense, piece.plane, 1, piece.page_size, kHeadBytes, piece.heads});
      }
      const RowCopy rows{pairs, gather ? chunk.slots : SlotBlocks(),
                         gather ? SlotBlocks() : chunk.slots, chunk.tokens};
      if (setting_.on_gpu) {
        copiers_[index].launch(rows, setting_.max_sms, nullptr);
      } else {
        copy_on_host(rows);
      }
    };
    print("copy", round_trip([&](int64_t i) { move(i, true); }, [&](int64_t i) { move(i, false); }),
          1);
  }

  void run_codec(const char* name, bool checksum, bool compress) {
    const auto chunk_of = [&](const Side& side, int64_t index) {
      Chunk chunk = side.chunk(index);
      chunk.checksum = checksum;
      chunk.compress = compress;
      return chunk;
    };
    const codec::BlockCoder& coder =
        setting_.portable ? codec::portable_coder() : codec::block_coders().back();
    std::vector<int64_t> lengths(setting_.chunks());
    std::vector<Verdict> verdicts(setting_.chunks(), Verdict::kMalformed);

    const Rates rates = round_trip(
        [&](int64_t i) {
          if (setting_.on_gpu) {
            packers_[i].pack(chunk_of(source_, i), slot(i), setting_.max_sms, nullptr);
          } else {
            lengths[i] = codec::pack(chunk_of(source_, i), slot(i), coder);
          }
        },
        [&](int64_t i) {
          if (lengths[i] == 0) lengths[i] = packers_[i].packed_bytes();
          const std::span<const std::byte> packed(slot(i), lengths[i]);
          if (setting_.on_gpu) {
            packers_[i].unpack(chunk_of(destination_, i), packed, setting_.max_sms, nullptr);
          } else {
            verdicts[i] = codec::unpack(chunk_of(destination_, i), packed, coder);
          }
        });
    for (int64_t i = 0; i < setting_.chunks(); ++i) {
      if ((setting_.on_gpu ? packers_[i].verdict() : verdicts[i]) != Verdict::kIntact) {
        throw std::runtime_error("an undamaged chunk was refused");
      }
    }
    const double packed_bytes = std::accumulate(lengths.begin(), lengths.end(), 0.0);
    print(name, rates, static_cast<double>(setting_.pool_bytes) / packed_bytes);
  }

  void print(const char* what, const Rates& rates, double ratio) const {
    std::printf("%-14s %-9s %7.1f (%.2f) %7.1f (%.2f) %6.3f\n", std::string(setting_.name).c_str(),
                what, rates.gather_gbps, rates.gather_gbps / ceiling_.gather_gbps,
                rates.scatter_gbps, rates.scatter_gbps / ceiling_.scatter_gbps, ratio);
    std::fflush(stdout);
  }

  const Setting& setting_;
  Side source_;
  Side destination_;
  gpu::Buffer staging_;
  gpu::Buffer zeros_;
  /// On the host: room for either pool, and what the destination should be.
  gpu::Buffer image_;
  gpu::Buffer wanted_;
  std::deque<CopyLauncher> copiers_;
  std::deque<PackLauncher> packers_;
  Rates ceiling_;
};

/// The best ratio of any code that takes elements one at a time, with one table for the file.
double entropy_bound(std::span<const char> kv, size_t element_bytes) {
  std::vector<double> counts(size_t{1} << 8 * element_bytes);
  const size_t elements = kv.size() / element_bytes;
  for (size_t i = 0; i < elements; ++i) {
    uint16_t element = 0;
    std::memcpy(&element, &kv[i * element_bytes], element_bytes);
    ++counts[element];
  }
  double bits = 0;
  for (const double count : counts) {
    if (count > 0) bits -= count * std::log2(count / static_cast<double>(elements));
  }
  return 8.0 * static_cast<double>(kv.size()) / bits;
}

void run_settings(std::span<const std::string_view> arguments) {
  if (arguments.size() < 3 || (arguments[0] != "host" && arguments[0] != "cuda")) {
    throw std::invalid_argument("usage: codec_bench host|cuda DTYPE FILE [SETTING...]");
  }
  const bool on_gpu = arguments[0] == "cuda";
  const Element element = element_of(arguments[1]);
  if (element == Element::kOpaque) {
    throw std::invalid_argument("the dtype " + std::string(arguments[1]) + " is not coded");
  }
  const std::string path(arguments[2]);
  std::ifstream file(path, std::ios::binary);
  const std::vector<char> kv(std::istreambuf_iterator<char>(file), {});
  if (std::ssize(kv) < kHeadBytes) throw std::invalid_argument("cannot read KV from " + path);

  std::vector<const Setting*> chosen;
  for (const Setting& setting : kSettings) {
    const bool named = std::ranges::count(arguments.subspan(3), setting.name) > 0;
    if (setting.on_gpu == on_gpu && (named || arguments.size() == 3)) chosen.push_back(&setting);
  }
  if (chosen.size() < arguments.size() - 3) {
    throw std::invalid_argument("a setting is unknown, or is for the other device");
  }

  std::printf("%s; the entropy bound on the ratio is %.3f\n",
              on_gpu ? gpu::name(Device::cuda()).c_str() : codec::block_coders().back().name,
              entropy_bound(kv, codec::coding_of(element).element_bytes));
  std::printf("%-24s %14s %14s %6s\n", "GB/s (of memcpy)", "gather", "scatter", "ratio");
  for (const Setting* setting : chosen) Trial(*setting, element, kv).run();
}

}  // namespace
}  // namespace kvferry::kernels

int main(int argc, char** argv) {
  try {
    kvferry::kernels::run_settings(std::vector<std::string_view>(argv + 1, argv + argc));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "codec_bench: %s\n", error.what());
    return 1;
  }
}
