#include "coordinator/etcd_json.h"

#include <nlohmann/json.hpp>
#include <openssl/evp.h>

#include <algorithm>

#include "base/text.h"

namespace kvferry::coordinator::etcd_json {
namespace {

using nlohmann::json;

constexpr size_t kMaxQuotedBytes = 200;

}  // namespace

std::string base64(const std::string& text) {
  std::string coded((text.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(coded.data()),
                  reinterpret_cast<const unsigned char*>(text.data()),
                  static_cast<int>(text.size()));
  return coded;
}

std::string from_base64(const std::string& coded) {
  std::string text(coded.size(), '\0');
  const int bytes = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                                    reinterpret_cast<const unsigned char*>(coded.data()),
                                    static_cast<int>(coded.size()));
  text.resize(std::max<ptrdiff_t>(bytes - std::ranges::count(coded, '='), 0));
  return text;
}

// Every answer of etcd's has a header, and that of a streaming call is wrapped in "result".
std::optional<std::string> value_at(std::string_view body, const char* pointer) {
  const json::json_pointer place(pointer);
  try {
    const json whole = json::parse(body);
    const json answer = whole.value("result", whole);
    answer.at("header");
    if (place.empty() || !answer.contains(place.parent_pointer())) return std::nullopt;
    return answer.value(place, "");
  } catch (const std::exception&) {
    throw EtcdError("it answered " + quote(body.substr(0, kMaxQuotedBytes)));
  }
}

int64_t number_of(const std::optional<std::string>& value) {
  try {
    return value.value_or("").empty() ? 0 : std::stoll(*value);
  } catch (const std::logic_error&) {
    throw EtcdError(quote(value->substr(0, kMaxQuotedBytes)) + " in its answer is no number");
  }
}

}  // namespace kvferry::coordinator::etcd_json
