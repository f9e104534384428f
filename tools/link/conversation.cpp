#include "link/conversation.h"

#include <fmt/core.h>

#include <atomic>
#include <csignal>
#include <system_error>
#include <utility>

#include "base/require.h"
#include "bench/orders.h"
#include "bench/pool.h"

namespace kvferry::link {
namespace {

/// With the version in it, the engine keeps two versions apart and names both.
constexpr const char* kModel = "kvferry link " KVFERRY_VERSION;
constexpr int32_t kMessageSlot = 0;
constexpr int32_t kWatchSlot = 1;

std::atomic<int> stop_signal = 0;

std::string port_after(net::Address address, int offset) {
  KVFERRY_REQUIRE(address.port + kPorts - 1 <= UINT16_MAX,
                  "it takes {} ports in a row, for which {} is too high", kPorts, address.port);
  if (address.port != 0) address.port += offset;
  return address.to_string();
}

std::string explain_no_meeting(const TransferError& error, bool listens, Seconds patience) {
  switch (error.code()) {
    case ErrorCode::kTimeout:
      if (!listens) return fmt::format("no `kvferry link --listen` answered: {}", cause_of(error));
      return fmt::format("nobody came with this side's token and version within {:g} s",
                         patience.count());
    case ErrorCode::kMismatch:
      return fmt::format("the two sides run different versions of kvferry: {}", cause_of(error));
    case ErrorCode::kDuplicate: return "the other side is busy with another `kvferry link`";
    default: return fmt::format("the two sides cannot meet: {}", cause_of(error));
  }
}

}  // namespace

std::string cause_of(const std::exception& error) {
  constexpr std::string_view kEndOfId = "\": ";
  const std::string text = error.what();
  const size_t end = text.starts_with("request \"") ? text.find(kEndOfId) : std::string::npos;
  return end == std::string::npos ? text : text.substr(end + kEndOfId.size());
}

void catch_stop_signals() {
  struct sigaction action = {};
  action.sa_handler = [](int number) { stop_signal = number; };
  // A second one ends the process even if a library is stuck.
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  if (sigaction(SIGINT, &action, nullptr) != 0 || sigaction(SIGTERM, &action, nullptr) != 0) {
    throw std::system_error(errno, std::generic_category(), "sigaction");
  }
}

int caught_signal() { return stop_signal; }

Conversation::Conversation(Meeting meeting) : meeting_(std::move(meeting)) {
  KVFERRY_REQUIRE(
      !meeting_.advertise || meeting_.advertise->port == 0 || meeting_.address.port != 0,
      "--advertise names a port, so --listen needs a fixed one too");
  if (listens()) {
    coordinator_.emplace(CoordinatorOptions{.listen = port_after(meeting_.address, 0),
                                            .token = meeting_.token,
                                            .insecure = meeting_.insecure,
                                            .token_file = meeting_.token_file});
  }
  Options options = options_for(1);
  options.transport = "tcp";  // which needs no library, and no port but the node's own
  const bench::Pool pool(bench::kNarrow, {}, 0, kWatchSlot + 1, Device::host());
  node_.emplace(KvCache(pool.layout()), options);
}

net::Address Conversation::address() const {
  if (!listens()) return meeting_.address;
  const net::Address bound = net::Address::parse(coordinator_.value().address(), "listen");
  net::Address address = meeting_.advertise.value_or(bound);
  if (address.port == 0) address.port = bound.port;
  return address;
}

Options Conversation::options_for(int port_offset) const {
  Options options{.model = kModel,
                  .instance = listens() ? "listener" : "dialler",
                  .compression = "off",
                  .token = meeting_.token,
                  .insecure = meeting_.insecure,
                  .token_file = meeting_.token_file};
  if (listens()) {
    options.coordinator = coordinator_.value().address();
    options.listen = port_after(meeting_.address, port_offset);
    if (meeting_.advertise) options.advertise = port_after(*meeting_.advertise, port_offset);
  } else {
    options.coordinator = meeting_.address.to_string();
    if (!meeting_.address.resolved().is_loopback()) options.listen = "0.0.0.0:0";
  }
  return options;
}

std::string Conversation::meet(const std::string& message, Seconds patience) {
  constexpr Seconds kWholeRun = std::chrono::hours(24 * 7);
  try {
    // The dialling side receives first, so it is the one that opens the link.
    const std::string first = pass(listens(), message, patience);
    if (listens()) {
      watch_ = offered_watch_ = node_.value().open("watch", {.timeout = kWholeRun});
    } else {
      watch_ = node_.value().receive("watch", std::vector{kWatchSlot}, {.timeout = kWholeRun});
    }
    patience = kDefaultTimeout;
    return first + pass(!listens(), message, patience);
  } catch (const TransferError& error) {
    throw Abandoned(explain_no_meeting(error, listens(), patience));
  }
}

std::string Conversation::exchange(const std::string& message, Seconds timeout) {
  try {
    const std::string first = pass(listens(), message, timeout);
    return first + pass(!listens(), message, timeout);
  } catch (const TransferError& error) {
    throw Abandoned(fmt::format("lost the other side: {}", cause_of(error)));
  }
}

std::string Conversation::pass(bool speaks, const std::string& message, Seconds timeout) {
  const std::string id = std::to_string(next_request());
  const std::vector slots{kMessageSlot};
  if (speaks) {
    const Outgoing said = node_.value().send(id, slots, {.timeout = timeout, .payload = message});
    await(said);
    said.wait();
    return "";
  }
  const Incoming heard = node_.value().receive(id, slots, {.timeout = timeout});
  await(heard);
  heard.wait();
  return heard.payload().value_or("");
}

void Conversation::await(const Transfer& transfer, Seconds limit) const {
  constexpr Seconds kBetweenLooks{0.05};
  const double start_s = bench::now_s();
  while (transfer.state() == State::kPending && Seconds(bench::now_s() - start_s) < limit) {
    if (caught_signal() != 0) throw Abandoned("interrupted");
    if (const auto error = watch_ ? watch_->error() : std::nullopt) {
      throw Abandoned(fmt::format("lost the other side: {}", cause_of(*error)));
    }
    try {
      transfer.wait(kBetweenLooks);
    } catch (const TimeoutError&) {
      continue;
    } catch (const TransferError&) {
      return;
    }
  }
}

void Conversation::part() {
  if (offered_watch_) offered_watch_->push(std::vector{kWatchSlot});
  node_.value().close(Options().lease);
}

}  // namespace kvferry::link
