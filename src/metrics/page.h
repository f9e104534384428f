#pragma once

#include <string>
#include <string_view>

namespace kvferry::metrics {

/// Writes Prometheus's text format. Every name gets the prefix "kvferry_".
class Page {
 public:
  /// Begins a family. One whose name ends in "_total" is a counter, and any other a gauge.
  Page& family(std::string_view name, std::string_view help);
  Page& value(double number);
  /// `text` may be a user's.
  Page& value(std::string_view label, std::string_view text, double number);

  const std::string& text() const { return text_; }

 private:
  std::string name_;
  std::string text_;
};

}  // namespace kvferry::metrics
