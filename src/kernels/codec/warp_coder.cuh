#pragma once

#include <cstdint>

#include "kernels/codec/gpu.h"
#include "kernels/codec/warp_block.cuh"

// A warp codes a block. Each lane takes 64 consecutive bytes, which are one group or two, and turns
// a group's keys on their side: one register for each of their eight bits. One instruction then
// works on 32 keys, and the codes come out as the format stores them.

namespace kvferry::kernels::codec::on_gpu {

/// A warp's shared memory. The block lies at its start. A record lies so that its tail begins where
/// the block ends, which lets escaped keys move between the two.
class Workspace {
 public:
  static constexpr uint32_t kTailBytes = kBlockBytes - coding_of(Element::kBfloat16).fixed_bytes();
  static constexpr uint32_t kBytes = kBlockBytes + kTailBytes;

  __device__ explicit Workspace(uint4* units) : units_(units) {}

  /// Units are swapped in fours, so that neither order of access has a bank conflict.
  __device__ uint4& unit(uint32_t index) const { return units_[index ^ (index >> 3 & 3)]; }
  /// The lane's `index`th element.
  template <class Value>
  __device__ Value& own_element(uint32_t index) const {
    constexpr uint32_t kPerUnit = kUnitBytes / sizeof(Value);
    uint4& holder = unit(lane_index() * kLaneUnits + index / kPerUnit);
    return reinterpret_cast<Value*>(&holder)[index % kPerUnit];
  }
  __device__ uint4* record(const Coding& coding) const {
    return units_ + (kBlockBytes - coding.fixed_bytes()) / kUnitBytes;
  }
  __device__ uint32_t* codes(const Coding& coding) const {
    return reinterpret_cast<uint32_t*>(record(coding) + coding.rest_bytes() / kUnitBytes);
  }
  __device__ uint8_t* tail() const { return reinterpret_cast<uint8_t*>(units_ + kBlockUnits); }

 private:
  uint4* units_;
};

/// A record moves in steps that start on cache lines, whatever its own start: across PCIe, a line
/// that two instructions share is two packets. Lanes before the record get a huge index.
inline constexpr uint32_t kRecordSteps = kLaneUnits + 1;

__device__ __forceinline__ uint32_t record_unit_index(const std::byte* record, uint32_t step) {
  return unit_index(step) - reinterpret_cast<uintptr_t>(record) % 128 / kUnitBytes;
}

/// The bits of `mask` from `set`, and the others from `clear`.
__device__ __forceinline__ uint32_t merge(uint32_t mask, uint32_t set, uint32_t clear) {
  return (set & mask) | (clear & ~mask);
}

inline constexpr uint32_t kHighBits = 0x80808080;
inline constexpr uint32_t kLowBits = 0x01010101;

/// The 32 keys of a group: four to a word in order, or one bit of each to a word.
struct Group {
  uint32_t words[8];

  /// Transposes 8 × 8 bits in each of the four bytes.
  __device__ __forceinline__ void transpose_bits() {
#pragma unroll
    for (uint32_t span = 4; span > 0; span /= 2) {
      const uint32_t mask = span == 4 ? 0x0f0f0f0f : span == 2 ? 0x33333333 : 0x55555555;
#pragma unroll
      for (uint32_t i = 0; i < 8; ++i) {
        if ((i & span) != 0) continue;
        const uint32_t low = words[i];
        const uint32_t high = words[i + span];
        words[i] = merge(mask, low, high << span);
        words[i + span] = merge(mask, low >> span, high);
      }
    }
  }

  /// Transposes 4 × 4 bytes twice. Between them, strides of 2 and 1 take key `8 * b + j` to byte
  /// `b` of word `j`, and strides of 1 and 2 take it back.
  template <uint32_t kFromStride, uint32_t kToStride>
  __device__ __forceinline__ void transpose_bytes() {
    const Group old = *this;
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const uint32_t* from = old.words + half * (kFromStride == 1 ? 4 : 1);
      uint32_t* to = words + half * (kToStride == 1 ? 4 : 1);
#pragma unroll
      for (uint32_t pair = 0; pair < 2; ++pair) {
        const uint32_t weave = pair == 0 ? 0x5140 : 0x7362;
        const uint32_t front = __byte_perm(from[0], from[kFromStride], weave);
        const uint32_t back = __byte_perm(from[2 * kFromStride], from[3 * kFromStride], weave);
        to[2 * pair * kToStride] = __byte_perm(front, back, 0x5410);
        to[(2 * pair + 1) * kToStride] = __byte_perm(front, back, 0x7632);
      }
    }
  }

  /// On its side: adds a number to every key, modulo 256.
  __device__ __forceinline__ void add(uint32_t number) {
    uint32_t carry = 0;
#pragma unroll
    for (uint32_t bit = 0; bit < 8; ++bit) {
      const uint32_t addend = 0 - (number >> bit & 1);
      const uint32_t differ = words[bit] ^ addend;
      words[bit] = differ ^ carry;
      carry = merge(differ, carry, addend);
    }
  }

  /// On its side: which are the escape code, or more.
  __device__ __forceinline__ uint32_t escapes(uint32_t code_bits) const {
    uint32_t all_low = kAllLanes;
    uint32_t any_high = 0;
#pragma unroll
    for (uint32_t bit = 0; bit < 8; ++bit) {
      if (bit < code_bits) {
        all_low &= words[bit];
      } else {
        any_high |= words[bit];
      }
    }
    return all_low | any_high;
  }
};

/// The sum over the lanes before this one.
__device__ __forceinline__ uint32_t sum_before(uint32_t own) {
  uint32_t sum = own;
#pragma unroll
  for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  return sum - own;
}

template <Element kElement>
class WarpCoder {
  static constexpr bool kWide = coding_of(kElement).element_bytes == 2;
  static constexpr uint32_t kCodeBits = coding_of(kElement).code_bits;
  static constexpr uint32_t kGroups = kWide ? 1 : 2;

  /// A lane's 64 bytes, taken apart.
  struct Fields {
    Group keys[kGroups];
    /// Only for wide elements.
    uint32_t rest[8];
  };

 public:
  /// Counts need no order, so this takes each lane's units as they come.
  __device__ __forceinline__ static BlockNote measure(const Units& units) {
    constexpr Coding kCoding = coding_of(kElement);
    Fields fields = split(units);
#pragma unroll
    for (Group& group : fields.keys) group.transpose_bits();
    const uint32_t base = kCoding.base_for(find_top(fields.keys, kCoding.outliers));

    uint32_t escapes = 0;
#pragma unroll
    for (Group& group : fields.keys) {
      group.add(0 - base);
      escapes += __popc(group.escapes(kCodeBits));
    }
    const uint32_t bytes = kCoding.record_bytes(__reduce_add_sync(kAllLanes, escapes));
    return {static_cast<uint8_t>(base),
            static_cast<uint8_t>(min(bytes, uint32_t{kBlockBytes}) / kUnitBytes)};
  }

  /// Writes as many units as the note says, even if the rows have changed since it was taken.
  __device__ __forceinline__ static void encode(Units units, BlockNote note,
                                                const Workspace& shared, std::byte* record) {
    constexpr Coding kCoding = coding_of(kElement);
    const uint32_t lane = lane_index();
    __syncwarp();
#pragma unroll
    for (uint32_t step = 0; step < kLaneUnits; ++step)
      shared.unit(unit_index(step)) = units.at[step];
    if (lane == 0) shared.record(kCoding)[note.record_units - 1] = {};
    __syncwarp();
#pragma unroll
    for (uint32_t i = 0; i < kLaneUnits; ++i) units.at[i] = shared.unit(lane * kLaneUnits + i);

    Fields fields = split(units);
    uint32_t escapes[kGroups];
#pragma unroll
    for (uint32_t g = 0; g < kGroups; ++g) {
      fields.keys[g].template transpose_bytes<2, 1>();
      fields.keys[g].transpose_bits();
      fields.keys[g].add(0 - uint32_t{note.base});
      escapes[g] = fields.keys[g].escapes(kCodeBits);
    }
    if (lane == 0) shared.tail()[0] = note.base;
    for_each_escape(escapes, [&](uint32_t element, uint32_t place) {
      if (place < Workspace::kTailBytes) shared.tail()[place] = key_at(shared, element);
    });
    __syncwarp();

    if constexpr (kWide) {
      const uint32_t* rest = fields.rest;
      shared.record(kCoding)[2 * lane] = make_uint4(rest[0], rest[1], rest[2], rest[3]);
      shared.record(kCoding)[2 * lane + 1] = make_uint4(rest[4], rest[5], rest[6], rest[7]);
    }
    uint32_t* const codes = shared.codes(kCoding) + lane * kGroups * kCodeBits;
#pragma unroll
    for (uint32_t i = 0; i < kGroups * kCodeBits; ++i) {
      codes[i] = fields.keys[i / kCodeBits].words[i % kCodeBits] | escapes[i / kCodeBits];
    }
    __syncwarp();
#pragma unroll
    for (uint32_t step = 0; step < kRecordSteps; ++step) {
      const uint32_t unit = record_unit_index(record, step);
      if (unit < note.record_units) {
        __stcg(reinterpret_cast<uint4*>(record) + unit, shared.record(kCoding)[unit]);
      }
    }
  }

  /// False if the tail is not what the codes call for. `bytes` is a coded record's length.
  __device__ __forceinline__ static bool decode(const std::byte* record, uint32_t bytes,
                                                const Workspace& shared, Units& units) {
    constexpr Coding kCoding = coding_of(kElement);
    const uint32_t lane = lane_index();
    fetch(record, bytes / kUnitBytes, shared.record(kCoding));

    Fields fields = {};
    if constexpr (kWide) {
      const uint4 front = shared.record(kCoding)[2 * lane];
      const uint4 back = shared.record(kCoding)[2 * lane + 1];
      fields = {{}, {front.x, front.y, front.z, front.w, back.x, back.y, back.z, back.w}};
    }
    const uint32_t* const codes = shared.codes(kCoding) + lane * kGroups * kCodeBits;
    uint32_t escapes[kGroups];
#pragma unroll
    for (uint32_t g = 0; g < kGroups; ++g) {
      Group& group = fields.keys[g];
#pragma unroll
      for (uint32_t bit = 0; bit < kCodeBits; ++bit) group.words[bit] = codes[g * kCodeBits + bit];
      escapes[g] = group.escapes(kCodeBits);
      group.add(shared.tail()[0]);
      group.transpose_bits();
      group.template transpose_bytes<1, 2>();
    }

    const uint32_t total = __reduce_add_sync(kAllLanes, count(escapes));
    if (kCoding.record_bytes(total) != bytes) return false;
    const uint32_t padding = 1 + total + lane;
    if (__any_sync(kAllLanes, padding < padded(1 + total) && shared.tail()[padding] != 0)) {
      return false;
    }

    units = join(fields);
    __syncwarp();
#pragma unroll
    for (uint32_t i = 0; i < kLaneUnits; ++i) shared.unit(lane * kLaneUnits + i) = units.at[i];
    for_each_escape(escapes, [&](uint32_t element, uint32_t place) {
      set_key_at(shared, element, shared.tail()[place]);
    });
    __syncwarp();
#pragma unroll
    for (uint32_t step = 0; step < kLaneUnits; ++step)
      units.at[step] = shared.unit(unit_index(step));
    return true;
  }

 private:
  /// The keys of four elements, from their high and low bytes. A narrow element is both.
  __device__ __forceinline__ static uint32_t keys_of(uint32_t high, uint32_t low) {
    return merge(kLowBits, low >> 7, high << 1);
  }

  __device__ __forceinline__ static Fields split(const Units& units) {
    Fields fields = {};
#pragma unroll
    for (uint32_t i = 0; i < 8; ++i) {
      const uint4 unit = units.at[i / 2];
      const uint32_t first = i % 2 == 0 ? unit.x : unit.z;
      const uint32_t second = i % 2 == 0 ? unit.y : unit.w;
      if constexpr (kWide) {
        const uint32_t low = __byte_perm(first, second, 0x6420);
        const uint32_t high = __byte_perm(first, second, 0x7531);
        fields.keys[0].words[i] = keys_of(high, low);
        fields.rest[i] = merge(kHighBits, high, low);
      } else {
        fields.keys[i / 4].words[i % 4 * 2] = keys_of(first, first);
        fields.keys[i / 4].words[i % 4 * 2 + 1] = keys_of(second, second);
      }
    }
    return fields;
  }

  __device__ __forceinline__ static Units join(const Fields& fields) {
    uint32_t words[16];
#pragma unroll
    for (uint32_t i = 0; i < 8 * kGroups; ++i) {
      const uint32_t keys = fields.keys[i / 8].words[i % 8];
      if constexpr (kWide) {
        const uint32_t low = merge(kHighBits, keys << 7, fields.rest[i]);
        const uint32_t high = merge(kHighBits, fields.rest[i], keys >> 1);
        words[2 * i] = __byte_perm(low, high, 0x5140);
        words[2 * i + 1] = __byte_perm(low, high, 0x7362);
      } else {
        words[i] = merge(kHighBits, keys << 7, keys >> 1);
      }
    }
    Units units;
#pragma unroll
    for (uint32_t i = 0; i < kLaneUnits; ++i) {
      units.at[i] = make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
    }
    return units;
  }

  __device__ __forceinline__ static uint8_t key_at(const Workspace& shared, uint32_t element) {
    if constexpr (kWide) {
      return shared.own_element<uint16_t>(element) >> 7;
    } else {
      const uint32_t byte = shared.own_element<uint8_t>(element);
      return keys_of(byte, byte);
    }
  }

  __device__ __forceinline__ static void set_key_at(const Workspace& shared, uint32_t element,
                                                    uint32_t key) {
    if constexpr (kWide) {
      uint16_t& value = shared.own_element<uint16_t>(element);
      value = merge(0xff << 7, key << 7, value);
    } else {
      shared.own_element<uint8_t>(element) = key << 7 | key >> 1;
    }
  }

  /// The block's highest key but for `outliers`, bit by bit from the top.
  __device__ __forceinline__ static uint32_t find_top(const Group (&groups)[kGroups],
                                                      uint32_t outliers) {
    uint32_t candidates[kGroups];
#pragma unroll
    for (uint32_t& mask : candidates) mask = kAllLanes;
    uint32_t top = 0;
#pragma unroll
    for (int bit = 7; bit >= 0; --bit) {
      uint32_t own = 0;
#pragma unroll
      for (uint32_t g = 0; g < kGroups; ++g) own += __popc(candidates[g] & groups[g].words[bit]);
      const uint32_t with_bit = __reduce_add_sync(kAllLanes, own);
      const bool set = with_bit > outliers;
      top |= set ? 1U << bit : 0;
      outliers -= set ? 0 : with_bit;
#pragma unroll
      for (uint32_t g = 0; g < kGroups; ++g) {
        candidates[g] &= set ? groups[g].words[bit] : ~groups[g].words[bit];
      }
    }
    return top;
  }

  __device__ __forceinline__ static uint32_t count(const uint32_t (&escapes)[kGroups]) {
    return __popc(escapes[0]) + (kGroups == 2 ? __popc(escapes[kGroups - 1]) : 0);
  }

  /// Calls `visit(the lane's element, its place in the tail)`.
  template <class Visit>
  __device__ __forceinline__ static void for_each_escape(const uint32_t (&escapes)[kGroups],
                                                         const Visit& visit) {
    uint32_t place = 1 + sum_before(count(escapes));
#pragma unroll
    for (uint32_t g = 0; g < kGroups; ++g) {
#pragma unroll 1
      for (uint32_t left = escapes[g]; left != 0; left &= left - 1) {
        visit(g * kGroupElements + __ffs(static_cast<int>(left)) - 1, place++);
      }
    }
  }

  /// Every load is under way before the first is used.
  __device__ __forceinline__ static void fetch(const std::byte* record, uint32_t units, uint4* to) {
    uint4 fetched[kRecordSteps] = {};
#pragma unroll
    for (uint32_t step = 0; step < kRecordSteps; ++step) {
      const uint32_t unit = record_unit_index(record, step);
      if (unit < units) fetched[step] = __ldcg(reinterpret_cast<const uint4*>(record) + unit);
    }
    __syncwarp();
#pragma unroll
    for (uint32_t step = 0; step < kRecordSteps; ++step) {
      const uint32_t unit = record_unit_index(record, step);
      if (unit < units) to[unit] = fetched[step];
    }
    __syncwarp();
  }
};

}  // namespace kvferry::kernels::codec::on_gpu
