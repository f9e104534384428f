#include "core/protocol/path_choice.h"

#include <algorithm>

#include "base/assert.h"

namespace kvferry::core {

PathChoice::PathChoice(PeerPtr sender) : sender_(std::move(sender)) {
  for (const std::string& transport : sender_->transports) candidates_.push_back({transport});
}

bool PathChoice::wants(Staging staging, size_t place) const {
  const auto beats = [&](Staging rival) {
    return !proved_[rival] || place < proved_[rival]->place;
  };
  if (sender_->chunk_bytes[staging] == 0) return false;
  return staging == Staging::kHost ? beats(staging) : beats(Staging::kGpu) && beats(Staging::kNone);
}

std::optional<PathChoice::Step> PathChoice::next_step() const {
  for (size_t place = 0; place < candidates_.size(); ++place) {
    const Candidate& candidate = candidates_[place];
    for (const Staging staging : kEveryStaging) {
      if (wants(staging, place) && !candidate.lacks[staging] && !candidate.failed[staging]) {
        return Step{candidate.transport, candidate.channel, staging,
                    place + 1 == candidates_.size()};
      }
    }
  }
  return std::nullopt;
}

void PathChoice::on_greeted(ChannelId channel, const Path& path) {
  const size_t place =
      std::ranges::find(candidates_, channel, &Candidate::channel) - candidates_.begin();
  proved_[path.staging] = {channel, path, place};
}

void PathChoice::forgive() {
  for (Candidate& candidate : candidates_) candidate.failed = {};
}

const PathChoice::Choice& PathChoice::best(int32_t group, bool has_slots) const {
  const auto fastest = std::ranges::find_if(kEveryStaging, [&](Staging staging) {
    return proved_[staging] && sender_->suits(staging, group) &&
           (staging != Staging::kNone || has_slots);
  });
  KVFERRY_ASSERT(fastest != kEveryStaging.end());
  return *proved_[*fastest];
}

bool PathChoice::uses(ChannelId channel) const {
  return std::ranges::any_of(
      proved_, [&](const auto& choice) { return choice && choice->channel == channel; });
}

void PathChoice::on_opened(const std::string& transport, ChannelId channel,
                           const std::vector<Path>& paths) {
  Candidate& candidate = *std::ranges::find(candidates_, transport, &Candidate::transport);
  candidate.channel = channel;
  for (const Staging staging : kEveryStaging) {
    candidate.lacks[staging] = std::ranges::count(paths, staging, &Path::staging) == 0;
  }
}

void PathChoice::on_closed(const std::string& transport, const ByStaging<bool>& blamed) {
  Candidate& candidate = *std::ranges::find(candidates_, transport, &Candidate::transport);
  for (const Staging staging : kEveryStaging) {
    candidate.failed[staging] |= blamed[staging];
    if (proved_[staging] && proved_[staging]->channel == candidate.channel)
      proved_[staging].reset();
  }
  candidate.channel.reset();
}

}  // namespace kvferry::core
