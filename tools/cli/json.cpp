#include "cli/json.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "base/text.h"

namespace kvferry {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Device, cuda_index)

namespace bench {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Shape, layers, parts, heads, head_bytes, page_size)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Side, page_size, shuffled, heads_first, tp, pp, expandable, cp,
                                   run_pages, values, on_host)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tuning, transport, tcp_only, tls, staging_bytes, max_sms,
                                   checksum, compression, timeout_s)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Scenario, shape, device, pool_slots, prefill, decode, tuning,
                                   carrier, data)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Batch, tokens, in_flight, prefill_s, late_s, interval_s,
                                   decode_s, step, last_late_s, names_sender)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Assignment, scenario, coordinator, sends, rank, token)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Order, verb, assignment, greeting, batch, first_request, start_s)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Timing, called_s, returned_s, done_s)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Reply, error, greeting, ready_s, timings, path, wire_bytes,
                                   decode_step_s, peak_host_bytes, cpu_s)

void to_json(nlohmann::json& json, const Measurement& row) {
  json = {{"section", row.section}, {"case", row.name}, {"shape", row.shape},
          {"tokens", row.tokens},   {"path", row.path}, {"page_size", row.page_size},
          {"value", row.value},     {"unit", row.unit}};
  if (row.baseline) {
    json["baseline"] = {{"name", row.baseline->name}, {"value", row.baseline->value}};
  }
  if (const auto ratio = row.ratio()) json["ratio"] = *ratio;
  if (row.target) {
    const bool at_least = row.target->kind == Measurement::Target::Kind::kAtLeast;
    json["target"] = {{at_least ? "at_least" : "at_most", row.target->bound},
                      {"met", row.meets(*row.target)}};
  }
}

}  // namespace bench

namespace link {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Agenda, transports, seconds, timeout_s, pool_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Introduction, host, hardware, host_bytes, gpu_bytes, agenda)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Outcome, error, wrong_bytes, path, seconds)

void to_json(nlohmann::json& json, const Finding& finding) {
  json = {{"transport", finding.transport},
          {"encrypt", finding.encrypt},
          {"memory", finding.on_gpu ? "gpu" : "host"},
          {"direction", finding.sends ? "send" : "receive"}};
  if (finding.works()) {
    json["path"] = finding.outcome.path;
    json["bytes_per_s"] = finding.bytes_per_s;
    json["latency_s"] = finding.latency_s;
  } else {
    json["error"] = finding.outcome.error;
  }
}

}  // namespace link

namespace core {

void to_json(nlohmann::json& json, const NodeStatus& node) {
  json = {{"id", to_hex(node.id)},
          {"role", core::to_string(node.role)},
          {"name", node.name},
          {"model", node.model},
          {"address", node.address},
          {"pending_claims", node.pending_claims},
          {"held_pages", node.held_pages},
          {"host", node.host},
          {"state", node.draining ? "draining" : "ready"}};
}

void to_json(nlohmann::json& json, const AbsentStatus& node) {
  json = {{"state", node.refused ? "refused" : "lost"},
          {"name", node.name},
          {"host", node.host},
          {"reason", node.reason},
          {"age_s", node.age_s}};
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PairStatus, sender, receiver, done, failed, cancelled, reports,
                                   payload_bytes, waiting_s, moving_s, last_error)

void to_json(nlohmann::json& json, const ClaimStatus& claim) {
  json = {{"node", to_hex(claim.node)},
          {"node_name", claim.node_name},
          {"role", core::to_string(claim.role)},
          {"state", claim.state},
          {"pages", nlohmann::json::object()}};
  for (const PageList& list : claim.pages) json["pages"][list.group] = list.pages;
}

void to_json(nlohmann::json& json, const RequestStatus& request) {
  json = {{"id", request.id},
          {"state", request.state},
          {"error", request.error},
          {"age_s", request.age_s},
          {"claims", request.claims}};
}

}  // namespace core

namespace cli {
namespace {

constexpr int kOneLine = -1;

std::string dump(const nlohmann::json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

}  // namespace

std::string to_json(const core::Status& status) {
  nlohmann::json total = status.total;
  for (const char* const key : {"sender", "receiver", "last_error"}) total.erase(key);
  return dump({{"nodes", status.nodes},
               {"absent", status.absent},
               {"window_s", status.window_s},
               {"total", total},
               {"pairs", status.pairs},
               {"omitted_pairs", status.omitted_pairs},
               {"pending_requests", status.pending_requests},
               {"requests", status.requests},
               {"omitted_requests", status.omitted_requests}},
              kOneLine);
}

std::string to_json(const bench::Results& results) {
  const bench::Machine& machine = results.machine();
  nlohmann::json hardware = {{"cpu", machine.cpu}, {"cores", machine.cores}, {"gpu", nullptr}};
  if (machine.device.is_cuda()) hardware["gpu"] = machine.gpu;
  return dump({{"version", KVFERRY_VERSION},
               {"hardware", hardware},
               {"measurements", results.measurements()},
               {"skipped", results.skipped()},
               {"errors", results.errors()}},
              2);
}

std::string to_json(const link::Summary& summary) {
  nlohmann::json json = {{"version", KVFERRY_VERSION}, {"results", summary.findings}};
  for (const auto& [key, side] : {std::pair("here", &summary.here), {"there", &summary.there}}) {
    if (!side->hardware.empty()) json[key] = {{"host", side->host}, {"hardware", side->hardware}};
  }
  if (!summary.error.empty()) json["error"] = summary.error;
  return dump(json, 2);
}

std::string to_json(const bench::Order& order) { return dump(order, kOneLine); }
std::string to_json(const bench::Reply& reply) { return dump(reply, kOneLine); }
std::string to_json(const link::Introduction& introduction) { return dump(introduction, kOneLine); }
std::string to_json(const link::Outcome& outcome) { return dump(outcome, kOneLine); }

bench::Order parse_order(std::string_view text) {
  return nlohmann::json::parse(text).get<bench::Order>();
}

bench::Reply parse_reply(std::string_view text) {
  return nlohmann::json::parse(text).get<bench::Reply>();
}

link::Introduction parse_introduction(std::string_view text) {
  return nlohmann::json::parse(text).get<link::Introduction>();
}

link::Outcome parse_outcome(std::string_view text) {
  return nlohmann::json::parse(text).get<link::Outcome>();
}

std::map<std::string, std::string> parse_members(std::string_view text) {
  // Writing a member out recurses.
  const auto shallow = [](int depth, auto /*event*/, const nlohmann::json& /*value*/) {
    if (depth > 100) throw std::invalid_argument("it is nested too deeply");
    return true;
  };
  nlohmann::json json;
  try {
    json = nlohmann::json::parse(text, shallow);
  } catch (const nlohmann::json::parse_error& error) {
    const auto line = std::ranges::count(text.substr(0, error.byte - 1), '\n') + 1;
    throw std::invalid_argument("invalid JSON in UTF-8 on line " + std::to_string(line));
  } catch (const nlohmann::json::out_of_range&) {
    throw std::invalid_argument("a number is too large");
  }
  std::map<std::string, std::string> members;
  for (const auto& [key, value] : json.items()) {
    if (!value.is_null()) members[key] = dump(value, kOneLine);
  }
  return members;
}

int64_t parse_count(std::string_view object, const std::string& key, int64_t limit) {
  const std::string expected = "; expected one object a line, such as {\"" + key + "\": 512}";
  nlohmann::json json;
  try {
    json = nlohmann::json::parse(object);
  } catch (const nlohmann::json::parse_error& error) {
    throw std::invalid_argument("invalid JSON in UTF-8 at column " + std::to_string(error.byte) +
                                expected);
  } catch (const nlohmann::json::out_of_range&) {
    throw std::invalid_argument("a number is too large");
  }
  if (!json.is_object()) {
    throw std::invalid_argument(std::string("found a JSON ") + json.type_name() + expected);
  }
  const auto value = json.find(key);
  if (value == json.end()) throw std::invalid_argument(quote(key) + " is missing");
  const double count = value->is_number() ? value->get<double>() : 0;
  if (count < 1 || count > static_cast<double>(limit) || count != std::floor(count)) {
    const std::string found =
        value->is_number() ? value->dump() : std::string("a JSON ") + value->type_name();
    throw std::invalid_argument(quote(key) + " must be a whole number from 1 to " +
                                std::to_string(limit) + ", not " + found);
  }
  return static_cast<int64_t>(count);
}

}  // namespace cli
}  // namespace kvferry
