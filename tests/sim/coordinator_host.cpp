#include "sim/coordinator_host.h"

namespace kvferry::sim {

CoordinatorHost::CoordinatorHost(Network& network) : network_(network) {
  name = "coordinator";
  network.add(*this);
}

bool CoordinatorHost::idle() const { return machine_.pending_claims() == 0; }

core::CoordinatorMachine& CoordinatorHost::machine() {
  machine_.set_time(network_.clock_of(*this));
  return machine_;
}

void CoordinatorHost::on_message(Connection& connection, const core::Message& message) {
  const core::LinkId link{connection.number};
  links_.try_emplace(link, &connection);
  machine().on_message(link, message);
  deliver();
}

void CoordinatorHost::on_closed(Connection& connection) {
  machine().on_link_down(core::LinkId{connection.number}, "the connection closed");
  deliver();
}

void CoordinatorHost::on_timer() {
  machine().on_timer();
  deliver();
}

void CoordinatorHost::deliver() {
  for (core::Delivery& delivery : machine_.take_deliveries()) {
    Connection& connection = *links_.at(delivery.link);
    if (!delivery.message) {
      network_.close(connection, *this);
    } else if (connection.open[connection.end_of(*this)]) {
      network_.send(connection, *this, std::move(*delivery.message));
    }
  }
  network_.set_timer(*this, machine_.next_timer());
}

}  // namespace kvferry::sim
