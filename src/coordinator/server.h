#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "kvferry/coordinator.h"
#include "net/token.h"

namespace kvferry::coordinator {

/// Runs a CoordinatorMachine behind a listener, on a thread of its own. Safe to use from any other.
class Server {
 public:
  explicit Server(const CoordinatorOptions& options)
      : Server(options, net::find_key(options.token, options.insecure, options.token_file), {}) {}
  /// One that leads through an election, with the key that it has kept up as a standby.
  Server(const CoordinatorOptions& options, const net::Key& key, const std::string& election);
  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  const std::string& address() const { return address_; }
  void close();

  // These two are for an elected one, until it is closed.
  /// The latest term of those that other leaders have made known since the last call, or 0.
  int64_t take_rival_term();
  /// Its lease has run out, and it knows of no other leader.
  void set_unconfirmed(bool unconfirmed);

 private:
  class Service;

  std::string address_;
  int process_;
  std::mutex closing_;
  std::unique_ptr<Service> service_;
  std::thread thread_;
};

}  // namespace kvferry::coordinator
