#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "kvferry/device.h"

// A model, a rank's place in it and a memory order, in terms that owe nothing to the code under
// test.

namespace kvferry::test {

struct ModelPart {
  std::string name;
  std::string dtype;
  int64_t head_bytes = 0;
  int total_heads = 1;
  /// Global numbers, ascending.
  std::vector<int> layers;
};

struct ModelGroup {
  std::string name;
  std::vector<ModelPart> parts;
  std::string format = "test";
};

struct Model {
  int total_layers = 0;
  std::vector<ModelGroup> groups;

  /// The group "kv" with the parts "k" and "v", in bfloat16.
  static Model gqa(int layers, int heads, int64_t head_bytes);
  /// The group "kv" with the part "latent", which every tensor-parallel rank has whole.
  static Model mla(int layers, int64_t row_bytes = 1152);
};

/// The numbers from `first` up to, but not including, `end`.
std::vector<int> numbers(int first, int end);

struct Rank {
  int tp_rank = 0;
  int tp_size = 1;
  int first_layer = 0;
  int end_layer = std::numeric_limits<int>::max();
  int cp_rank = 0;
  int cp_size = 1;

  bool holds_layer(int layer) const { return layer >= first_layer && layer < end_layer; }
  /// Global numbers, ascending.
  std::vector<int> heads(int total_heads) const;
};

/// The ranks of one instance, stage by stage. `stage_layers` is how many layers each stage has.
std::vector<Rank> ranks_of(int tp_size, const std::vector<int>& stage_layers);

/// The axes of a group's memory, outermost first.
enum class Order : uint8_t {
  kNhd,         ///< layer, part, page, token, head
  kHnd,         ///< layer, part, page, head, token
  kPacked,      ///< layer, page, token, part, head: K and V side by side, or MLA's 512 + 64
  kCrossLayer,  ///< page, layer, part, head, token
  kPageFirst,   ///< page, token, layer, part, head
};

inline constexpr Order kEveryOrder[] = {Order::kNhd, Order::kHnd, Order::kPacked,
                                        Order::kCrossLayer, Order::kPageFirst};

struct Memory {
  Order order = Order::kNhd;
  int page_size = 16;
  /// Of each group.
  int num_pages = 64;
  /// Added to every stride.
  int padding_bytes = 0;
  Device device = Device::host();
};

std::string to_string(const Model& model);
std::string to_string(const Memory& memory);

}  // namespace kvferry::test
