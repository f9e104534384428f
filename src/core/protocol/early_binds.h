#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/protocol/messages.h"

namespace kvferry::core {

/// The Binds of receivers that have named this sender, and came before its offers.
class EarlyBinds {
 public:
  /// False if that link has too many.
  bool add(LinkId link, const Bind& bind) {
    std::set<std::string>& requests = by_link_[link];
    if (requests.size() == kMaxPendingTransfers) return false;
    requests.insert(bind.request);
    binds_[{bind.request, link}] = bind;
    return true;
  }

  void remove(LinkId link, const Abort& abort) {
    const auto it = binds_.find({abort.request, link});
    if (it == binds_.end() || it->second.route.from != abort.route.from) return;
    by_link_.at(link).erase(abort.request);
    binds_.erase(it);
  }

  void remove_all(LinkId link) {
    const auto requests = by_link_.extract(link);
    if (requests.empty()) return;
    for (const std::string& request : requests.mapped()) binds_.erase({request, link});
  }

  std::vector<std::pair<LinkId, Bind>> take(const std::string& request) {
    std::vector<std::pair<LinkId, Bind>> taken;
    auto it = binds_.lower_bound({request, {}});
    for (; it != binds_.end() && it->first.first == request; it = binds_.erase(it)) {
      by_link_.at(it->first.second).erase(request);
      taken.emplace_back(it->first.second, std::move(it->second));
    }
    return taken;
  }

 private:
  std::map<std::pair<std::string, LinkId>, Bind> binds_;
  std::map<LinkId, std::set<std::string>> by_link_;
};

}  // namespace kvferry::core
