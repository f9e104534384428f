#include "coordinator/query.h"

#include <fmt/core.h>

#include <algorithm>
#include <list>
#include <stdexcept>

#include "net/link.h"

namespace kvferry::coordinator {

core::Status query_status(const std::string& addresses,
                          const std::optional<std::string>& request_id, Seconds timeout,
                          const std::string& token) {
  const auto candidates = net::Address::parse_list(addresses, "the coordinator's address");
  if (request_id) core::check_name("the request id", *request_id);
  const net::Key key = net::find_key(token, /*insecure=*/true);  // it has nothing to give away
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
    links.back().send(core::Query{request_id});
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

}  // namespace kvferry::coordinator
