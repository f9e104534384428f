#include "bench/fleet.h"

#include <fmt/core.h>
#include <poll.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <stdexcept>
#include <system_error>

#include "cli/json.h"

namespace kvferry::bench {
namespace {

/// Time for every worker to get its order, and for receivers to be waiting, before senders begin.
constexpr double kHeadStartS = 0.01;
/// A transfer's own deadline passes this much earlier than ours, since its error says more.
constexpr double kGraceS = 2;

std::string draw_token() {
  std::random_device source;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", source(), source(), source(), source());
}

/// In this process, that is the coordinator.
double other_threads_cpu_s() { return cpu_s() - cpu_s(CLOCK_THREAD_CPUTIME_ID); }

}  // namespace

std::string Fleet::Member::name() const {
  return fmt::format("{} rank {} (process {})", sends ? "prefill" : "decode", rank, process->pid());
}

double Fleet::deploy(const Scenario& scenario) {
  withdraw();
  scenario_ = scenario;
  token_ = scenario.tuning.tls ? draw_token() : "";
  coordinator_.emplace(CoordinatorOptions{.token = token_});
  std::deque<WorkerProcess>& processes = processes_[scenario.tuning.tcp_only];
  const int senders = scenario.prefill.ranks();
  for (int i = 0; i < senders + scenario.decode.ranks(); ++i) {
    if (i == std::ssize(processes)) processes.emplace_back(scenario.tuning.tcp_only);
    members_.push_back({&processes[i], i < senders, i < senders ? i : i - senders});
  }
  const std::vector<Reply> replies = command({.verb = Order::Verb::kJoin});
  if (scenario.carrier != Carrier::kEngine) {
    command({.verb = Order::Verb::kMeet}, {replies.at(1).greeting, replies.at(0).greeting});
  }
  return std::ranges::max(replies, {}, &Reply::ready_s).ready_s;
}

Outcome Fleet::run(const Batch& batch) {
  command({.verb = Order::Verb::kLoad, .batch = batch, .first_request = next_request_});
  next_request_ += batch.tokens.size();
  const double before_s = other_threads_cpu_s();
  const std::vector<Reply> replies =
      command({.verb = Order::Verb::kRun, .start_s = now_s() + kHeadStartS});
  Outcome outcome{.cpu_s = other_threads_cpu_s() - before_s};
  command({.verb = Order::Verb::kVerify});

  double first_call_s = std::numeric_limits<double>::max();
  double last_done_s = 0;
  for (size_t request = 0; request < batch.tokens.size(); ++request) {
    Timing whole{.called_s = std::numeric_limits<double>::max()};
    double send_call_s = 0;
    double receive_call_s = 0;
    for (size_t i = 0; i < members_.size(); ++i) {
      const Timing& timing = replies[i].timings.at(request);
      if (members_[i].sends) {
        whole.called_s = std::min(whole.called_s, timing.called_s);
        whole.returned_s = std::max(whole.returned_s, timing.returned_s);
        send_call_s = std::max(send_call_s, timing.returned_s - timing.called_s);
      } else {
        whole.done_s = std::max(whole.done_s, timing.done_s);
        receive_call_s = std::max(receive_call_s, timing.returned_s - timing.called_s);
      }
    }
    first_call_s = std::min(first_call_s, whole.called_s);
    last_done_s = std::max(last_done_s, whole.done_s);
    outcome.latency_s.push_back(whole.done_s - whole.called_s);
    outcome.tail_s.push_back(whole.done_s - whole.returned_s);
    outcome.send_call_s.push_back(send_call_s);
    outcome.receive_call_s.push_back(receive_call_s);
  }
  for (size_t i = 0; i < members_.size(); ++i) {
    outcome.peak_host_bytes += replies[i].peak_host_bytes;
    outcome.cpu_s += replies[i].cpu_s;
    if (!members_[i].sends) outcome.wire_bytes += replies[i].wire_bytes;
  }
  outcome.seconds = std::max(last_done_s - first_call_s, 0.0);
  outcome.path = replies.back().path;
  outcome.decode_step_s = replies.back().decode_step_s;
  outcome.payload_bytes = scenario_.shape.token_bytes() *
                          std::accumulate(batch.tokens.begin(), batch.tokens.end(), int64_t{0});
  return outcome;
}

void Fleet::withdraw() {
  command({.verb = Order::Verb::kLeave});
  members_.clear();
  coordinator_.reset();
}

void Fleet::dismiss() {
  withdraw();
  processes_.clear();
}

std::string Fleet::describe() const {
  std::string text = fmt::format("coordinator at {}\n", coordinator_.value().address());
  for (const Member& member : members_) text += member.name() + '\n';
  return text;
}

std::vector<Reply> Fleet::command(Order order, const std::vector<Greeting>& greetings) {
  try {
    for (size_t i = 0; i < members_.size(); ++i) {
      const Member& member = members_[i];
      if (!greetings.empty()) order.greeting = greetings.at(i);
      order.assignment = {scenario_, coordinator_.value().address(), member.sends, member.rank,
                          token_};
      member.process->channel().write_line(cli::to_json(order));
    }
    return collect_replies();
  } catch (...) {
    members_.clear();
    processes_.clear();
    throw;
  }
}

std::vector<Reply> Fleet::collect_replies() {
  std::vector<Reply> replies(members_.size());
  // A member that has answered is still watched, for the hang-up that poll always reports.
  std::vector<pollfd> sockets(members_.size());
  for (size_t i = 0; i < members_.size(); ++i) {
    sockets[i] = {.fd = members_[i].process->channel().socket(), .events = POLLIN};
  }
  const double deadline_s = now_s() + scenario_.tuning.timeout_s + kGraceS;
  while (true) {
    const auto silent = std::find_if(sockets.begin(), sockets.end(),
                                     [](const pollfd& socket) { return socket.events != 0; });
    if (silent == sockets.end()) return replies;
    const int wait_ms = static_cast<int>(std::max(deadline_s - now_s(), 0.0) * 1e3);
    const int ready = poll(sockets.data(), sockets.size(), wait_ms);
    if (ready < 0 && errno == EINTR) continue;
    if (ready < 0) throw std::system_error(errno, std::generic_category(), "waiting for workers");
    if (ready == 0) {
      throw std::runtime_error(
          fmt::format("{} did not answer within {} s; if it is only slow, raise --timeout",
                      members_[silent - sockets.begin()].name(), scenario_.tuning.timeout_s));
    }

    // A death comes before any error, which may be no more than a peer's report of it.
    std::string error;
    for (size_t i = 0; i < members_.size(); ++i) {
      if (sockets[i].revents == 0) continue;
      const Member& member = members_[i];
      const auto line = member.process->channel().read_line();
      if (!line) throw std::runtime_error(member.name() + " " + member.process->end());
      replies[i] = cli::parse_reply(*line);
      sockets[i].events = 0;
      if (!replies[i].error.empty()) error = member.name() + ": " + replies[i].error;
    }
    if (!error.empty()) throw std::runtime_error(error);
  }
}

}  // namespace kvferry::bench
