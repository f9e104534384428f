#pragma once

#include <stdexcept>
#include <string>

/// Guards an invariant, never input, and stays on in release builds. Breaking one stops the node
/// or coordinator, and not the program that it is a guest in.
#define KVFERRY_ASSERT(condition)                                                  \
  ((condition) ? void()                                                            \
               : throw std::logic_error("broken invariant in " __FILE_NAME__ ":" + \
                                        std::to_string(__LINE__) + ": " #condition))
