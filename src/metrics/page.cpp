#include "metrics/page.h"

#include <fmt/core.h>

#include "base/text.h"
#include "kvferry/error.h"

namespace kvferry::metrics {

Page& Page::family(std::string_view name, std::string_view help) {
  name_ = fmt::format("kvferry_{}", name);
  const char* const type = name.ends_with("_total")     ? "counter"
                           : name.ends_with("_seconds") ? "histogram"
                                                        : "gauge";
  text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name_, help, type);
  return *this;
}

Page& Page::line(std::string_view suffix, const Labels& labels, double number) {
  text_.append(name_).append(suffix);
  for (char separator = '{'; const auto& [label, text] : labels) {
    text_ += fmt::format("{}{}=\"", std::exchange(separator, ','), label);
    for (const char letter : printable(text)) {
      if (letter == '"' || letter == '\\') text_ += '\\';
      text_ += letter;
    }
    text_ += '"';
  }
  text_ += fmt::format("{} {}\n", labels.empty() ? "" : "}", number);
  return *this;
}

Page& Page::value(const Labels& labels, const Histogram& histogram) {
  double count = 0;
  for (size_t index = 0; index < histogram.counts.size(); ++index) {
    const std::string bound =
        index < Histogram::kBoundsS.size() ? fmt::format("{}", Histogram::kBoundsS[index]) : "+Inf";
    Labels bounded = labels;
    bounded.emplace_back("le", bound);
    count += static_cast<double>(histogram.counts[index]);
    line("_bucket", bounded, count);
  }
  return line("_sum", labels, histogram.sum_s).line("_count", labels, count);
}

void Page::outcomes(const std::string& prefix, std::span<const int64_t> counts) {
  family(prefix + "transfers_done_total", "Transfers that ended as done, counted on each rank.")
      .value(static_cast<double>(counts[0]));
  family(prefix + "transfers_failed_total",
         "Transfers that ended otherwise, counted on each rank.");
  for (size_t code = 1; code < counts.size(); ++code)
    value("cause", to_string(static_cast<ErrorCode>(code)), static_cast<double>(counts[code]));
}

}  // namespace kvferry::metrics
