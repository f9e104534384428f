#pragma once

#include <list>
#include <optional>
#include <string>
#include <unordered_map>

#include "transport/connection.h"

namespace kvferry::transport {

/// A node's connections: a sender accepts them and a receiver dials them. It belongs to the node's
/// thread.
class Peers {
 public:
  Peers(net::EventLoop& loop, const NodeResources& node, Transports transports, net::Key key,
        PeerEvents& events);

  /// Takes a link that the node's listener has accepted.
  void accept(net::Link link);
  void dial(core::NodeId peer, const std::string& address);
  void hang_up(core::NodeId peer, const std::string& reason);
  /// Fails every connection.
  void close(const core::Failure& failure);

  /// Null unless it is up.
  Connection* find(core::NodeId peer);
  bool empty() const { return connections_.empty(); }
  bool lends_pools() const;

  Activity poll(core::Time now);
  core::Time next_timer() const;

 private:
  void on_greeted(Connection& connection);

  Transports transports_;
  net::Key key_;
  Connection::Context context_;
  std::list<Connection> connections_;
  std::unordered_map<core::NodeId, Connection*> latest_;
};

}  // namespace kvferry::transport
