#include "bench/sections.h"

#include <algorithm>
#include <memory>

#include "base/text.h"
#include "bench/config.h"
#include "bench/pool.h"
#include "cli/commands.h"
#include "cli/json.h"
#include "cli/output.h"

namespace kvferry::cli {
namespace {

std::vector<bench::Section> chosen_sections(const bench::Settings& settings) {
  if (settings.trace) return {bench::kTraceSection};
  std::vector<bench::Section> sections;
  for (const bench::Section& section : bench::kSections) {
    if (settings.sections.empty() || std::ranges::count(settings.sections, section.name) > 0) {
      sections.push_back(section);
    }
  }
  return sections;
}

void save(const bench::Results& results, const std::optional<std::string>& path) {
  if (!path) return;
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path->c_str(), "we"),
                                                             std::fclose);
  if (!file) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + quote(*path));
  }
  write(file.get(), to_json(results) + '\n');
}

}  // namespace

void run_bench(const bench::Settings& settings) {
  // A file that will not do should not cost the sections that come before its own.
  if (!settings.data.empty()) bench::read_sample(settings.data);
  bench::Run run{settings, bench::Machine::probe(settings.device)};
  std::FILE* const table = settings.json ? stderr : stdout;
  bench::Results results(run.machine, table);
  if (settings.config) {
    run.settings.model = bench::read_config(*settings.config, settings.tp);
    write(table, bench::describe(*run.settings.model) + '\n');
  }
  save(results, settings.output);
  run.measure_idle_ceilings();
  for (const bench::Section& section : chosen_sections(settings)) {
    results.begin_section(section.name, section.title);
    results.attempt([&] { section.measure(run, results); });
    results.attempt([&] { run.fleet.withdraw(); });
    save(results, settings.output);
  }
  if (settings.json) write(stdout, to_json(results) + '\n');
  if (!results.errors().empty()) throw std::runtime_error(results.errors().front());
  if (!results.measurements().empty()) write(table, "\nEvery byte was verified.\n");
}

}  // namespace kvferry::cli
