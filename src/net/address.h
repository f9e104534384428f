#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kvferry::net {

/// A network interface of this machine.
struct Interface {
  std::string name = "lo";
  bool loopback = true;
};

struct Address {
  std::string host;
  uint16_t port = 0;

  /// Reads `host:port` or `[v6]:port`. Throws std::invalid_argument, calling the text `what`.
  static Address parse(std::string_view text, std::string_view what);
  /// Reads one or more, with commas between.
  static std::vector<Address> parse_list(std::string_view text, std::string_view what);
  std::string to_string() const;

  /// The same with its host as a number, which may take a DNS query. Throws std::invalid_argument.
  Address resolved() const { return all_resolved().front(); }
  std::vector<Address> all_resolved() const;

  /// Whether this is a name, and `listening` the wildcard that was taken in its place.
  bool stands_for(const Address& listening) const {
    return listening.is_wildcard() && !is_wildcard();
  }

  // These need a numeric host.
  bool is_loopback() const;
  bool is_wildcard() const;
  /// The network interface that has this address; none for a wildcard. Throws std::invalid_argument
  /// if no interface has it.
  std::optional<Interface> interface() const;
};

}  // namespace kvferry::net
