#include "core/cache/overlap.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <utility>

#include "base/text.h"

namespace kvferry::core {
namespace {

/// Holds any stride times any count.
__extension__ using Wide = __int128;

Wide divide_down(Wide a, Wide b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

/// The numbers from `least` to `most`, both included.
struct Span {
  Wide least = 0;
  Wide most = 0;

  Span operator+(Span other) const { return {least + other.least, most + other.most}; }
  Span operator-(Span other) const { return {least - other.most, most - other.least}; }
  Span operator*(Wide factor) const {
    return factor < 0 ? Span{most * factor, least * factor} : Span{least * factor, most * factor};
  }
  /// Those of `counts` whose multiples of `stride` lie in this span.
  Span multiples(Wide stride, Span counts) const {
    if (stride == 0) return least <= 0 && most >= 0 ? counts : Span{0, -1};
    const Span turned = *this * (stride < 0 ? -1 : 1);
    const Wide step = stride < 0 ? -stride : stride;
    return {std::max(counts.least, -divide_down(-turned.least, step)),
            std::min(counts.most, divide_down(turned.most, step))};
  }
};

/// Some multiple of a stride.
struct Term {
  int64_t stride = 0;
  Span counts;
  /// Where a solution's count is wanted.
  Wide* found = nullptr;
};

bool search(std::span<const Term> terms, Span target, int64_t& steps_left) {
  if (terms.empty()) return target.least <= 0 && target.most >= 0;
  const Term& term = terms.front();
  Span rest;
  for (const Term& later : terms.subspan(1)) rest = rest + later.counts * later.stride;
  Span counts = (target - rest).multiples(term.stride, term.counts);
  if (term.stride == 0) counts.most = std::min(counts.most, counts.least);
  for (Wide count = counts.least; count <= counts.most; ++count) {
    if (term.found != nullptr) *term.found = count;
    const Span left = target - Span{count, count} * term.stride;
    --steps_left;
    if (steps_left < 0 || search(terms.subspan(1), left, steps_left)) return true;
  }
  return false;
}

/// Whether the terms can add up to a number in `target`. With the longest stride first, axes that
/// nest leave one or two counts to try. Strides too tangled to settle quickly count as a yes.
bool can_reach(std::vector<Term> terms, Span target) {
  std::ranges::sort(terms, std::greater(), [](const Term& term) { return std::abs(term.stride); });
  int64_t steps_left = 1 << 22;
  return search(terms, target, steps_left);
}

/// The bytes of one plane.
struct Grid {
  struct Axis {
    int64_t count = 1;
    int64_t stride = 0;

    Span reach() const { return Span{0, count - 1} * stride; }
    friend bool operator==(Axis, Axis) = default;
  };
  enum : uint8_t { kPage, kToken, kHead };

  Grid(const Part& part, const Plane& plane)
      : row(Span{0, part.head_bytes - 1} + address_of(plane)),
        axes{{{part.num_pages, plane.page_stride},
              {part.page_size, plane.token_stride},
              {part.heads, plane.head_stride}}} {
    for (Axis& axis : axes) axis.stride = axis.count > 1 ? axis.stride : 0;
  }

  static Span address_of(const Plane& plane) {
    const auto address = reinterpret_cast<intptr_t>(plane.base);
    return {address, address};
  }

  Span page() const { return row + axes[kToken].reach() + axes[kHead].reach(); }
  Span whole() const { return page() + axes[kPage].reach(); }

  /// With pages of one token, if its slots are evenly spaced.
  Grid flattened() const {
    Grid flat = *this;
    const auto [pages, tokens] = std::pair(axes[kPage], axes[kToken]);
    if (tokens.count > 1 &&
        (pages.count == 1 || Wide{tokens.count} * tokens.stride == pages.stride)) {
      flat.axes[kPage] = {pages.count * tokens.count, tokens.stride};
      flat.axes[kToken] = {};
    }
    return flat;
  }

  Span row;  // the first head of the first token
  std::array<Axis, 3> axes;
};

/// The ways in which an index into `b` can differ from one into `a`. Axes of equal stride make one
/// term, so that if all are equal, the terms are in the order of the axes.
std::vector<Term> differences(const Grid& a, const Grid& b) {
  std::vector<Term> terms;
  for (size_t index = 0; index < a.axes.size(); ++index) {
    const auto [here, there] = std::pair(a.axes[index], b.axes[index]);
    if (here.stride == there.stride) {
      terms.push_back({here.stride, {1 - here.count, there.count - 1}});
    } else {
      terms.push_back({here.stride, {1 - here.count, 0}});
      terms.push_back({there.stride, {0, there.count - 1}});
    }
  }
  return terms;
}

bool meet(const Grid& a, const Grid& b) {
  const Span gap = a.whole() - b.whole();
  return gap.least <= 0 && gap.most >= 0 && can_reach(differences(a, b), a.row - b.row);
}

/// Whether the terms reach the target with another count than `usual` for the one at `index`.
bool can_differ(std::vector<Term> terms, Span target, size_t index, Wide usual) {
  const Span counts = std::exchange(terms[index].counts, {});
  return std::ranges::any_of(
      std::array{Span{counts.least, usual - 1}, Span{usual + 1, counts.most}}, [&](Span others) {
        terms[index].counts = others;
        return others.least <= others.most && can_reach(terms, target);
      });
}

bool meets_itself(const Grid& grid) {
  return std::ranges::any_of(std::array{Grid::kPage, Grid::kToken, Grid::kHead}, [&](size_t axis) {
    return can_differ(differences(grid, grid), grid.row - grid.row, axis, 0);
  });
}

/// For two grids that meet.
SlotMap map_grids(const Grid& from, const Grid& to) {
  const auto [page, token] = std::pair(from.axes[Grid::kPage], from.axes[Grid::kToken]);
  if (page.stride == to.axes[Grid::kPage].stride && token == to.axes[Grid::kToken]) {
    std::vector<Term> terms = differences(from, to);
    const Span target = from.row - to.row;
    Wide pages = 0;
    terms[Grid::kPage].found = &pages;
    can_reach(terms, target);
    terms[Grid::kPage].found = nullptr;
    if (!can_differ(terms, target, Grid::kPage, pages) &&
        !can_differ(terms, target, Grid::kToken, 0)) {
      const auto shift = static_cast<int64_t>(pages * token.count);
      return {.least = shift, .most = shift};
    }
  }
  const Span gap = from.page() - to.page();
  return {token.count,
          to.axes[Grid::kToken].count,
          page.stride,
          to.axes[Grid::kPage].stride,
          static_cast<int64_t>(gap.least),
          static_cast<int64_t>(gap.most)};
}

struct Placed {
  const Part* part;
  int layer;
  Grid grid;

  std::string name() const { return fmt::format("part {} of layer {}", quote(part->name), layer); }
  bool is_same(const Placed& other) const {
    return is_same_plane(*part, part->planes.at(layer), *other.part,
                         other.part->planes.at(other.layer));
  }
};

/// By their first bytes.
std::vector<Placed> planes_of(const CacheLayout& layout) {
  std::vector<Placed> planes;
  for (const Part& part : layout.parts) {
    for (const auto& [layer, plane] : part.planes) planes.push_back({&part, layer, {part, plane}});
  }
  std::ranges::stable_sort(planes, {}, [](const Placed& one) { return one.grid.whole().least; });
  return planes;
}

}  // namespace

bool is_same_plane(const Part& part, const Plane& plane, const Part& other_part,
                   const Plane& other) {
  return plane.base == other.base && part.head_bytes == other_part.head_bytes &&
         Grid(part, plane).axes == Grid(other_part, other).axes;
}

std::optional<std::string> find_overlap(const CacheLayout& layout) {
  const std::vector<Placed> planes = planes_of(layout);
  for (auto one = planes.begin(); one != planes.end(); ++one) {
    if (one != planes.begin() && one->is_same(one[-1])) continue;
    if (meets_itself(one->grid)) return "the slots or heads of " + one->name() + " overlap";
    const Wide last = one->grid.whole().most;
    for (auto other = one + 1; other != planes.end() && other->grid.whole().least <= last;
         ++other) {
      if (meet(one->grid, other->grid) && !one->is_same(*other)) {
        return one->name() + " overlaps " + other->name();
      }
    }
  }
  return std::nullopt;
}

Range SlotMap::operator()(Range slots, int64_t to_slots) const {
  const Span pages{slots.begin / from_page_size, (slots.end - 1) / from_page_size};
  const Span touched = (pages * from_stride + Span{least, most})
                           .multiples(to_stride, {0, (to_slots - 1) / to_page_size});
  if (touched.least > touched.most) return {};
  return {static_cast<int32_t>(touched.least * to_page_size),
          static_cast<int32_t>(std::min<Wide>((touched.most + 1) * to_page_size, to_slots))};
}

std::vector<SlotMap> map_slots(const CacheLayout& from, const CacheLayout& to) {
  std::set<SlotMap> maps;
  const std::vector<Placed> theirs = planes_of(to);
  for (const Placed& one : planes_of(from)) {
    for (const Placed& other : theirs) {
      if (!meet(one.grid, other.grid)) continue;
      maps.insert(map_grids(one.grid.flattened(), other.grid.flattened()));
    }
  }
  return {maps.begin(), maps.end()};
}

}  // namespace kvferry::core
