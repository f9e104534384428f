#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "kvferry/coordinator.h"

namespace kvferry::coordinator {

/// Runs a CoordinatorMachine behind a listener, on a thread of its own. Safe to use from any other.
class Server {
 public:
  /// `election` is the one through which it leads, if any.
  explicit Server(const CoordinatorOptions& options, const std::string& election = {});
  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  const std::string& address() const { return address_; }
  void close();

  // These two are for an elected one, until it is closed.
  /// Whether a later leader has made itself known since the last call.
  bool take_deposed();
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
