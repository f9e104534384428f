#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <atomic>
#include <cstdlib>
#include <memory>

#include "base/log_sink.h"
#include "base/text.h"

namespace kvferry::log {
namespace {

std::atomic<Sink> redirected = nullptr;

spdlog::level::level_enum translate(Level level) {
  switch (level) {
    case Level::kDebug: return spdlog::level::debug;
    case Level::kInfo: return spdlog::level::info;
    case Level::kWarn: return spdlog::level::warn;
    case Level::kError: break;
  }
  return spdlog::level::err;
}

spdlog::logger* make_logger() {
  // Never destroyed: engine threads may still log while the process exits.
  auto* const logger =
      new spdlog::logger("kvferry", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("%Y-%m-%d %T.%e kvferry[%P] %l: %v");
  const char* const setting = std::getenv("KVFERRY_LOG");
  const std::string name = setting != nullptr && *setting != '\0' ? setting : "warn";
  const spdlog::level::level_enum level = spdlog::level::from_str(name);
  const bool known = level != spdlog::level::off || name == "off";
  logger->set_level(known ? level : spdlog::level::warn);
  if (!known) {
    logger->log(spdlog::level::warn,
                "KVFERRY_LOG=" + quote(name) + " is not debug, info, warn, error or off");
  }
  return logger;
}

spdlog::logger& logger() {
  static spdlog::logger* const instance = make_logger();
  return *instance;
}

}  // namespace

bool enabled(Level level) { return logger().should_log(translate(level)); }

void write(Level level, std::string_view line) {
  if (const Sink sink = redirected) return sink(level, printable(line));
  logger().log(translate(level), printable(line));
}

void redirect(Sink sink, Level least) {
  redirected = sink;
  logger().set_level(translate(least));
}

}  // namespace kvferry::log
