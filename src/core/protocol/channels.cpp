#include "core/protocol/channels.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/assert.h"

namespace kvferry::core {
namespace {

/// An honest receiver has one channel open for each transport; others may still be closing.
constexpr ptrdiff_t kMaxChannelsOfALink = 64;

/// A greeting's number, which no chunk that is granted has.
ChunkId greeting_id(Staging staging) { return ChunkId{UINT64_MAX - number(staging)}; }

/// Not a std::ranges::subrange, which Debian's clang cannot compile for the fuzzers.
template <typename Map>
auto of_link(Map& channels, LinkId link) {
  struct Run {
    decltype(channels.begin()) first, last;
    auto begin() const { return first; }
    auto end() const { return last; }
  };
  return Run{channels.lower_bound({link}), channels.lower_bound({link, Role::kBoth})};
}

}  // namespace

Channels::Channel* Channels::find_open(ChannelKey key) {
  const auto it = channels_.find(key);
  return it == channels_.end() || it->second.closing ? nullptr : &it->second;
}

const Path* Channels::find_path(ChannelKey key, Staging staging) const {
  const auto it = channels_.find(key);
  if (it == channels_.end() || it->second.closing || !it->second.paths) return nullptr;
  const auto path = std::ranges::find(*it->second.paths, staging, &Path::staging);
  return path == it->second.paths->end() ? nullptr : &*path;
}

void Channels::set_timer(ChannelKey key, Channel& channel, Time time) {
  timers_.erase({std::exchange(channel.timer, time), key});
  if (time != Time::max()) timers_.emplace(time, key);
}

// ---- Finding paths ----

void Channels::seek(const PeerPtr& sender) {
  const auto known = searches_.find(sender->link);
  if (known == searches_.end()) {
    go_on(searches_.emplace(sender->link, Search{sender, PathChoice(sender)}).first->second);
  } else if (Search& search = known->second; search.over && node_.now >= search.retry_time) {
    search.retry_time = Time::max();
    search.choice.forgive();
    go_on(search);
  }
}

const PathChoice* Channels::paths_from(LinkId sender) const {
  const auto it = searches_.find(sender);
  return it != searches_.end() && it->second.over ? &it->second.choice : nullptr;
}

/// Takes one step at a time, so that a fault is known to be that step's.
void Channels::go_on(Search& search) {
  const LinkId link = search.sender->link;
  for (const auto& [key, channel] : of_link(channels_, link)) {
    if (key.role == Role::kReceiver && !channel.closing && (!channel.paths || channel.greeting))
      return;
  }
  const std::optional<PathChoice::Step> step = search.choice.next_step();
  if (!step) return conclude(search);
  const ChannelKey key{link, Role::kReceiver,
                       step->channel.value_or(ChannelId{channels_opened_ + 1})};
  if (step->channel) {
    links_.send(link, Greet{key.id, step->staging});
    greet(key, channels_.at(key), step->staging);
  } else {
    ++channels_opened_;
    links_.send(link, Open{key.id, step->transport});
    links_.count_mappings(link, 1);
    open(key, search.sender, step->transport);
  }
  const Time brief = node_.now + std::max(node_.patience.detour, node_.hello.lease / 2);
  set_timer(key, channels_.at(key),
            step->channel && !step->last ? brief : node_.after(node_.patience.opening));
}

void Channels::open(ChannelKey key, const PeerPtr& peer, const std::string& transport) {
  channels_.emplace(key, Channel{peer, transport, node_.now});
  node_.emit(action::OpenChannel{key, transport, peer});
}

void Channels::on_opened(ChannelKey key, std::vector<Path> paths, const std::string& shortfall) {
  Channel* const channel = find_open(key);
  if (channel == nullptr) return;
  KVFERRY_ASSERT(!channel->paths);
  channel->paths = std::move(paths);
  // A channel that was slow to open is not given up lightly.
  Duration& stall_time = histories_[key.link].stall_time;
  stall_time = std::max(stall_time, 2 * (node_.now - channel->moved));
  if (key.role == Role::kSender) {
    if (const auto staging = std::exchange(channel->greeting, {})) greet(key, *channel, *staging);
    return;
  }
  set_timer(key, *channel, Time::max());
  Search& search = searches_.at(key.link);
  if (!shortfall.empty()) search.notes += fmt::format("; {}: {}", channel->transport, shortfall);
  search.choice.on_opened(channel->transport, key.id, *channel->paths);
  go_on(search);
}

void Channels::greet(ChannelKey key, Channel& channel, Staging staging) {
  if (key.role == Role::kReceiver || !channel.paths) channel.greeting = staging;
  if (!channel.paths || channel.carrying.contains(greeting_id(staging))) return;
  if (find_path(key, staging) == nullptr) return shut(key, "its end has no such path");
  if (staging == Staging::kNone && key.role == Role::kSender) links_.lend_pools(key.link);
  carry({{key, greeting_id(staging)}, {staging, action::kGreetingBuffer}, action::kGreetingBytes});
}

void Channels::conclude(Search& search) {
  const PeerPtr sender = search.sender;
  const PathChoice& choice = search.choice;
  // A transport that a user has named for reading pools must do so.
  const bool must_read_pool =
      (node_.hello.transports.size() == 1 || sender->hello.transports.size() == 1) &&
      node_.hello.chunk_bytes[Staging::kNone] > 0 &&
      sender->hello.chunk_bytes[Staging::kNone] > 0 &&
      std::ranges::count(sender->between_gpus, true) > 0;
  if (must_read_pool && sender->chunk_bytes[Staging::kNone] == 0) {
    search.notes += "; reading a GPU pool in place leaves no room for checksums or compression";
  }
  const bool found = choice.find(Staging::kHost) != nullptr &&
                     (!must_read_pool || choice.find(Staging::kNone) != nullptr);
  // The search is taken out, so that closing channels does not resume it.
  auto entry = searches_.extract(sender->link);
  for (const auto& [key, channel] : of_link(channels_, sender->link)) {
    if (key.role != Role::kReceiver || channel.closing || (found && choice.uses(key.id))) continue;
    search.choice.on_closed(channel.transport, {});
    shut(key, std::nullopt);
  }
  if (!found && !std::exchange(search.may_start_over, false)) {
    return observer_.on_paths_lost(*sender,
                                   {ErrorCode::kTransport, "no transport works" + search.notes});
  }
  searches_.insert(std::move(entry));
  if (!found) {
    // The fault may have passed, or be the first sign of a death that the link has yet to show.
    search.choice = PathChoice(sender);
    return go_on(search);
  }
  search.may_start_over |= !search.ever_found;
  report(search);
  search.over = search.ever_found = true;
  search.fell_back = false;
  search.notes.clear();
  observer_.on_paths_found(*sender);
}

void Channels::report(Search& search) {
  using Kind = action::Note::Kind;
  const Peer& sender = *search.sender;
  const auto group = std::ranges::max_element(sender.between_gpus) - sender.between_gpus.begin();
  const Path& path = search.choice.best(static_cast<int32_t>(group), true).path;
  if (std::exchange(search.reported, path.name) == path.name && !search.fell_back) return;
  const bool detour = sender.between_gpus[group] && path.staging == Staging::kHost;
  // The two share memory, and yet the pool cannot be read in place.
  const bool unmapped = sender.chunk_bytes[Staging::kNone] > 0 && path.staging != Staging::kNone &&
                        search.choice.find(Staging::kHost)->path.in_place;
  node_.emit(action::Note{
      search.fell_back     ? Kind::kFallback
      : detour || unmapped ? Kind::kWarning
                           : Kind::kInfo,
      fmt::format("{}{} reaches {} by {}{}{}{}", search.fell_back ? "after a fault, " : "",
                  node_.name, sender.name, path.name,
                  detour ? ", which takes GPU pages through host memory" : "",
                  path.local || path.encrypted ? "" : ", in the clear", search.notes)});
}

// ---- Messages ----

void Channels::on_signal(ChannelKey key, std::string signal) {
  if (find_open(key) != nullptr)
    links_.send(key.link, Signal{key.id, opposite(key.role), std::move(signal)});
}

void Channels::on_message(LinkId link, const Message& message) {
  std::visit(Overloaded{
                 [&](const Open& request) {
                   const ChannelKey key{link, Role::kSender, request.channel};
                   const PeerPtr peer = links_.peer(link, Role::kSender);
                   if (!peer || key.id <= histories_[link].latest) return;
                   histories_[link].latest = key.id;
                   if (peer->mismatch ||
                       std::ranges::count(peer->transports, request.transport) == 0 ||
                       std::ranges::distance(of_link(channels_, link)) >= kMaxChannelsOfALink) {
                     return links_.send(
                         link, Shut{key.id, Role::kReceiver, "it cannot open that channel"});
                   }
                   open(key, peer, request.transport);
                 },
                 [&](const Signal& signal) {
                   const ChannelKey key{link, signal.to, signal.channel};
                   if (find_open(key) != nullptr) node_.emit(action::ToChannel{key, signal.bytes});
                 },
                 [&](const Greet& request) {
                   const ChannelKey key{link, Role::kSender, request.channel};
                   if (Channel* const channel = find_open(key))
                     greet(key, *channel, request.staging);
                 },
                 [&](const Shut& word) {
                   const ChannelKey key{link, word.to, word.channel};
                   const Channel* const channel = find_open(key);
                   if (channel == nullptr) return;
                   close(key, word.fault ? std::optional(fmt::format(
                                               "at {}: {}", channel->peer->name, *word.fault))
                                         : std::nullopt);
                 },
                 [](const auto&) {},
             },
             message);
}

// ---- Chunks ----

void Channels::carry(const action::Carry& carry) {
  Channel& channel = channels_.at(carry.key.channel);
  if (channel.carrying.empty()) channel.moved = node_.now;
  const bool fresh =
      channel.carrying
          .try_emplace(carry.key.id,
                       Carrying{carry.buffer.staging,
                                carry.key.channel.role == Role::kReceiver || carry.pages})
          .second;
  KVFERRY_ASSERT(fresh && !channel.closing);
  node_.emit(carry);
}

void Channels::consume(ChunkKey key) {
  if (find_open(key.channel) != nullptr) node_.emit(action::Consumed{key});
}

void Channels::abandon(ChunkKey key) {
  Channel* const channel = find_open(key.channel);
  if (channel == nullptr) return;
  Carrying& chunk = channel->carrying.at(key.id);
  chunk.abandoned = true;
  if (chunk.can_be_withdrawn) node_.emit(action::Withdraw{key});
  if (channel->timer == Time::max()) set_timer(key.channel, *channel, node_.after({}));
}

void Channels::on_carried(ChannelKey key, const Carried& carried) {
  Channel& channel = channels_.at(key);
  const Carrying chunk = channel.carrying.at(carried.id);
  const bool withdrawn = chunk.abandoned && chunk.can_be_withdrawn;
  if (!carried.whole && !channel.closing)
    withdrawn ? shut_if_silent(key, channel) : shut(key, "a chunk was lost");
  channel.carrying.erase(carried.id);
  if (channel.carrying.empty()) channel.waited += node_.now - channel.moved;
  if (carried.whole && !channel.closing) {
    channel.waited = {};
    Duration& stall_time = histories_[key.link].stall_time;
    stall_time = std::max(stall_time - stall_time / 8, 4 * (node_.now - channel.moved));
    channel.moved = node_.now;
  }
  if (carried.id != greeting_id(chunk.staging)) {
    if (carried.whole && key.role == Role::kReceiver && !channel.closing)
      searches_.at(key.link).may_start_over = true;
    return observer_.on_carried({key, carried.id}, carried);
  }
  if (channel.closing) return;
  if (key.role == Role::kSender) {
    return node_.emit(
        action::Note{action::Note::Kind::kInfo,
                     fmt::format("{} reaches {} by {}", node_.name, channel.peer->name,
                                 find_path(key, chunk.staging)->name)});
  }
  consume({key, carried.id});
  channel.greeting.reset();
  set_timer(key, channel, node_.after({}));
  Search& search = searches_.at(key.link);
  search.choice.on_greeted(key.id, *find_path(key, chunk.staging));
  go_on(search);
}

// ---- Faults and stalls ----

void Channels::on_fault(ChannelKey key, const std::string& reason) {
  if (find_open(key) != nullptr) shut(key, reason);
}

void Channels::shut_if_silent(ChannelKey key, const Channel& channel) {
  if (channel.waited + (node_.now - channel.moved) < node_.hello.lease) return;
  shut(key, fmt::format("it has moved nothing for {:g} s", Seconds(node_.hello.lease).count()));
}

void Channels::shut(ChannelKey key, const std::optional<std::string>& fault) {
  links_.send(key.link, Shut{key.id, opposite(key.role), fault});
  close(key, fault);
}

void Channels::close(ChannelKey key, const std::optional<std::string>& fault) {
  Channel& channel = channels_.at(key);
  channel.closing = true;
  set_timer(key, channel, Time::max());
  node_.emit(action::CloseChannel{key});
  const auto entry = searches_.find(key.link);
  if (key.role == Role::kSender || entry == searches_.end()) return;

  Search& search = entry->second;
  ByStaging<bool> blamed{};
  if (fault) {
    // The paths that had chunks on them, or else all.
    blamed.fill(channel.carrying.empty());
    for (const auto& [id, chunk] : channel.carrying) blamed[chunk.staging] = true;
    search.fell_back |= !search.over || search.choice.uses(key.id);
    search.retry_pause =
        std::clamp(2 * search.retry_pause, node_.hello.lease, 12 * node_.hello.lease);
    search.retry_time = node_.now + search.retry_pause;
    search.notes += fmt::format("; {}: {}", channel.transport, *fault);
  }
  if (search.choice.uses(key.id)) search.over = false;
  search.choice.on_closed(channel.transport, blamed);
  go_on(search);
}

void Channels::on_closed(ChannelKey key) {
  const Channel channel = std::move(channels_.extract(key).mapped());
  KVFERRY_ASSERT(channel.closing && channel.carrying.empty());
  if (key.role == Role::kReceiver) links_.count_mappings(key.link, -1);
}

void Channels::on_link_down(LinkId link) {
  searches_.erase(link);
  histories_.erase(link);
  for (const auto& [key, channel] : of_link(channels_, link)) {
    if (!channel.closing) close(key, std::nullopt);
  }
}

void Channels::note_shortages(const ByStaging<bool>& shortages) {
  shortages_ = shortages;
  const bool any = shortages[Staging::kHost] || shortages[Staging::kGpu];
  reclaim_time_ =
      any ? std::min(reclaim_time_, node_.now + node_.patience.stall / 16) : Time::max();
}

/// Takes the buffers back from every channel that holds some of a kind that is short, and has
/// stopped moving. One that was only slow gets twice as long the next time.
void Channels::reclaim_buffers() {
  reclaim_time_ = Time::max();
  for (auto& [key, channel] : channels_) {
    const bool holds = std::ranges::any_of(channel.carrying, [&](const auto& entry) {
      return shortages_[entry.second.staging] && entry.first != greeting_id(entry.second.staging);
    });
    if (channel.closing || !holds) continue;
    Duration& stall_time = histories_[key.link].stall_time;
    stall_time = std::max(stall_time, node_.patience.stall);
    if (node_.now < channel.moved + stall_time) continue;
    stall_time *= 2;
    node_.emit(action::Note{action::Note::Kind::kInfo,
                            fmt::format("{} takes its staging back from {}, which has stalled",
                                        node_.name, channel.peer->name)});
    shut(key, std::nullopt);
  }
}

void Channels::on_timer() {
  while (!timers_.empty() && timers_.begin()->first <= node_.now) {
    const ChannelKey key = timers_.begin()->second;
    Channel& channel = channels_.at(key);
    const bool abandoned = std::ranges::any_of(
        channel.carrying, [](const auto& entry) { return entry.second.abandoned; });
    const Time limit = channel.moved + node_.hello.lease;
    if (!channel.paths || channel.greeting) {
      shut(key, channel.paths ? "no greeting crossed it in time" : "it did not open in time");
    } else if (abandoned && node_.now >= limit) {
      shut_if_silent(key, channel);
    } else {
      set_timer(key, channel, abandoned ? limit : Time::max());
    }
  }
  if (node_.now >= reclaim_time_) reclaim_buffers();
}

Time Channels::next_timer() const {
  return std::min(reclaim_time_, timers_.empty() ? Time::max() : timers_.begin()->first);
}

}  // namespace kvferry::core
