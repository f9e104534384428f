#pragma once

#include <fmt/core.h>

#include <string_view>

#include "kvferry/log.h"

namespace kvferry::log {

using Level = LogLevel;

/// Without a sink, the level is KVFERRY_LOG's: debug, info, warn (the default), error or off.
bool enabled(Level level);

/// One line, to the sink or to standard error. Users' text in it is made printable.
void write(Level level, std::string_view line);

template <typename... Args>
void at(Level level, fmt::format_string<Args...> format, Args&&... args) {
  if (enabled(level)) write(level, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  at(Level::kDebug, format, std::forward<Args>(args)...);
}

template <typename... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  at(Level::kInfo, format, std::forward<Args>(args)...);
}

template <typename... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  at(Level::kWarn, format, std::forward<Args>(args)...);
}

}  // namespace kvferry::log
