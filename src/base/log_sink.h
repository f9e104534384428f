#pragma once

#include <string>

#include "base/log.h"

namespace kvferry::log {

/// Takes a printable line. It runs on the thread that logs, so it must not wait.
using Sink = void (*)(Level level, std::string line);

/// From now on, lines of level `least` and above go to `sink` in place of standard error.
void redirect(Sink sink, Level least);

}  // namespace kvferry::log
