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
  explicit Server(const CoordinatorOptions& options);
  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  const std::string& address() const { return address_; }
  void close();

 private:
  class Service;

  std::string address_;
  int process_;
  std::mutex closing_;
  std::unique_ptr<Service> service_;
  std::thread thread_;
};

}  // namespace kvferry::coordinator
