#pragma once

#include <sys/types.h>

#include <optional>

#include "net/address.h"

// Who owns the other end of a connection within this machine.

namespace kvferry::net {

/// Empty if that end has closed. It may take milliseconds.
std::optional<uid_t> find_peers_user(const Address& own, const Address& theirs);

/// Its two steps. The first takes microseconds, but a sandbox's kernel may not answer it; the
/// second reads the kernel's whole table.
std::optional<uid_t> ask_for_user(const Address& own, const Address& theirs);
std::optional<uid_t> find_user_in_table(const Address& own, const Address& theirs);

}  // namespace kvferry::net
