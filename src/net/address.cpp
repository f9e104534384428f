#include "net/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>

#include "base/limits.h"
#include "base/require.h"
#include "base/text.h"

namespace kvferry::net {
namespace {

/// Empty for anything but IPv4 and IPv6.
std::string numeric_host(const sockaddr* address) {
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
    return "";
  const socklen_t length =
      address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> host{};
  const int error =
      getnameinfo(address, length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return error == 0 ? host.data() : "";
}

}  // namespace

Address Address::parse(std::string_view text, std::string_view what) {
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const std::string_view digits = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);

  uint16_t port = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), port);
  const bool plain = host.find_first_of(bracketed ? "[]/ " : "[]/ :") == std::string_view::npos &&
                     printable(host) == host && host.size() < kMaxNameBytes / 2;
  KVFERRY_REQUIRE(!host.empty() && plain && error == std::errc() && end == digits.end(),
                  "{} must be host:port or [v6]:port, not {}", what,
                  quote(text.substr(0, kMaxNameBytes)));
  return {std::string(host), port};
}

std::vector<Address> Address::parse_list(std::string_view text, std::string_view what) {
  std::vector<Address> addresses;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(',', start), text.size());
    start = std::min(text.find_first_not_of(' ', start), end);
    addresses.push_back(parse(text.substr(start, end - start), what));
    start = end + 1;
  }
  return addresses;
}

std::string Address::to_string() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

std::vector<Address> Address::all_resolved() const {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found);
  KVFERRY_REQUIRE(error == 0, "cannot resolve {}: {}", quote(host), gai_strerror(error));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, &freeaddrinfo);
  std::vector<Address> addresses;
  for (; found != nullptr; found = found->ai_next) {
    addresses.push_back({numeric_host(found->ai_addr), port});
  }
  return addresses;
}

bool Address::is_loopback() const { return host.starts_with("127.") || host == "::1"; }

bool Address::is_wildcard() const { return host == "0.0.0.0" || host == "::"; }

std::optional<Interface> Address::interface() const {
  if (is_wildcard()) return std::nullopt;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw std::runtime_error("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, &freeifaddrs);
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const bool loopback = (entry->ifa_flags & IFF_LOOPBACK) != 0;
    if ((loopback && is_loopback()) || numeric_host(entry->ifa_addr) == host) {
      const std::string name = entry->ifa_name;
      // "eth0:1" is a second address of eth0.
      return Interface{name.substr(0, name.find(':')), is_loopback()};
    }
  }
  throw std::invalid_argument(fmt::format(
      "cannot listen on {}: no interface of this machine has that address", to_string()));
}

}  // namespace kvferry::net
