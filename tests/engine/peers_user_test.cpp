#include "net/peers_user.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include "engine/harness.h"
#include "engine/raw_socket.h"

namespace kvferry::test {
namespace {

net::Address own_end_of(const RawSocket& socket) {
  sockaddr_in name{};
  socklen_t length = sizeof name;
  EXPECT_EQ(getsockname(socket.descriptor(), reinterpret_cast<sockaddr*>(&name), &length), 0);
  return {"127.0.0.1", ntohs(name.sin_port)};
}

class PeersUser : public testing::TestWithParam<decltype(&net::find_peers_user)> {};

INSTANTIATE_TEST_SUITE_P(, PeersUser, testing::Values(net::ask_for_user, net::find_user_in_table),
                         [](const auto& step) { return step.index == 0 ? "Asked" : "FromTable"; });

TEST_P(PeersUser, IsKnownOnlyForAnEndThatSomeoneHolds) {
  const Coordinator listener;
  const net::Address server = net::Address::parse(listener.address(), "the coordinator");
  std::optional<RawSocket> socket(listener.address());
  const net::Address client = own_end_of(*socket);
  const std::optional<uid_t> user = GetParam()(server, client);
  if (!user && GetParam() == net::ask_for_user) GTEST_SKIP() << "this kernel has no sock_diag";
  EXPECT_EQ(user, geteuid());

  // A listener is no connection's end.
  EXPECT_EQ(GetParam()({"127.0.0.1", 1}, server), std::nullopt);
  socket.reset();
  EXPECT_EQ(GetParam()(server, client), std::nullopt);
}

}  // namespace
}  // namespace kvferry::test
