#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "kvferry/export.h"

namespace kvferry {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarn, kError };

/// Takes one printable line without its newline, and never two at once. It runs on the thread that
/// logs, which may be a node's, so it must not wait, nor call kvferry. What it throws is ignored.
using LogSink = std::function<void(LogLevel level, std::string_view line)>;

/// From now on, the process's lines of level `least` and above go to `sink`. With an empty one they
/// go to standard error again, at the level in KVFERRY_LOG. Once this has returned, the sink before
/// is not running.
KVFERRY_API void set_log_sink(LogSink sink, LogLevel least = LogLevel::kWarn);

}  // namespace kvferry
