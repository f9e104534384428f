#pragma once

#include <mutex>
#include <string>
#include <thread>
#include <vector>

// Plain sockets on loopback, for speaking to a node in ways that no node would.

namespace kvferry::test {

class RawSocket {
 public:
  /// Connects to `127.0.0.1:port`.
  explicit RawSocket(const std::string& address);
  explicit RawSocket(int descriptor) : descriptor_(descriptor) {}
  ~RawSocket();
  RawSocket(const RawSocket&) = delete;
  RawSocket& operator=(const RawSocket&) = delete;

  int descriptor() const { return descriptor_; }
  void write(std::string_view bytes) const;
  /// Empty at the end. Throws std::runtime_error if nothing comes for a minute.
  std::string read_some() const;
  std::string read_to_end() const;

 private:
  int descriptor_;
};

/// Passes one connection on to `target`, and keeps what the client says.
class Relay {
 public:
  explicit Relay(const std::string& target);

  const std::string& address() const { return address_; }
  std::string overheard() const;

 private:
  void serve(const std::string& target);

  RawSocket listener_;
  std::string address_;
  mutable std::mutex mutex_;
  std::string overheard_;
  std::jthread thread_;
};

/// The address of each TCP socket on which this process listens.
std::vector<std::string> listening_hosts();

}  // namespace kvferry::test
