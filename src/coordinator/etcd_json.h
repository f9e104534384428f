#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "coordinator/etcd.h"

// Values as etcd's JSON gateway writes them. The readers throw EtcdError.

namespace kvferry::coordinator::etcd_json {

std::string base64(const std::string& text);
std::string from_base64(const std::string& coded);

/// The value at a JSON pointer in an answer, which is empty where only what holds it is there.
std::optional<std::string> value_at(std::string_view body, const char* pointer);
/// The gateway writes 64-bit numbers as strings, and leaves out those that are 0.
int64_t number_of(const std::optional<std::string>& value);

}  // namespace kvferry::coordinator::etcd_json
