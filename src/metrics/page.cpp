#include "metrics/page.h"

#include <fmt/core.h>

#include "base/text.h"

namespace kvferry::metrics {

Page& Page::family(std::string_view name, std::string_view help) {
  name_ = fmt::format("kvferry_{}", name);
  text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name_, help,
                       name.ends_with("_total") ? "counter" : "gauge");
  return *this;
}

Page& Page::value(double number) {
  text_ += fmt::format("{} {}\n", name_, number);
  return *this;
}

Page& Page::value(std::string_view label, std::string_view text, double number) {
  std::string escaped;
  for (const char letter : printable(text)) {
    if (letter == '"' || letter == '\\') escaped += '\\';
    escaped += letter;
  }
  text_ += fmt::format("{}{{{}=\"{}\"}} {}\n", name_, label, escaped, number);
  return *this;
}

}  // namespace kvferry::metrics
