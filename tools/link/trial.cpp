#include "link/trial.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>

#include "bench/run.h"
#include "bench/stopwatch.h"
#include "cli/json.h"

namespace kvferry::link {
namespace {

constexpr bench::Shape kShape = bench::kLlama8b;
constexpr int kLatencyRequests = 15;
constexpr int kMostRounds = 4;

/// Turns a failure of the path into an outcome.
Outcome attempt(const std::function<void(Outcome&)>& step) {
  Outcome outcome;
  try {
    step(outcome);
  } catch (const Abandoned&) {
    throw;
  } catch (const std::runtime_error& error) {
    outcome.error = cause_of(error);
  }
  return outcome;
}

/// This side's node for one transport.
class Trial {
 public:
  Trial(Conversation& conversation, bench::Pool& pool, const Agenda& agenda)
      : conversation_(conversation), pool_(pool), agenda_(agenda) {}

  std::array<Finding, 2> run(const Finding& subject) {
    std::array findings{subject, subject};
    findings[0].sends = conversation_.listens();
    findings[1].sends = !conversation_.listens();
    findings[0].outcome = findings[1].outcome = start_node(subject);
    if (!findings[0].works()) return findings;
    connect(findings);
    for (Finding& finding : findings) {
      if (finding.works()) measure_rate(finding);
      if (finding.works()) measure_latency(finding);
    }
    return findings;
  }

 private:
  struct Request {
    uint64_t number = 0;
    bench::SlotList slots;
    std::optional<Transfer> transfer = {};
  };

  /// Also makes each side wait for the other, which may be filling, checking or closing.
  Outcome swap_outcomes(const Outcome& own) {
    const Seconds timeout = 2 * Seconds(agenda_.timeout_s) + kDefaultTimeout;
    return cli::parse_outcome(conversation_.exchange(cli::to_json(own), timeout));
  }

  Outcome start_node(const Finding& subject) {
    Options options = conversation_.trial_options();
    options.transport = subject.transport;
    options.encrypt = subject.encrypt;
    Outcome own = attempt([&](Outcome&) { node_.emplace(KvCache(pool_.layout()), options); });
    const Outcome theirs = swap_outcomes(own);
    if (own.error == theirs.error) return own;
    return {own.error.empty() ? "on the other side: " + theirs.error
                              : "on this side: " + own.error};
  }

  std::vector<Request> place(int count, int64_t tokens) {
    std::vector<Request> requests;
    const uint64_t seed = 2 * conversation_.next_request() + (conversation_.listens() ? 1 : 0);
    for (bench::SlotList& slots : pool_.place(std::vector(count, tokens), seed)) {
      requests.push_back({conversation_.next_request(), std::move(slots)});
    }
    return requests;
  }

  void start(Request& request, bool sends) {
    const std::string id = std::to_string(request.number);
    const Seconds timeout(agenda_.timeout_s);
    if (sends) {
      request.transfer = node_.value().send(id, request.slots, {.timeout = timeout});
    } else {
      request.transfer = node_.value().receive(id, request.slots, {.timeout = timeout});
    }
  }

  Report finish(const Request& request) const {
    conversation_.await(request.transfer.value());
    request.transfer.value().wait();
    return request.transfer.value().report();
  }

  /// Checks what has arrived, and returns the one outcome that both sides keep.
  Outcome settle(std::span<const Request> requests, bool sends, Outcome own) {
    for (const Request& request : requests) {
      if (request.transfer) request.transfer->cancel(/*wait=*/true);
    }
    if (!sends && own.error.empty()) {
      own = attempt([&](Outcome& checked) {
        checked.path = requests.back().transfer.value().report().path;
        for (const Request& request : requests) pool_.verify(request.number, request.slots);
      });
      own.wrong_bytes = !own.error.empty();
    }
    const Outcome theirs = swap_outcomes(own);
    const Outcome& sender = sends ? own : theirs;
    Outcome outcome = sends ? theirs : own;
    if (outcome.error.empty()) outcome.error = sender.error;
    outcome.seconds = sender.seconds;
    return outcome;
  }

  /// The two directions overlap, so that a path that is blocked is waited for only once. The second
  /// starts later to find the link open, since the listening side may be unable to dial.
  void connect(std::array<Finding, 2>& findings) {
    constexpr Seconds kHeadStart{2};
    std::vector<Request> requests = place(2, 1);
    for (const size_t i : {0, 1}) {
      if (findings[i].sends) pool_.fill(requests[i].number, requests[i].slots);
      start(requests[i], findings[i].sends);
      conversation_.await(requests[i].transfer.value(), kHeadStart);
    }
    for (const size_t i : {0, 1}) {
      Outcome own = attempt([&](Outcome&) { finish(requests[i]); });
      // The engine words this as if the peer had not come, which it has.
      if (const auto error = requests[i].transfer.value().error();
          error && error->code() == ErrorCode::kTimeout) {
        own.error = fmt::format("it did not connect within {:g} s", agenda_.timeout_s);
      }
      findings[i].outcome = settle({&requests[i], 1}, findings[i].sends, own);
    }
  }

  /// Moves requests to a receiver that waits for them. The time is that of all if they go
  /// `together`, and else the median one's.
  Outcome move(bool sends, int count, int64_t tokens, bool together) {
    std::vector<Request> requests = place(count, tokens);
    for (Request& request : requests) {
      sends ? pool_.fill(request.number, request.slots) : start(request, sends);
    }
    swap_outcomes({});
    return settle(requests, sends, attempt([&](Outcome& own) {
                    const double start_s = bench::now_s();
                    for (Request& request : requests) {
                      if (sends) start(request, sends);
                      if (!together) finish(request);
                    }
                    std::vector<double> each_s;
                    each_s.reserve(requests.size());
                    for (const Request& request : requests)
                      each_s.push_back(finish(request).seconds);
                    own.seconds = together ? bench::now_s() - start_s : bench::median(each_s);
                  }));
  }

  /// Each round is sized by the one before. The first is small in case the link is slow, and only
  /// warms up.
  void measure_rate(Finding& finding) {
    constexpr int kCount = bench::kRequestsInFlight;
    constexpr int64_t kPageBytes = kShape.page_size * kShape.token_bytes();
    const int64_t most_pages = std::ssize(pool_.bytes()) / kPageBytes / kCount;
    double pages = 1;
    double spent_s = 0;
    for (int round = 0; round <= kMostRounds && spent_s < agenda_.seconds; ++round) {
      const auto whole = static_cast<int64_t>(pages);
      finding.outcome = move(finding.sends, kCount, whole * kShape.page_size, /*together=*/true);
      if (!finding.works()) return;
      const double seconds = finding.outcome.seconds;
      const double rate = static_cast<double>(kCount * whole * kPageBytes) / seconds;
      const double aim_s = std::min(agenda_.seconds, agenda_.timeout_s / 4);
      pages =
          std::clamp(rate * aim_s / (kCount * kPageBytes), 1.0, static_cast<double>(most_pages));
      if (round == 0) continue;
      finding.bytes_per_s = std::max(finding.bytes_per_s, rate);
      spent_s += seconds;
    }
  }

  void measure_latency(Finding& finding) {
    const Outcome outcome = move(finding.sends, kLatencyRequests, 1, /*together=*/false);
    if (!outcome.error.empty()) finding.outcome = outcome;
    finding.latency_s = outcome.seconds;
  }

  Conversation& conversation_;
  bench::Pool& pool_;
  const Agenda& agenda_;
  std::optional<Node> node_;
};

}  // namespace

bench::Pool make_pool(Device device, int64_t bytes) {
  const int64_t slots = std::max(bytes, kLeastPoolBytes) / kShape.token_bytes();
  return {kShape, {.page_size = kShape.page_size}, 0, slots, device};
}

std::array<Finding, 2> try_transport(Conversation& conversation, bench::Pool& pool,
                                     const Agenda& agenda, const Finding& subject) {
  return Trial(conversation, pool, agenda).run(subject);
}

}  // namespace kvferry::link
