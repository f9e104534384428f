#pragma once

#include <string>

#include "bench/shapes.h"

namespace kvferry::bench {

/// What one of `tp` ranks keeps of the model that a Hugging Face config.json describes. Throws
/// std::runtime_error with the key that is missing or wrong.
Shape read_config(const std::string& path, int tp);

std::string describe(const Shape& shape);

}  // namespace kvferry::bench
