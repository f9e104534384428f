#pragma once

#include <functional>
#include <thread>

namespace kvferry {

/// A thread that leaves the process's signals to the program's own threads, as do those that it
/// starts. `name` has at most 15 characters.
std::thread start_thread(const char* name, std::function<void()> run);

}  // namespace kvferry
