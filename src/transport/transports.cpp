#include "transport/transports.h"

#include "base/log.h"
#include "base/require.h"
#include "base/text.h"

namespace kvferry::transport {

// Each is defined in the folder of its name.
TransportKind mapped_transport();
TransportKind ucx_transport();
TransportKind tcp_transport();
TransportKind nccl_transport();

std::vector<TransportKind> find_transports(const std::string& setting) {
  std::vector<TransportKind> kinds;
  std::string names;
  for (const TransportKind& kind :
       {mapped_transport(), ucx_transport(), tcp_transport(), nccl_transport()}) {
    if (setting == kind.name || (setting == "auto" && kind.automatic)) kinds.push_back(kind);
    names += quote(kind.name) + ", ";
  }
  KVFERRY_REQUIRE(!kinds.empty(), R"(transport must be {}or "auto", not {})", names,
                  quote(setting));
  return kinds;
}

Transports Transports::start(const std::vector<TransportKind>& kinds, const NodeResources& node) {
  Transports transports;
  for (const TransportKind& kind : kinds) {
    const std::string name(kind.name);
    try {
      transports.usable.emplace(name, kind.start(node));
    } catch (const std::runtime_error& error) {
      const std::string complaint =
          fmt::format("transport {} cannot work: {}", quote(name), error.what());
      if (kinds.size() == 1) throw std::runtime_error(complaint);
      log::warn("{}", complaint);
      transports.reasons[name] = error.what();
    }
  }
  return transports;
}

}  // namespace kvferry::transport
