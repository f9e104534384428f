#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/protocol/lease.h"
#include "core/protocol/messages.h"
#include "core/protocol/pair_totals.h"

namespace kvferry::core {

/// A message for one link, or without one, the order to close it.
struct Delivery {
  LinkId link{};
  std::optional<Message> message;
};

/// The coordinator's table: who offers, who reserves, who holds which pages. All of it comes from
/// the nodes, which tell a new coordinator again; nothing that it says can make a transfer unsafe.
///
/// It does no I/O and reads no clock. One thread sets the time, feeds it events and makes its
/// deliveries.
class CoordinatorMachine {
 public:
  /// A request without pending claims is remembered this long, and only so many are.
  static constexpr std::chrono::minutes kMemory{10};
  static constexpr size_t kMaxRemembered = 100'000;
  static constexpr size_t kMaxPendingClaims = size_t{1} << 20;
  /// A lost node is listed for `kMemory`. A refused one tries again several times a second.
  static constexpr std::chrono::seconds kRefusalMemory{10};
  static constexpr size_t kMaxAbsent = 1024;
  static constexpr size_t kOutcomeKinds = number(ErrorCode::kCorrupt) + 1;

  std::vector<Delivery> take_deliveries() { return std::exchange(deliveries_, {}); }

  void set_time(Time now) { now_ = now; }
  /// Acts on leases. Call it after the messages that are waiting, not before.
  void on_timer();
  Time next_timer() const;

  /// `host` is where the link comes from.
  void on_message(LinkId link, const Message& message, std::string_view host = {});
  void on_link_down(LinkId link, std::string_view reason);
  /// A client was turned away before it had said who it is.
  void on_refused(std::string_view host, std::string_view reason);

  bool is_member(LinkId link) const { return members_.contains(link); }
  size_t pending_claims() const { return pending_claims_; }
  Status status(const Query& query) const;
  /// Only its nodes, present and absent.
  Status roll_call() const;
  /// The ends that ranks have reported, by their ErrorCode or under 0 if done. The end of a
  /// standing offer is no failure, and is left out.
  const std::array<int64_t, kOutcomeKinds>& outcomes() const { return outcomes_; }

 private:
  struct Identity {
    NodeId id{};
    Shard shard;
    std::string name;
    std::string address;
    std::string host;
  };

  struct Entry {
    enum class State : uint8_t { kWaiting, kPaired, kDone, kFailed };

    std::shared_ptr<const Identity> node;
    ClaimId claim{};
    LinkId link{};
    State state = State::kWaiting;
    std::vector<Want> wants;
    std::vector<PageList> pages;
    Time deadline;
    Role role{};
    Origin origin = {};

    bool pending() const { return state == State::kWaiting || state == State::kPaired; }
    size_t page_count() const;
  };

  struct Request {
    std::string id;
    Time created;
    Time touched;
    Time extended_until;
    std::vector<Entry> entries;
    std::optional<Failure> failure;
    std::optional<NodeId> lost;
    bool active = false;  // which list it is in
    /// Its entries are standing offers and fetches, all pending, whose ends touch no other.
    bool standing = false;
    uint64_t turns = 0;

    Entry* find(NodeId node, ClaimId claim);
    /// The first claim of a side, whose instance has that side.
    const Entry* first(Role role) const;
  };
  using Requests = std::list<Request>;

  struct Member {
    std::shared_ptr<const Identity> node;
    Lease lease;
    Time timer;  // its key in `timers_`, at or before the lease's next timer
    std::map<ClaimId, Requests::iterator> pending;
    Duration grace{};
    Time next_lapse = Time::max();  // none of its claims lapses before
    bool draining = false;
  };

  struct Absence {
    /// Null if it was refused.
    std::shared_ptr<const Identity> node;
    std::string host;
    std::string reason;
    Time noted;

    bool is_over(Time now) const {
      return now >= noted + (node ? Duration(kMemory) : kRefusalMemory);
    }
  };
  /// A lost node's role and name, or without a role, a refused host.
  using AbsenceKey = std::pair<std::optional<Role>, std::string>;

  void on_hello(LinkId link, const Hello& hello, std::string_view host);
  void on_claim(LinkId link, Member& member, const Claim& claim);
  void refuse(LinkId link, const Claim& claim, const Failure& failure);
  void on_hold(Member& member, const Hold& hold);
  void on_outcome(Member& member, const Outcome& outcome);
  void on_cancel(const Member& member, const Cancel& cancel);
  void on_extend(const Member& member, const Extend& extend);
  void drop_lapsed(Member& member);
  void remove(LinkId link, const std::optional<Failure>& failure);

  Requests::iterator find_or_add(const std::string& id, bool standing = false);
  void forget_oldest();
  std::optional<Failure> find_rival(const Request& request, const Identity& node, Role role) const;
  void match(Request& request, Entry& entry);
  void pair(const Entry& receiver, const Identity& sender, ClaimId offer);
  void introduce(const Request& request, const Entry& receiver);
  void close_failed(Request& request, Entry& entry, const Failure& failure,
                    std::optional<NodeId> lost = std::nullopt);
  void fail(Request& request, const Failure& failure, std::optional<NodeId> lost = std::nullopt);
  void close_entry(Entry& entry, Entry::State state);
  void withdraw(Request& request, Entry& entry);
  void refile(Requests::iterator request);
  void keep_owned_pages(const Request& request, const Entry& entry);
  void send(LinkId link, Message message);

  // coordinator_status.cpp
  void note_absence(const AbsenceKey& key, Absence absence);
  void note_arrival(const Identity& node);
  void count_outcome(const Request& request, const Entry& entry, const Outcome& outcome);
  void count_failure(const Request& request, const Failure& failure);
  RequestStatus status_of(const Request& request) const;
  static bool is_called(const Identity& node, const std::optional<std::string>& name);
  void list_nodes(const std::optional<std::string>& name, Status& status) const;
  void list_pairs(const Query& query, Status& status) const;
  void list_requests(const Query& query, Status& status) const;

  // coordinator_standing.cpp
  class Holders;
  void on_change(Request& request, Entry& entry, const Claim& claim);
  void assign_takers(Request& request);

  Time now_;
  std::vector<Delivery> deliveries_;

  std::map<LinkId, Member> members_;
  std::unordered_map<NodeId, LinkId> links_;
  std::set<std::pair<std::string, LinkId>> by_instance_;
  std::set<std::pair<Time, LinkId>> timers_;

  Requests active_;  // with a pending claim
  Requests idle_;    // without, least recently touched first
  std::array<std::unordered_map<std::string_view, Requests::iterator>, 2> by_id_;  // by `standing`
  size_t pending_claims_ = 0;

  std::deque<std::pair<std::string, size_t>> owned_;  // done requests that still list their pages
  size_t owned_pages_ = 0;

  std::optional<Time> first_hello_;
  std::map<AbsenceKey, Absence> absent_;
  PairTotals pairs_;
  std::array<int64_t, kOutcomeKinds> outcomes_{};
};

}  // namespace kvferry::core
