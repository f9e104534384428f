#include "bench/config.h"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <initializer_list>
#include <stdexcept>
#include <system_error>

#include "base/text.h"
#include "cli/json.h"

namespace kvferry::bench {
namespace {

constexpr std::string_view kConfigShapeName = "config";
constexpr int kElementBytes = 2;

/// The part of a configuration that describes the language model.
class ModelConfig {
 public:
  /// Each family of models has its own name for a number. The usual one comes first.
  using Keys = std::initializer_list<const char*>;

  explicit ModelConfig(std::string text)
      : text_(std::move(text)), members_(cli::parse_members(text_)) {
    while (const char* const key =
               first_of({"text_config", "llm_config", "language_config", "thinker_config"})) {
      place_ = " in " + quote(key);
      text_ = members_.at(key);
      members_ = cli::parse_members(text_);
    }
  }

  const char* first_of(Keys keys) const {
    const auto* const key =
        std::ranges::find_if(keys, [&](const char* name) { return members_.contains(name); });
    return key == keys.end() ? nullptr : *key;
  }

  /// As JSON. Empty if it is missing.
  std::string value(const char* key) const {
    return members_.contains(key) ? members_.at(key) : "";
  }

  std::optional<int> find(Keys keys) const {
    constexpr int kMost = 1 << 16;
    const char* const key = first_of(keys);
    if (key == nullptr) return std::nullopt;
    return static_cast<int>(cli::parse_count(text_, key, kMost));
  }

  int require(Keys keys) const {
    if (const std::optional<int> number = find(keys)) return *number;
    throw std::invalid_argument(quote(*keys.begin()) + " is missing" + place_);
  }

 private:
  std::string text_;
  std::map<std::string, std::string> members_;
  std::string place_;
};

int attention_layers(const ModelConfig& config) {
  const int layers = config.require({"num_hidden_layers", "n_layer", "n_layers", "num_layers"});
  if (const char* const key = config.first_of({"layer_types", "layers_block_type"})) {
    const auto types = cli::parse_members(config.value(key));
    const auto count = std::ranges::count_if(types, [](const auto& type) {
      return type.second.ends_with("attention\"") && !type.second.starts_with("\"linear");
    });
    if (count == 0) throw std::invalid_argument(quote(key) + " names no layer with attention");
    return static_cast<int>(count);
  }
  if (const char* const key =
          config.first_of({"hybrid_override_pattern", "attn_layer_period", "attn_layer_indices",
                           "full_attention_interval", "linear_attn_config"})) {
    throw std::invalid_argument(
        quote(key) + " says that some layers have no attention; list them all in \"layer_types\"");
  }
  return layers;
}

std::optional<int> kv_heads(const ModelConfig& config) {
  if (config.value("multi_query_attention") == "false") return std::nullopt;
  if (config.value("multi_query") == "true" && config.value("new_decoder_architecture") != "true")
    return 1;
  if (config.first_of({"attn_config"}) != nullptr) {
    const ModelConfig attention(config.value("attn_config"));
    if (attention.value("attn_type") == "\"multiquery_attention\"") return 1;
    if (const std::optional<int> heads = attention.find({"kv_n_heads"})) return heads;
  }
  return config.find({"num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"});
}

Shape shape_of(const ModelConfig& config, int tp) {
  const int layers = attention_layers(config);
  // Every rank keeps the whole latent.
  if (const std::optional<int> rank = config.find({"kv_lora_rank"})) {
    const bool has_rope = config.value("qk_rope_head_dim") != "0";
    const int values = *rank + (has_rope ? config.require({"qk_rope_head_dim"}) : 0);
    return {kConfigShapeName, layers, 1, 1, kElementBytes * values, kDeepSeekV3.page_size};
  }

  const int queries = config.require({"num_attention_heads", "n_head", "n_heads"});
  const int heads = kv_heads(config).value_or(queries);
  if (std::max(heads, tp) % std::min(heads, tp) != 0) {
    throw std::invalid_argument(
        fmt::format("--tp {} cannot share out {} KV heads evenly", tp, heads));
  }
  std::optional<int> values = config.find({"head_dim", "kv_channels"});
  if (!values) {
    const int width = config.require({"hidden_size", "n_embd", "d_model"});
    if (width % queries != 0) {
      throw std::invalid_argument(fmt::format(
          "\"head_dim\" is missing, and {} heads do not divide a width of {}", queries, width));
    }
    values = width / queries;
  }
  if (config.find({"v_head_dim"}).value_or(*values) != *values)
    throw std::invalid_argument(
        "\"v_head_dim\" is not the size of K's heads; the benchmark's K and V are alike");
  return {kConfigShapeName,  layers, 2, std::max(heads / tp, 1), kElementBytes * *values,
          kLlama8b.page_size};
}

}  // namespace

Shape read_config(const std::string& path, int tp) {
  constexpr std::streamsize kMostBytes = 4 << 20;
  std::ifstream file(path, std::ios::binary);
  std::string text(kMostBytes, '\0');
  file.read(text.data(), kMostBytes);
  if (!file.is_open() || file.bad()) {
    throw std::system_error(errno, std::generic_category(), "cannot read " + quote(path));
  }
  text.resize(file.gcount());
  // Python writes this for a limit that there is not, though JSON has no such number.
  for (size_t at = 0; (at = text.find("Infinity", at)) != std::string::npos;)
    text.replace(at, 8, "0       ");
  try {
    if (file.gcount() == kMostBytes) throw std::invalid_argument("it is longer than 4 MiB");
    const Shape shape = shape_of(ModelConfig(text), tp);
    if (shape.head_bytes % sizeof(uint64_t) != 0) {
      throw std::invalid_argument(
          fmt::format("a head has {} values, but the benchmark's data needs a multiple of 4",
                      shape.head_bytes / kElementBytes));
    }
    return shape;
  } catch (const std::invalid_argument& error) {
    throw std::runtime_error(fmt::format("{}: {}", quote(path), error.what()));
  }
}

std::string describe(const Shape& shape) {
  return fmt::format("{}: {} layers of {}, {} x {} bytes each; {} bytes a token", shape.name,
                     shape.layers, shape.parts == 1 ? "a latent" : "K and V", shape.heads,
                     shape.head_bytes, shape.token_bytes());
}

}  // namespace kvferry::bench
