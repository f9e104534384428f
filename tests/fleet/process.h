#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kvferry/options.h"

namespace kvferry::test {

using Clock = std::chrono::steady_clock;

inline Clock::time_point in(Seconds duration) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(duration);
}

void pause_for(Seconds duration);

/// Throws std::system_error, with errno, if `result` is negative.
int checked(int64_t result, const char* doing);

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }

 private:
  int number_;
};

/// A loopback port that is ours while this lasts, whether or not a server listens on it. A server
/// that restarts finds it free, and nobody who dials it meanwhile reaches a stranger.
class ReservedPort {
 public:
  ReservedPort();
  uint16_t number() const { return number_; }
  std::string address() const { return "127.0.0.1:" + std::to_string(number_); }

 private:
  Descriptor socket_;
  uint16_t number_ = 0;
};

struct Launch {
  /// The first is looked for on PATH, unless it has a slash.
  std::vector<std::string> arguments;
  /// Added to this process's, as name and value.
  std::vector<std::pair<std::string, std::string>> environment = {};
  // Descriptors; where negative, this process's are inherited.
  int input = -1;
  int output = -1;
  int errors = -1;
  int network_namespace = -1;
};

struct Usage {
  int64_t resident_kib = 0;
  int64_t threads = 0;
  int64_t descriptors = 0;
  Seconds cpu_time{};
};

/// Under these sanitizers, a process's resident memory says nothing about leaks.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kKeepsFreedMemory = true;
#else
inline constexpr bool kKeepsFreedMemory = false;
#endif

Usage usage_of(pid_t process);

/// A program that was built into the same folder as this one.
std::string sibling_program(const std::string& name);

/// A child. It is killed when this object goes, or when the thread that made it ends.
class Process {
 public:
  explicit Process(const Launch& launch);
  ~Process() { kill(); }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  pid_t id() const { return id_; }
  Usage usage() const { return usage_of(id_); }

  void signal(int number) const;
  // These return once it has happened.
  void kill();
  void freeze();
  void thaw() const;

  /// The exit status, or 128 plus the signal that ended it; nothing if it is still running.
  std::optional<int> wait(Seconds patience);

 private:
  void collect(int options);

  pid_t id_ = 0;
  std::optional<int> status_;
};

}  // namespace kvferry::test
