#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "bench/orders.h"
#include "bench/results.h"
#include "core/protocol/status.h"
#include "link/messages.h"

// Every JSON form that the program reads or writes. The library is slow to compile, so its header
// stays out of this one.

namespace kvferry::cli {

/// In ASCII, so that users' text is safe on a terminal. Bytes that are not UTF-8 become U+FFFD.
std::string to_json(const core::Status& status);
std::string to_json(const bench::Results& results);
std::string to_json(const link::Summary& summary);

/// On one line.
std::string to_json(const bench::Order& order);
std::string to_json(const bench::Reply& reply);
std::string to_json(const link::Introduction& introduction);
std::string to_json(const link::Outcome& outcome);
bench::Order parse_order(std::string_view text);
bench::Reply parse_reply(std::string_view text);
link::Introduction parse_introduction(std::string_view text);
link::Outcome parse_outcome(std::string_view text);

/// The members of a JSON object or array that are not null, each as JSON. Throws
/// std::invalid_argument with what is wrong.
std::map<std::string, std::string> parse_members(std::string_view text);

/// The whole number from 1 to `limit` under `key` of a JSON object. Throws std::invalid_argument
/// with what is wrong.
int64_t parse_count(std::string_view object, const std::string& key, int64_t limit);

}  // namespace kvferry::cli
