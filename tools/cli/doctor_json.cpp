#include <nlohmann/json.hpp>

#include "cli/doctor.h"

namespace kvferry::cli {

std::string to_json(const std::vector<Finding>& findings) {
  nlohmann::json list = nlohmann::json::array();
  for (const Finding& finding : findings) {
    list.push_back({{"topic", finding.topic},
                    {"verdict", to_string(finding.verdict)},
                    {"text", finding.text},
                    {"advice", finding.advice}});
  }
  return nlohmann::json{{"version", KVFERRY_VERSION}, {"findings", list}}.dump(
      2, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

}  // namespace kvferry::cli
