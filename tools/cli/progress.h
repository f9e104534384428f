#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace kvferry::cli {

/// On standard error. A terminal gets one line that is redrawn, and erased at the end; a log gets a
/// plain line for each tenth of the work.
class ProgressBar {
 public:
  ProgressBar(int64_t total, std::string unit);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void advance(int64_t count);

 private:
  std::string line() const;

  int64_t total_;
  std::string unit_;
  bool terminal_;
  int64_t done_ = 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace kvferry::cli
