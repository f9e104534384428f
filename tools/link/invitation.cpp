#include "link/invitation.h"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <memory>
#include <vector>

#include "base/text.h"
#include "net/token.h"

namespace kvferry::link {
namespace {

std::string shell_word(const std::string& word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("-_./:").find(c) != std::string_view::npos;
  };
  if (std::ranges::all_of(word, plain)) return word;
  std::string quoted = "'";
  for (const char c : printable(word)) quoted += c == '\'' ? R"('\'')" : std::string(1, c);
  return quoted + "'";
}

/// Those that another machine could dial, or failing that, loopback.
std::vector<std::string> own_hosts() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw std::runtime_error("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, &freeifaddrs);
  std::vector<std::string> hosts;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    std::array<char, NI_MAXHOST> host{};
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP ||
        getnameinfo(entry->ifa_addr, sizeof(sockaddr_in6), host.data(), host.size(), nullptr, 0,
                    NI_NUMERICHOST) != 0) {
      continue;
    }
    if (!std::string_view(host.data()).starts_with("fe80:")) hosts.emplace_back(host.data());
  }
  if (hosts.empty()) hosts.emplace_back("127.0.0.1");
  return hosts;
}

}  // namespace

std::string invitation(const Meeting& meeting, const net::Address& address,
                       const std::string& token_file) {
  const uint16_t port = meeting.address.port;
  const std::vector hosts = address.is_wildcard() ? own_hosts() : std::vector{address.host};
  std::string text = fmt::format(
      "Listening on {}. On the other machine, {}run{}:\n\n",
      port == 0 ? "free TCP ports" : fmt::format("TCP ports {} to {}", port, port + kPorts - 1),
      net::find_key(meeting.token, meeting.insecure, meeting.token_file).tls
          ? "with the same token, "
          : "",
      hosts.size() > 1 ? " the one for the network to test" : "");
  for (const std::string& host : hosts) {
    text += fmt::format("  kvferry link --connect {}{}{}\n",
                        shell_word(net::Address{host, address.port}.to_string()),
                        token_file.empty() ? "" : " --token-file " + shell_word(token_file),
                        meeting.insecure ? " --insecure" : "");
  }
  return text + '\n';
}

}  // namespace kvferry::link
