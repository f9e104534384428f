#include "cli/progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include "cli/output.h"

namespace kvferry::cli {
namespace {

constexpr const char* kEraseLine = "\r\x1b[K";

}  // namespace

ProgressBar::ProgressBar(int64_t total, std::string unit)
    : total_(total), unit_(std::move(unit)), terminal_(isatty(STDERR_FILENO) != 0) {
  if (terminal_) write(stderr, line());
}

ProgressBar::~ProgressBar() {
  if (terminal_) std::fputs(kEraseLine, stderr);
}

void ProgressBar::advance(int64_t count) {
  const int64_t tenths = done_ * 10 / total_;
  done_ += count;
  if (terminal_) {
    write(stderr, kEraseLine + line());
  } else if (done_ * 10 / total_ > tenths) {
    write(stderr, line() + '\n');
  }
}

std::string ProgressBar::line() const {
  constexpr int64_t kWidth = 30;
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
  return fmt::format("  [{:.<{}}] {}/{} {}, {:.0f} s", std::string(done_ * kWidth / total_, '#'),
                     kWidth, done_, total_, unit_, elapsed.count());
}

}  // namespace kvferry::cli
