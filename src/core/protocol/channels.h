#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/protocol/links.h"
#include "core/protocol/path_choice.h"

namespace kvferry::core {

/// A node's ends of its channels: opening and greeting them, the chunks on their way, and closing
/// those that fail or stall. A channel leads one way, and its receiver alone chooses.
///
/// Closing one loses no transfer. Its chunks are answered as not whole, and granted again.
class Channels {
 public:
  class Observer {
   public:
    virtual void on_paths_found(const Peer& sender) = 0;
    /// None is left. The next `seek` starts from the top of the list.
    virtual void on_paths_lost(const Peer& sender, const Failure& failure) = 0;
    virtual void on_carried(ChunkKey key, const Carried& carried) = 0;

   protected:
    ~Observer() = default;
  };

  Channels(NodeContext& node, Links& links, Observer& observer)
      : node_(node), links_(links), observer_(observer) {}

  // What a transport reports. `shortfall` says why it lacks a path that it might have had.
  void on_opened(ChannelKey key, std::vector<Path> paths, const std::string& shortfall = "");
  void on_signal(ChannelKey key, std::string signal);
  void on_carried(ChannelKey key, const Carried& carried);
  void on_fault(ChannelKey key, const std::string& reason);
  void on_closed(ChannelKey key);

  void on_message(LinkId link, const Message& message);
  void on_link_down(LinkId link);
  void on_timer();
  Time next_timer() const;
  bool empty() const { return channels_.empty(); }

  /// Begins to look for paths from a sender, unless it has. Now and then it tries again those that
  /// have failed, while the ones that took over go on serving.
  void seek(const PeerPtr& sender);
  /// Null while it is looking.
  const PathChoice* paths_from(LinkId sender) const;
  /// Null unless the channel is open and has one.
  const Path* find_path(ChannelKey key, Staging staging) const;

  /// The channel is open.
  void carry(const action::Carry& carry);
  void consume(ChunkKey key);
  /// The chunk's claim has stopped, so no deadline waits for it. A channel that then moves nothing
  /// for a lease has a fault.
  void abandon(ChunkKey key);
  /// Says, after every round of grants and gathers, which kinds of buffer somebody is left without.
  void note_shortages(const ByStaging<bool>& shortages);

 private:
  struct Carrying {
    Staging staging{};
    bool can_be_withdrawn = false;
    bool abandoned = false;
  };

  struct Channel {
    PeerPtr peer;
    std::string transport;
    /// When a chunk last crossed, or it was opened or given its only chunk.
    Time moved;
    std::optional<std::vector<Path>> paths = {};
    /// Under way on a receiver; on a sender, waiting for its end to open.
    std::optional<Staging> greeting = {};
    std::map<ChunkId, Carrying> carrying = {};
    /// How long, since a chunk last crossed, it held others in vain before `moved`.
    Duration waited{};
    Time timer = Time::max();  // its key in `timers_`
    bool closing = false;
  };

  /// A receiver's search for the paths from one sender.
  struct Search {
    PeerPtr sender;
    PathChoice choice;
    bool over = false;
    bool ever_found = false;
    bool fell_back = false;
    /// Something has crossed since it last began at the top of the list.
    bool may_start_over = false;
    /// Of paths that have failed.
    Time retry_time = Time::max();
    Duration retry_pause{};
    /// The name of the last one that was reported.
    std::string reported = {};
    /// Why paths were passed over.
    std::string notes = {};
  };

  /// What outlasts a link's channels.
  struct History {
    /// How long they may move nothing before they count as stalled.
    Duration stall_time{};
    /// The latest that the peer has opened. A number is never opened twice.
    ChannelId latest{};
  };

  /// Null once it is closing.
  Channel* find_open(ChannelKey key);
  void open(ChannelKey key, const PeerPtr& peer, const std::string& transport);
  void greet(ChannelKey key, Channel& channel, Staging staging);
  void go_on(Search& search);
  void conclude(Search& search);
  void report(Search& search);
  /// Closes this end, and on a receiver looks for what is then missing.
  void close(ChannelKey key, const std::optional<std::string>& fault);
  /// The same, and tells the other end.
  void shut(ChannelKey key, const std::optional<std::string>& fault);
  void shut_if_silent(ChannelKey key, const Channel& channel);
  void set_timer(ChannelKey key, Channel& channel, Time time);
  void reclaim_buffers();

  NodeContext& node_;
  Links& links_;
  Observer& observer_;
  std::map<ChannelKey, Channel> channels_;
  std::map<LinkId, Search> searches_;
  std::set<std::pair<Time, ChannelKey>> timers_;
  std::map<LinkId, History> histories_;
  ByStaging<bool> shortages_{};
  Time reclaim_time_ = Time::max();
  uint64_t channels_opened_ = 0;
};

}  // namespace kvferry::core
