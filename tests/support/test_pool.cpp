#include "support/test_pool.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "support/random.h"

namespace kvferry::test {
namespace {

constexpr int64_t kGuardBytes = 256;

uint64_t hash(std::string_view text) {
  uint64_t value = text.size();
  for (const char c : text) value = mix(value * 257 + static_cast<uint8_t>(c));
  return value;
}

void write_hashed(uint64_t key, std::byte* out, int64_t bytes) {
  int64_t done = 0;
  for (; done + 8 <= bytes; done += 8) {
    const uint64_t word = mix(key + done);
    std::memcpy(out + done, &word, 8);
  }
  const uint64_t tail = mix(key + done);
  std::memcpy(out + done, &tail, bytes - done);
}

/// Varies from byte to byte, so that a canary copied over another shows too.
void write_canary(std::vector<std::byte>& image, int64_t offset, int64_t bytes) {
  constexpr int64_t kPeriod = 4093;
  static const std::vector<std::byte> pattern = [] {
    std::vector<std::byte> made(kPeriod);
    write_hashed(hash("canary"), made.data(), kPeriod);
    return made;
  }();
  for (const int64_t end = offset + bytes; offset < end;) {
    const int64_t phase = offset % kPeriod;
    const int64_t some = std::min(end - offset, kPeriod - phase);
    std::memcpy(&image[offset], &pattern[phase], some);
    offset += some;
  }
}

bool contains(const std::vector<int>& list, int number) {
  return std::find(list.begin(), list.end(), number) != list.end();
}

}  // namespace

SlotGroups views_of(const SlotLists& slots) { return {slots.begin(), slots.end()}; }

TestPool::TestPool(const Model& model, Rank rank, Memory memory, uint64_t seed)
    : rank_(rank), memory_(memory) {
  const bool by_plane = memory.order == Order::kNhd || memory.order == Order::kHnd;
  int64_t end = kGuardBytes;
  size_t placed = 0;
  const auto place = [&] {
    end = lay_out(placed, sheets_.size(), end);
    placed = sheets_.size();
  };
  for (const ModelGroup& group : model.groups) {
    for (int layer = 0; layer < model.total_layers; ++layer) {
      for (const ModelPart& part : group.parts) {
        if (!rank.holds_layer(layer) || !contains(part.layers, layer)) continue;
        sheets_.push_back(
            {group.name, part.name, layer, rank.heads(part.total_heads), part.head_bytes});
        if (by_plane) place();
      }
      if (memory.order == Order::kPacked) place();
    }
    place();
  }

  expected_.resize(end + kGuardBytes);
  write_canary(expected_, 0, std::ssize(expected_));
  buffer_ = gpu::Buffer::on(memory.device, expected_.size());
  store({{0, std::ssize(expected_)}});
  describe(model);

  Random random(seed);
  for (const auto& [group, cache] : caches_) {
    random.shuffle(free_pages_[group] = numbers(0, memory.num_pages));
  }
}

/// Places sheets that share their pages, and returns where they end.
int64_t TestPool::lay_out(size_t first_sheet, size_t end_sheet, int64_t start) {
  if (first_sheet == end_sheet) return start;
  const bool heads_first = memory_.order == Order::kHnd || memory_.order == Order::kCrossLayer;
  const int64_t padding = memory_.padding_bytes;
  int64_t width = 0;  // of a page if heads come first, else of a token
  for (size_t index = first_sheet; index < end_sheet; ++index) {
    Sheet& sheet = sheets_[index];
    sheet.start = start + width;
    sheet.token_stride = sheet.head_stride = sheet.head_bytes + padding;
    if (heads_first) sheet.head_stride = memory_.page_size * sheet.token_stride + padding;
    width += std::ssize(sheet.heads) * sheet.head_stride + padding;
  }
  const int64_t page_stride = heads_first ? width : memory_.page_size * width + padding;
  for (size_t index = first_sheet; index < end_sheet; ++index) {
    sheets_[index].page_stride = page_stride;
    if (!heads_first) sheets_[index].token_stride = width;
  }
  return start + memory_.num_pages * page_stride;
}

void TestPool::describe(const Model& model) {
  for (const ModelGroup& group : model.groups) {
    CacheLayout layout{memory_.device,
                       {},
                       rank_.tp_rank,
                       rank_.tp_size,
                       model.total_layers,
                       group.format,
                       std::make_shared<gpu::Buffer>(buffer_)};
    layout.cp_rank = rank_.cp_rank;
    layout.cp_size = rank_.cp_size;
    for (const ModelPart& part : group.parts) {
      const auto heads = static_cast<int>(rank_.heads(part.total_heads).size());
      Part made{part.name,        part.dtype,        part.head_bytes,  heads,
                part.total_heads, memory_.page_size, memory_.num_pages};
      for (const Sheet& sheet : sheets_) {
        if (sheet.group != group.name || sheet.part != part.name) continue;
        made.planes[sheet.layer] = {buffer_.data() + sheet.start, sheet.page_stride,
                                    sheet.token_stride, sheet.head_stride};
      }
      if (!made.planes.empty()) layout.parts.push_back(std::move(made));
    }
    if (!layout.parts.empty()) caches_.emplace(group.name, KvCache(std::move(layout)));
  }
}

std::vector<int> TestPool::held(const std::string& group, const std::vector<int>& layers) const {
  std::vector<int> found;
  for (const Sheet& sheet : sheets_) {
    if (sheet.group == group && contains(layers, sheet.layer) && !contains(found, sheet.layer)) {
      found.push_back(sheet.layer);
    }
  }
  return found;
}

int64_t TestPool::bytes_in(const SlotLists& slots) const {
  int64_t bytes = 0;
  for (const Cell& cell : cells_of(slots, {})) bytes += cell.bytes;
  return bytes;
}

int64_t TestPool::claimed_slots() const {
  int64_t claimed = 0;
  for (const auto& [group, cache] : caches_) claimed += cache.claimed_slots();
  return claimed;
}

// ---- Pages ----

SlotLists TestPool::allocate(const TokenCounts& tokens) {
  const auto count_of = [&](const std::string& group) {
    const auto* const every = std::get_if<int64_t>(&tokens);
    return every != nullptr ? *every : std::get<1>(tokens).at(group);
  };
  for (const auto& [group, pages] : free_pages_) {
    if (count_of(group) > std::ssize(pages) * memory_.page_size) {
      throw std::length_error("the test pool has too few free pages in group " + group);
    }
  }
  SlotLists slots;
  for (auto& [group, pages] : free_pages_) {
    std::vector<int32_t>& list = slots[group];
    for (int64_t token = 0; token < count_of(group); ++token) {
      const bool new_page = token % memory_.page_size == 0;
      list.push_back(new_page ? pages.back() * memory_.page_size : list.back() + 1);
      if (new_page) pages.pop_back();
    }
  }
  return slots;
}

void TestPool::release(const SlotLists& slots) {
  for (const auto& [group, list] : slots) {
    for (size_t token = 0; token < list.size(); token += memory_.page_size) {
      free_pages_.at(group).push_back(list[token] / memory_.page_size);
    }
  }
}

// ---- Bytes ----

int64_t TestPool::offset_of(const Sheet& sheet, int32_t slot, size_t head) const {
  return sheet.start + slot / memory_.page_size * sheet.page_stride +
         slot % memory_.page_size * sheet.token_stride +
         static_cast<int64_t>(head) * sheet.head_stride;
}

std::vector<TestPool::Cell> TestPool::cells_of(const SlotLists& slots,
                                               const Portion& portion) const {
  std::vector<Cell> cells;
  for (const Sheet& sheet : sheets_) {
    const auto list = slots.find(sheet.group);
    if (list == slots.end() || (portion.group && *portion.group != sheet.group) ||
        (portion.layers && !contains(*portion.layers, sheet.layer))) {
      continue;
    }
    const uint64_t plane = mix(hash(sheet.group) + mix(hash(sheet.part) + sheet.layer));
    const int64_t end = std::min<int64_t>(portion.end_token, std::ssize(list->second));
    for (int64_t token = portion.first_token; token < end; ++token) {
      const int32_t slot = list->second[token];
      for (size_t head = 0; slot >= 0 && head < sheet.heads.size(); ++head) {
        cells.push_back({offset_of(sheet, slot, head), sheet.head_bytes,
                         mix(plane + (token << 16) + sheet.heads[head])});
      }
    }
  }
  return cells;
}

void TestPool::imagine(std::string_view request, const std::vector<Cell>& cells) {
  const uint64_t salt = hash(request);
  for (const Cell& cell : cells) write_hashed(cell.key ^ salt, &expected_[cell.offset], cell.bytes);
  mark(cells, false);
}

void TestPool::mark(const std::vector<Cell>& cells, bool anything) {
  if (!anything && anything_.empty()) return;
  anything_.resize(expected_.size());
  for (const Cell& cell : cells) std::memset(&anything_[cell.offset], anything ? 1 : 0, cell.bytes);
}

/// Copies cells from the image to the pool, and nothing else: transfers may be writing the rest.
void TestPool::store(std::vector<Cell> cells) {
  if (!memory_.device.is_cuda()) {
    for (const Cell& cell : cells) {
      std::memcpy(buffer_.data() + cell.offset, &expected_[cell.offset], cell.bytes);
    }
    return;
  }
  std::sort(cells.begin(), cells.end(),
            [](const Cell& a, const Cell& b) { return a.offset < b.offset; });
  const gpu::DeviceScope scope(memory_.device);
  const gpu::OwnedStream stream;
  for (size_t next = 0; next < cells.size();) {
    const int64_t start = cells[next].offset;
    int64_t end = start + cells[next++].bytes;
    while (next < cells.size() && cells[next].offset == end) end += cells[next++].bytes;
    gpu::memcpy_async(buffer_.data() + start, &expected_[start], end - start, stream.get());
  }
  gpu::synchronize(stream.get());
}

void TestPool::fill(std::string_view request, const SlotLists& slots, const Portion& portion) {
  std::vector<Cell> cells = cells_of(slots, portion);
  imagine(request, cells);
  store(std::move(cells));
}

void TestPool::wipe(const SlotLists& slots) {
  std::vector<Cell> cells = cells_of(slots, {});
  for (const Cell& cell : cells) write_canary(expected_, cell.offset, cell.bytes);
  mark(cells, false);
  store(std::move(cells));
}

void TestPool::expect(std::string_view request, const SlotLists& slots, const Portion& portion) {
  imagine(request, cells_of(slots, portion));
}

void TestPool::expect_anything(const SlotLists& slots, const Portion& portion) {
  mark(cells_of(slots, portion), true);
}

// ---- Comparing ----

std::string TestPool::first_difference() const { return compare({{0, std::ssize(expected_)}}); }

std::string TestPool::first_difference(const SlotLists& slots, const Portion& portion) const {
  return compare(cells_of(slots, portion));
}

std::string TestPool::compare(const std::vector<Cell>& cells) const {
  const std::byte* actual = buffer_.data();
  std::vector<std::byte> downloaded;
  if (memory_.device.is_cuda()) {
    downloaded.resize(expected_.size());
    const gpu::DeviceScope scope(memory_.device);
    const gpu::OwnedStream stream;
    gpu::memcpy_async(downloaded.data(), actual, downloaded.size(), stream.get());
    gpu::synchronize(stream.get());
    actual = downloaded.data();
  }
  for (const Cell& cell : cells) {
    if (std::memcmp(actual + cell.offset, &expected_[cell.offset], cell.bytes) == 0) continue;
    for (int64_t at = cell.offset; at < cell.offset + cell.bytes; ++at) {
      if (actual[at] == expected_[at] || (!anything_.empty() && anything_[at] != 0)) continue;
      return fmt::format("{} is {:#04x}, not {:#04x}", name_byte(at), static_cast<int>(actual[at]),
                         static_cast<int>(expected_[at]));
    }
  }
  return "";
}

std::string TestPool::name_byte(int64_t offset) const {
  for (const Sheet& sheet : sheets_) {
    const int64_t page = (offset - sheet.start) / sheet.page_stride;
    if (offset < sheet.start || page >= memory_.num_pages) continue;
    for (int token = 0; token < memory_.page_size; ++token) {
      const auto slot = static_cast<int32_t>(page * memory_.page_size + token);
      for (size_t head = 0; head < sheet.heads.size(); ++head) {
        const int64_t byte = offset - offset_of(sheet, slot, head);
        if (byte < 0 || byte >= sheet.head_bytes) continue;
        return fmt::format("byte {} of head {} of slot {} in {}/{}, layer {}, on tp_rank {}", byte,
                           sheet.heads[head], slot, sheet.group, sheet.part, sheet.layer,
                           rank_.tp_rank);
      }
    }
  }
  return fmt::format("byte {} of the pool, which is in no slot,", offset);
}

}  // namespace kvferry::test
