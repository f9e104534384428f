#pragma once

#include <memory>
#include <string>

#include "kvferry/export.h"

namespace kvferry {

namespace coordinator {
class Server;
}

struct CoordinatorOptions {
  /// `host:port` or `[v6]:port`; port 0 takes a free one.
  std::string listen = "127.0.0.1:0";
  /// As in Options.
  std::string token = {};
  bool insecure = false;
  std::string metrics = {};
  std::string token_file = {};
};

/// Pairs offers with reservations and records who holds which pages, on a thread of its own. No
/// byte of a cache passes through it.
class KVFERRY_API Coordinator {
 public:
  /// Throws std::invalid_argument for a malformed address, std::runtime_error if it cannot listen.
  explicit Coordinator(const CoordinatorOptions& options = {});

  /// What to give to senders and receivers as `Options::coordinator`.
  const std::string& address() const;

  /// Stops serving. Transfers that are already paired go on.
  void close();

 private:
  std::shared_ptr<coordinator::Server> server_;
};

}  // namespace kvferry
