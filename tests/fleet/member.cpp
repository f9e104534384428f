#include "fleet/member.h"

#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>

namespace kvferry::test {

Member::Member(const Setup& setup, const Network& network, int host, const Path& path)
    : setup_(setup),
      launch_{.arguments = {sibling_program("fleet_member")},
              .network_namespace = network.namespace_of(host)},
      name_(setup.instance.str()) {
  if (setup.rank.tp_size > 1) name_ += fmt::format("/tp{}", setup.rank.tp_rank);
  if (setup.rank.cp_size > 1) name_ += fmt::format("/cp{}", setup.rank.cp_rank);
  setup_.listen = network.address(host);
  setup_.transport = path.transport;
  setup_.memory.device = path.device;
  if (path.transport == "nccl") {
    // NCCL takes two ranks on one GPU only if it believes them to be on two machines.
    launch_.environment.emplace_back("NCCL_HOSTID", name_);
    launch_.environment.emplace_back("NCCL_RAS_ENABLE", "0");
    if (!network.has_namespaces()) launch_.environment.emplace_back("NCCL_SOCKET_IFNAME", "lo");
  }
  start();
}

void Member::start() {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "making sockets");
  socket_ = Descriptor(ends[0]);
  const Descriptor far_end(launch_.input = ends[1]);
  process_.emplace(launch_);
  send_packet(socket(), setup_);
}

void Member::kill() {
  process_.reset();
  // Its last word may be that a check failed.
  while (const std::optional<Event> event = receive_packet<Event>(socket())) {
    if (event->kind == Event::Kind::kBroken) {
      throw std::runtime_error(name_ + ": " + event->text.str());
    }
  }
  socket_ = Descriptor();
  unclaimed_.clear();
}

void Member::close(Seconds drain) {
  tell({.kind = Command::Kind::kClose, .timeout = drain});
  const std::optional<int> status = process_->wait(drain + kPatience);
  kill();
  if (!status) throw std::runtime_error(name_ + " hangs in closing");
  if (status != 0)
    throw std::runtime_error(fmt::format("{} closed with status {}", name_, *status));
}

void Member::tell(const Command& command) const { send_packet(socket(), command); }

Event Member::read() {
  const std::optional<Event> event = receive_packet<Event>(socket());
  if (!event) {
    throw std::runtime_error(fmt::format("{} ended unasked, with status {}", name_,
                                         process_->wait(kPatience).value_or(-1)));
  }
  if (event->kind == Event::Kind::kBroken)
    throw std::runtime_error(name_ + ": " + event->text.str());
  return *event;
}

Event Member::await(Event::Kind kind, uint64_t request) {
  const auto matches = [&](const Event& event) {
    return event.kind == kind && event.request == request;
  };
  while (std::ranges::none_of(unclaimed_, matches)) {
    pollfd readable{socket(), POLLIN, 0};
    if (checked(poll(&readable, 1, static_cast<int>(kPatience.count() * 1000)), "waiting") == 0) {
      throw std::runtime_error(
          fmt::format("{} has said nothing for {:g} s", name_, kPatience.count()));
    }
    unclaimed_.push_back(read());
  }
  const auto found = std::ranges::find_if(unclaimed_, matches);
  const Event event = *found;
  unclaimed_.erase(found);
  return event;
}

Event Member::audit() {
  tell({Command::Kind::kAudit});
  return await(Event::Kind::kAudited);
}

bool eventually(const std::function<bool()>& condition, Seconds patience) {
  const Clock::time_point deadline = in(patience);
  while (!condition()) {
    if (Clock::now() > deadline) return false;
    usleep(5000);
  }
  return true;
}

}  // namespace kvferry::test
