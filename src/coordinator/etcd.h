#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/types.h"
#include "net/address.h"
#include "net/event_loop.h"

namespace kvferry::coordinator {

/// No member of the cluster gave a usable answer in time. What was asked may still have happened.
class EtcdError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The few calls of etcd's v3 JSON gateway that an election needs, over plain HTTP. Each blocks,
/// tries the members in turn, and throws EtcdError by its deadline. One thread uses it.
class Etcd {
 public:
  enum class LeaseId : int64_t {};

  /// `urls` are `http://host:port`; others throw std::invalid_argument. `patience` is how long one
  /// member may take over a call.
  Etcd(const std::vector<std::string>& urls, core::Duration patience);

  LeaseId grant(std::chrono::seconds duration, core::Time deadline);
  /// How long the lease now lasts, which may be more than was asked for. Zero if it has expired.
  std::chrono::seconds renew(LeaseId lease, core::Time deadline);
  /// Deletes its keys too.
  void revoke(LeaseId lease, core::Time deadline);

  /// The lease that a key lives by; nothing if there is no such key.
  std::optional<LeaseId> lease_of(const std::string& key, core::Time deadline);
  /// Does nothing if the key exists.
  void create(const std::string& key, const std::string& value, LeaseId lease, core::Time deadline);

 private:
  /// The number at `pointer` in the answer, if there is one.
  std::optional<int64_t> call(const char* method, const std::string& body, const char* pointer,
                              core::Time deadline);

  std::vector<net::Address> members_;
  size_t current_ = 0;  // the last that answered
  core::Duration patience_;
  net::EventLoop loop_;
};

}  // namespace kvferry::coordinator
