#include "bench/results.h"

#include <fmt/core.h>

#include "base/text.h"
#include "cli/output.h"

namespace kvferry::bench {
namespace {

constexpr std::string_view kRow = "  {:<26} {:<14} {:>4} {:>7}  {:<12} {:>11}  {:<28} {:>7}  {}";

/// About three significant digits.
std::string figure(double value, std::string_view unit) {
  const int decimals = value >= 100 ? 0 : value >= 10 ? 1 : value >= 1 ? 2 : 3;
  return fmt::format("{:.{}f} {}", value, decimals, unit);
}

std::string verdict(const Measurement& measurement) {
  if (!measurement.target) return "";
  const Measurement::Target& target = *measurement.target;
  return fmt::format("{} {} {}", target.kind == Measurement::Target::Kind::kAtLeast ? ">=" : "<=",
                     measurement.baseline ? fmt::format("{:.2f}", target.bound)
                                          : figure(target.bound, measurement.unit),
                     measurement.meets(target) ? "met" : "MISSED");
}

}  // namespace

Measurement Measurement::beside(const Baseline& other, std::optional<Target> goal) const {
  Measurement row = *this;
  row.baseline = other;
  row.target = goal;
  return row;
}

Measurement Measurement::beside(const Measurement& other, std::optional<Target> goal) const {
  return beside(Baseline{other.name, other.value}, goal);
}

Measurement Measurement::with(std::string new_name, double new_value, std::string_view new_unit,
                              std::optional<Target> goal) const {
  return {std::move(new_name), shape, page_size, tokens, path, new_value, new_unit, {}, goal};
}

std::optional<double> Measurement::ratio() const {
  if (!baseline) return std::nullopt;
  return value / baseline->value;
}

bool Measurement::meets(const Target& goal) const {
  const double judged = ratio().value_or(value);
  return goal.kind == Target::Kind::kAtLeast ? judged >= goal.bound : judged <= goal.bound;
}

Results::Results(Machine machine, std::FILE* table) : machine_(std::move(machine)), table_(table) {
  print(fmt::format("kvferry {} on {}", KVFERRY_VERSION, machine_.describe()));
}

void Results::begin_section(std::string_view name, std::string_view title) {
  section_ = name;
  print(fmt::format("\n{}: {}", name, title));
  print(fmt::format(kRow, "CASE", "SHAPE", "PAGE", "TOKENS", "PATH", "MEASURED", "BESIDE", "RATIO",
                    "TARGET"));
}

void Results::add(Measurement measurement) {
  measurement.section = section_;
  const Measurement& m = measurements_.emplace_back(std::move(measurement));
  const std::optional<double> ratio = m.ratio();
  print(fmt::format(kRow, m.name, m.shape, m.page_size, m.tokens, m.path, figure(m.value, m.unit),
                    m.baseline ? figure(m.baseline->value, m.unit) + " " + m.baseline->name : "",
                    ratio ? fmt::format("{:.3f}", *ratio) : "", verdict(m)));
}

void Results::skip(const std::string& reason) {
  skipped_.push_back(fmt::format("{}: {}", section_, reason));
  print("  skipped: " + printable(reason));
}

void Results::attempt(const std::function<void()>& part) {
  try {
    part();
  } catch (const std::exception& error) {
    errors_.push_back(fmt::format("{}: {}", section_, error.what()));
    print("  failed: " + printable(error.what()));
  }
}

void Results::print(const std::string& text) const {
  cli::write(table_, text.substr(0, text.find_last_not_of(' ') + 1) + '\n');
}

}  // namespace kvferry::bench
