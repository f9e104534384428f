#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "metrics/histogram.h"

namespace kvferry::metrics {

/// Names with their values, which may be a user's text.
using Labels = std::vector<std::pair<std::string_view, std::string_view>>;

/// Writes Prometheus's text format. Every name gets the prefix "kvferry_".
class Page {
 public:
  /// Begins a family. One whose name ends in "_total" is a counter, in "_seconds" a histogram, and
  /// any other a gauge.
  Page& family(std::string_view name, std::string_view help);
  Page& value(double number) { return value(Labels(), number); }
  Page& value(std::string_view label, std::string_view text, double number) {
    return value({{label, text}}, number);
  }
  Page& value(const Labels& labels, double number) { return line("", labels, number); }
  Page& value(const Labels& labels, const Histogram& histogram);

  /// The two families for ends of transfers. `counts` is by ErrorCode, and has those done at 0.
  void outcomes(const std::string& prefix, std::span<const int64_t> counts);

  const std::string& text() const { return text_; }

 private:
  Page& line(std::string_view suffix, const Labels& labels, double number);

  std::string name_;
  std::string text_;
};

}  // namespace kvferry::metrics
