#pragma once

#include <cerrno>
#include <cstdio>
#include <string_view>
#include <system_error>

namespace kvferry::cli {

/// Writes at once, even to a pipe. Throws if the text was lost, as on a full disk.
inline void write(std::FILE* stream, std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stream) != text.size() || std::fflush(stream) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write the output");
  }
}

}  // namespace kvferry::cli
