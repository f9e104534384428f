#pragma once

#include <vector>

#include "kernels/copy.h"

// The two back ends of the copy. Everything but their tests goes through copy.h.

namespace kvferry::kernels {

namespace cpu {

enum class InstructionSet { kPortable, kAvx2, kAvx512 };

/// Streaming stores pass the caches by, and save reading the lines that they replace.
enum class Stores { kCached, kStreaming };

/// Those that this processor has, the best last.
const std::vector<InstructionSet>& instruction_sets();

void run(const Copy& copy, Stores stores, InstructionSet instructions = instruction_sets().back());

}  // namespace cpu

namespace cuda {

/// Loads the copy's kernels onto the current GPU. Left to the first launch, that can wait for the
/// whole GPU.
void load_copy();

void run(const Copy& copy, const Executor& executor);

}  // namespace cuda

}  // namespace kvferry::kernels
