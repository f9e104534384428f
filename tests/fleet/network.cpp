#include "fleet/network.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <stdexcept>

namespace kvferry::test {
namespace {

Descriptor current_namespace() {
  return Descriptor(
      checked(open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC), "opening a namespace"));
}

void enter(const Descriptor& network) {
  checked(setns(network.get(), CLONE_NEWNET), "entering a namespace");
}

Descriptor make_namespace(const Descriptor& home) {
  checked(unshare(CLONE_NEWNET), "making a namespace");
  Descriptor made = current_namespace();
  enter(home);
  return made;
}

void run_ip(const Descriptor& network, const std::string& commands) {
  const Descriptor script(checked(memfd_create("ip", MFD_CLOEXEC), "making a script"));
  checked(pwrite(script.get(), commands.data(), commands.size(), 0), "writing a script");
  Process ip({.arguments = {"ip", "-batch", "-"},
              .input = script.get(),
              .network_namespace = network.get()});
  if (ip.wait(Seconds(30)) != 0) throw std::runtime_error("`ip` failed");
}

/// From the range that is set aside for benchmarks.
std::string number_of(int host) { return fmt::format("198.18.0.{}", host + 1); }

}  // namespace

Network::Network(int hosts, Kind kind) : ports_(hosts) {
  if (kind == Kind::kLoopback) return;
  try {
    build(hosts);
  } catch (const std::runtime_error& error) {
    hosts_.clear();
    fmt::print(stderr, "On loopback, with no partitions: {}\n", error.what());
  }
}

void Network::build(int hosts) {
  home_ = current_namespace();
  bridge_ = make_namespace(home_);
  std::string wiring = "link add name hub up type bridge\n";
  for (int host = 0; host < hosts; ++host) {
    hosts_.push_back(make_namespace(home_));
    wiring += fmt::format(
        "link add name port{} up master hub type veth peer name eth0 netns /proc/{}/fd/{}\n", host,
        getpid(), hosts_.back().get());
  }
  run_ip(bridge_, wiring);
  for (int host = 0; host < hosts; ++host) {
    run_ip(hosts_[host],
           fmt::format("address add {}/24 dev eth0\nlink set dev eth0 up\nlink set dev lo up\n",
                       number_of(host)));
  }
}

std::string Network::address(int host) const {
  // Below the ports that the kernel gives to outgoing connections.
  return has_namespaces() ? number_of(host) + ":7000" : ports_.at(host).address();
}

void Network::visit(int host, const std::function<void()>& call) const {
  if (!has_namespaces()) return call();
  enter(hosts_[host]);
  try {
    call();
  } catch (...) {
    enter(home_);
    throw;
  }
  enter(home_);
}

void Network::set_cut_off(int host, bool cut) const {
  run_ip(bridge_, fmt::format("link set dev port{} {}\n", host, cut ? "nomaster" : "master hub"));
}

void Network::set_isolated(int host, bool isolated) const {
  run_ip(bridge_, fmt::format("link set dev port{} type bridge_slave isolated {}\n", host,
                              isolated ? "on" : "off"));
}

}  // namespace kvferry::test
