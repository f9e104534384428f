#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bench/machine.h"

namespace kvferry::bench {

/// A figure, and the one from the same run that it is judged against.
struct Measurement {
  struct Baseline {
    std::string name;
    double value = 0;
  };
  /// A bound on the ratio to the baseline or, where there is none, on the value.
  struct Target {
    enum class Kind { kAtLeast, kAtMost };
    Kind kind = Kind::kAtLeast;
    double bound = 0;
  };

  std::string name;
  std::string_view shape;
  int page_size = 0;
  int64_t tokens = 0;
  std::string path;
  double value = 0;
  std::string_view unit;
  std::optional<Baseline> baseline = {};
  std::optional<Target> target = {};
  /// Set by Results.
  std::string_view section = {};

  /// This figure, judged against another of the same unit.
  Measurement beside(const Baseline& other, std::optional<Target> goal = {}) const;
  Measurement beside(const Measurement& other, std::optional<Target> goal = {}) const;
  /// Another figure of the same case, judged by itself.
  Measurement with(std::string new_name, double new_value, std::string_view new_unit,
                   std::optional<Target> goal = {}) const;

  std::optional<double> ratio() const;
  bool meets(const Target& goal) const;
};

inline Measurement::Target at_least(double bound) {
  return {Measurement::Target::Kind::kAtLeast, bound};
}
inline Measurement::Target at_most(double bound) {
  return {Measurement::Target::Kind::kAtMost, bound};
}

inline std::optional<Measurement::Target> only_if(bool applies, Measurement::Target target) {
  return applies ? std::optional(target) : std::nullopt;
}

/// Keeps a run's measurements and prints each as it comes, so that a later failure loses none.
class Results {
 public:
  Results(Machine machine, std::FILE* table);

  void begin_section(std::string_view name, std::string_view title);
  void add(Measurement measurement);
  void skip(const std::string& reason);

  /// Runs a part of the section, and records its failure in place of passing it on.
  void attempt(const std::function<void()>& part);

  const Machine& machine() const { return machine_; }
  const std::vector<Measurement>& measurements() const { return measurements_; }
  const std::vector<std::string>& skipped() const { return skipped_; }
  const std::vector<std::string>& errors() const { return errors_; }

 private:
  void print(const std::string& text) const;

  Machine machine_;
  std::FILE* table_;
  std::string_view section_;
  std::vector<Measurement> measurements_;
  std::vector<std::string> skipped_;
  std::vector<std::string> errors_;
};

}  // namespace kvferry::bench
