#include "transport/transports.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/log.h"
#include "base/text.h"

namespace kvferry::transport {
namespace {

constexpr std::array kMakers{make_ucx_transport, make_mapped_transport, make_nccl_transport};
static_assert(kMakers.size() == kTransportNames.size());

std::vector<uint8_t> numbers_of(std::string_view setting) {
  const auto number = [](std::string_view name) {
    return static_cast<uint8_t>(std::ranges::find(kTransportNames, name) - kTransportNames.begin());
  };
  if (setting == "auto") return {number("mapped"), number("ucx")};
  if (number(setting) == kTransportNames.size()) return {};
  return {number(setting)};
}

}  // namespace

Transports Transports::start(const NodeResources& node) {
  const std::string& setting = node.hello.transport;
  Transports transports;
  transports.reasons.fill(
      fmt::format("{} was started with transport=\"{}\"", node.hello.shard.name(), setting));
  for (const uint8_t number : numbers_of(setting)) {
    try {
      transports.usable.at(number) = kMakers.at(number)(node);
    } catch (const std::runtime_error& error) {
      const std::string complaint =
          fmt::format("transport \"{}\" cannot work: {}", kTransportNames.at(number), error.what());
      if (setting != "auto") throw std::runtime_error(complaint);
      log::warn("{}", complaint);
      transports.reasons.at(number) = error.what();
    }
  }
  return transports;
}

std::vector<uint8_t> agree_on_transports(const core::Hello& sender, const core::Hello& receiver) {
  const std::vector<uint8_t> offered = numbers_of(sender.transport);
  std::vector<uint8_t> common = numbers_of(receiver.transport);
  std::erase_if(common, [&](uint8_t number) { return std::ranges::count(offered, number) == 0; });
  if (!common.empty()) return common;
  throw TransferError(
      ErrorCode::kMismatch,
      fmt::format("transport differs: {} uses {}, {} uses {}; start both with the same",
                  sender.shard.name(), quote(sender.transport), receiver.shard.name(),
                  quote(receiver.transport)));
}

}  // namespace kvferry::transport
