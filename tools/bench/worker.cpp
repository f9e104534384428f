// The process that plays one rank for `kvferry demo` and `kvferry bench`.

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <memory>
#include <system_error>

#include "bench/channel.h"
#include "bench/machine.h"
#include "bench/players/player.h"
#include "cli/commands.h"
#include "cli/json.h"

namespace kvferry::bench {
namespace {

std::unique_ptr<Player> make_player(const Assignment& assignment) {
  const Carrier carrier = assignment.scenario.carrier;
  if (carrier == Carrier::kEngine) return make_engine_player(assignment);
  if (carrier == Carrier::kNcclBuffer) return make_nccl_player(assignment);
  if (carrier == Carrier::kSockets) return make_sockets_player(assignment);
  return make_ucx_player(assignment);
}

Reply obey(const Order& order, std::unique_ptr<Player>& player) {
  if (!player && order.verb != Order::Verb::kJoin) return {.error = "it has no scenario"};
  Reply reply;
  switch (order.verb) {
    case Order::Verb::kJoin:
      player = make_player(order.assignment);
      reply.ready_s = now_s() - player->allocated_s();
      reply.greeting = player->greeting();
      break;
    case Order::Verb::kMeet: player->meet(order.greeting); break;
    case Order::Verb::kLoad: player->load(order.batch, order.first_request); break;
    case Order::Verb::kRun: {
      const double before_s = cpu_s();
      reply = player->run(order.start_s);
      reply.cpu_s = cpu_s() - before_s;
      reply.peak_host_bytes = peak_resident_bytes();
      break;
    }
    case Order::Verb::kVerify: player->verify(); break;
    case Order::Verb::kLeave: player.reset(); break;
  }
  return reply;
}

}  // namespace
}  // namespace kvferry::bench

namespace kvferry::cli {

void run_worker() {
  // A parent that died before this call has closed the socket, which ends the loop below.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || prctl(PR_SET_NAME, "kvferry worker") != 0) {
    throw std::system_error(errno, std::generic_category(), "prctl");
  }
  bench::Channel parent(STDIN_FILENO);
  std::unique_ptr<bench::Player> player;
  while (const auto line = parent.read_line()) {
    bench::Reply reply;
    try {
      reply = bench::obey(parse_order(*line), player);
    } catch (const std::exception& error) {
      reply.error = error.what();
    }
    parent.write_line(to_json(reply));
  }
}

}  // namespace kvferry::cli
