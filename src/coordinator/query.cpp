#include "coordinator/query.h"

#include <fmt/core.h>

#include <algorithm>
#include <list>
#include <stdexcept>

#include "net/link.h"

namespace kvferry::coordinator {

core::Status query_status(const std::string& addresses, const core::Query& query, Seconds timeout,
                          const std::string& token, const std::string& token_file) {
  const auto candidates = net::Address::parse_list(addresses, "the coordinator's address");
  core::check_name("the request id", query.request.value_or(""));
  core::check_name("the node's name", query.node.value_or(""));
  // It has nothing to give away.
  const net::Key key = net::find_key(token, /*insecure=*/true, token_file);
  const core::Time deadline =
      core::Time::clock::now() + std::chrono::duration_cast<core::Duration>(timeout);

  // All are asked at once, since only one serves.
  net::EventLoop loop;
  std::optional<core::Status> status;
  std::vector<std::string> troubles(candidates.size());
  std::list<net::Link> links;
  for (size_t index = 0; index < candidates.size(); ++index) {
    const auto note = [&trouble = troubles[index]](const core::Failure& failure) {
      if (trouble.empty()) trouble = failure.message;
    };
    const auto on_message = [&status, note](const core::Message& message) {
      if (const auto* const table = std::get_if<core::Status>(&message)) status = *table;
      if (const auto* const refusal = std::get_if<core::Refusal>(&message)) note(refusal->failure);
    };
    links.push_back(
        net::Link::dial(loop, candidates[index], key, {on_message, note, kMaxStatusBytes}));
    links.back().send(query);
  }
  while (!status && std::ranges::count(troubles, "") > 0 && core::Time::clock::now() < deadline) {
    loop.wait_until(deadline);
  }
  if (status) return *std::move(status);

  std::string complaint;
  for (size_t index = 0; index < candidates.size(); ++index) {
    const std::string silence = fmt::format("no answer within {:g} s", timeout.count());
    complaint += fmt::format("{}cannot reach the coordinator at {}: {}", index > 0 ? "; " : "",
                             candidates[index].to_string(),
                             troubles[index].empty() ? silence : troubles[index]);
  }
  throw std::runtime_error(complaint);
}

std::vector<std::string> depose(const std::vector<std::string>& addresses, const core::Depose& word,
                                const net::Key& key, core::Duration timeout) {
  const core::Time deadline = core::Time::clock::now() + timeout;
  std::vector<std::string> left = addresses;
  size_t ended = 0;
  net::EventLoop loop;
  std::list<net::Link> links;
  for (const std::string& address : addresses) {
    // A coordinator hangs up when it has read it, and one that refuses is of another fleet.
    const auto on_down = [&](const core::Failure& failure) {
      ++ended;
      if (failure.code != ErrorCode::kPeerLost || failure.message == net::Link::kHungUp)
        std::erase(left, address);
    };
    try {
      links.push_back(net::Link::dial(loop, net::Address::parse(address, "a leader's address"), key,
                                      {[](const core::Message&) {}, on_down}));
      links.back().send(word);
    } catch (const std::invalid_argument&) {
      std::erase(left, address);
    }
  }
  while (ended < links.size() && core::Time::clock::now() < deadline) loop.wait_until(deadline);
  return left;
}

}  // namespace kvferry::coordinator
