#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/types.h"

namespace kvferry::coordinator {

/// No member of the cluster gave a usable answer in time. What was asked may still have happened.
class EtcdError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct EtcdCluster {
  /// Each is `http://host:port` or `https://host:port`.
  std::vector<std::string> urls;
  // In PEM, and optional: whom to trust in place of the system's authorities, and who we are.
  std::string ca_file;
  std::string cert_file;
  std::string key_file;

  bool empty() const { return urls.empty(); }
};

/// The few calls of etcd's v3 JSON gateway that an election needs. Each blocks, tries the members
/// in turn, and throws EtcdError by its deadline. One thread uses it.
class Etcd {
 public:
  enum class LeaseId : int64_t {};

  /// `patience` is how long one member may take over a call. Throws std::invalid_argument for a bad
  /// URL, and std::runtime_error without libcurl.
  Etcd(const EtcdCluster& cluster, core::Duration patience);

  LeaseId grant(std::chrono::seconds duration, core::Time deadline);
  /// How long the lease now lasts, which may be more than was asked for. Zero if it has expired.
  std::chrono::seconds renew(LeaseId lease, core::Time deadline);
  /// Deletes its keys too.
  void revoke(LeaseId lease, core::Time deadline);

  struct Holder {
    /// That the key lives by.
    LeaseId lease{};
    /// At which the key was made. It only ever rises.
    int64_t revision = 0;
  };

  /// Nothing if there is no such key.
  std::optional<Holder> holder_of(const std::string& key, core::Time deadline);
  /// Does nothing if the key exists.
  void create(const std::string& key, const std::string& value, LeaseId lease, core::Time deadline);

  /// Empty if there is no such key.
  std::string get(const std::string& key, core::Time deadline);
  /// For good.
  void put(const std::string& key, const std::string& value, core::Time deadline);

  /// The address from which the last call was made.
  std::string own_host() const;

 private:
  std::string post(const std::string& url, const std::string& body, core::Duration timeout);
  /// Returns an answer that has come from etcd.
  std::string call(const char* method, const std::string& body, core::Time deadline);

  std::vector<std::string> members_;
  size_t current_ = 0;  // the last that answered
  core::Duration patience_;
  std::vector<char> error_;  // where libcurl says why a call failed
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace kvferry::coordinator
