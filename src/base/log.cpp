#include "base/log.h"

#include <pthread.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>

#include "base/text.h"

namespace kvferry::log {
namespace {

// The sink is never destroyed at exit, when engine threads may still log.
std::mutex sink_mutex;
LogSink* sink = nullptr;
/// The sink's least level, or -1 without one.
std::atomic<int> sink_level = -1;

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

bool enabled(Level level) {
  const int least = sink_level.load(std::memory_order_relaxed);
  return least >= 0 ? static_cast<int>(level) >= least : logger().should_log(translate(level));
}

void write(Level level, std::string_view line) {
  const std::string text = printable(line);
  if (sink_level >= 0) {
    const std::lock_guard lock(sink_mutex);
    try {
      if (sink != nullptr) return (*sink)(level, text);
    } catch (...) {
      return;  // there is nowhere left to say so
    }
  }
  logger().log(translate(level), text);
}

}  // namespace kvferry::log

void kvferry::set_log_sink(LogSink sink, LogLevel least) {
  // A forked child lacks the thread that may have been in the sink.
  [[maybe_unused]] static const int kRegistered =
      pthread_atfork(nullptr, nullptr, [] { std::construct_at(&log::sink_mutex); });
  std::unique_ptr<LogSink> other = sink ? std::make_unique<LogSink>(std::move(sink)) : nullptr;
  const std::lock_guard lock(log::sink_mutex);
  log::sink_level = other ? static_cast<int>(least) : -1;
  other.reset(std::exchange(log::sink, other.release()));
}
