#include "net/peers_user.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstring>
#include <fstream>
#include <memory>
#include <mutex>
#include <sstream>

#include "base/fork.h"

namespace kvferry::net {
namespace {

/// With an IPv4 address mapped into it.
in6_addr widened(const Address& end) {
  const std::string host = end.host.substr(0, end.host.find('%'));
  in6_addr wide{};
  inet_pton(AF_INET6, (host.find(':') == std::string::npos ? "::ffff:" + host : host).c_str(),
            &wide);
  return wide;
}

/// As /proc/net/tcp spells it, or tcp6. An IPv6 address has no spelling in the former.
std::string spell(const Address& end, bool v6) {
  const in6_addr wide = widened(end);
  std::string text;
  for (size_t word = v6 || !IN6_IS_ADDR_V4MAPPED(&wide) ? 0 : 3; word < 4; ++word) {
    text += fmt::format("{:08X}", wide.s6_addr32[word]);
  }
  return fmt::format("{}:{:04X}", text, end.port);
}

/// One of the kernel's tables of sockets, read after the call began. That takes milliseconds
/// however few there are, so callers that wait together share one reading.
std::shared_ptr<const std::string> read_sockets(bool v6) {
  struct Reading {
    std::mutex mutex;
    std::chrono::steady_clock::time_point began;
    std::shared_ptr<const std::string> text;
  };
  static std::array<Reading, 2>* readings = nullptr;
  {
    const std::lock_guard lock(fork_mutex());
    if (readings == nullptr) {
      readings = new std::array<Reading, 2>;
      on_fork([] { std::construct_at(readings); });
    }
  }
  const auto called = std::chrono::steady_clock::now();
  Reading& reading = (*readings)[v6 ? 1 : 0];
  const std::lock_guard lock(reading.mutex);
  if (!reading.text || reading.began <= called) {
    reading.began = std::chrono::steady_clock::now();
    std::ostringstream text;
    text << std::ifstream(v6 ? "/proc/net/tcp6" : "/proc/net/tcp").rdbuf();
    reading.text = std::make_shared<const std::string>(std::move(text).str());
  }
  return reading.text;
}

}  // namespace

std::optional<uid_t> ask_for_user(const Address& own, const Address& theirs) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } question{{.nlmsg_len = sizeof question,
              .nlmsg_type = SOCK_DIAG_BY_FAMILY,
              .nlmsg_flags = NLM_F_REQUEST},
             {.sdiag_family = AF_INET6, .sdiag_protocol = IPPROTO_TCP}};
  inet_diag_sockid& id = question.body.id;
  id = {.idiag_sport = htons(theirs.port),
        .idiag_dport = htons(own.port),
        .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}};
  std::memcpy(id.idiag_src, widened(theirs).s6_addr, sizeof id.idiag_src);
  std::memcpy(id.idiag_dst, widened(own).s6_addr, sizeof id.idiag_dst);

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer{};
  const int kernel =
      socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
  if (kernel < 0) return std::nullopt;
  const bool answered = send(kernel, &question, sizeof question, 0) == sizeof question &&
                        recv(kernel, &answer, sizeof answer, 0) == sizeof answer;
  close(kernel);
  // Without such a connection it describes whatever listens on that port.
  if (!answered || answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY ||
      answer.body.id.idiag_dport != id.idiag_dport || answer.body.idiag_inode == 0) {
    return std::nullopt;
  }
  return answer.body.idiag_uid;
}

std::optional<uid_t> find_user_in_table(const Address& own, const Address& theirs) {
  // Twice, because the kernel may skip a line when another socket closes during the read.
  for (const bool v6 : {false, true, false, true}) {
    const std::string ends = fmt::format(" {} {} ", spell(theirs, v6), spell(own, v6));
    const std::shared_ptr<const std::string> table = read_sockets(v6);
    for (size_t at = table->find(ends); at != std::string::npos; at = table->find(ends, at + 1)) {
      std::istringstream fields(table->substr(at + ends.size(), table->find('\n', at) - at));
      std::string other;
      uid_t user = 0;
      uint64_t inode = 0;
      fields >> other >> other >> other >> other >> user >> other >> inode;
      if (inode != 0) return user;  // a socket that nobody holds reads as root's
    }
  }
  return std::nullopt;
}

std::optional<uid_t> find_peers_user(const Address& own, const Address& theirs) {
  const std::optional<uid_t> user = ask_for_user(own, theirs);
  return user ? user : find_user_in_table(own, theirs);
}

}  // namespace kvferry::net
