#pragma once

#include <vector>

#include "kernels/copy/copy.h"

// The two back ends. Everything but their tests goes through copy.h, move.h, store.h and indices.h.

namespace kvferry::kernels {

struct Expansion;
struct Move;
struct Store;

/// A Copy of a transfer's, whose slots need no checks.
struct BlockCopy {
  std::span<const PlaneBatch> batches;
  BlockRoutes routes;
  int64_t tokens = 0;
};

namespace cpu {

enum class InstructionSet { kPortable, kAvx2, kAvx512 };

/// Streaming stores pass the caches by, and save reading the lines that they replace.
enum class Stores { kCached, kStreaming };

/// Those that this processor has, the best last.
const std::vector<InstructionSet>& instruction_sets();

void run(const Copy& copy, Stores stores, InstructionSet instructions = instruction_sets().back());
void run(const BlockCopy& copy, Stores stores,
         InstructionSet instructions = instruction_sets().back());

}  // namespace cpu

namespace cuda {

/// Loads the copy's kernels onto the current GPU. Left to the first launch, that can wait for the
/// whole GPU.
void load_copy();

void run(const Copy& copy, const gpu::Executor& executor);
void run(const BlockCopy& copy, const gpu::Executor& executor);
void run(const Move& move, const gpu::Executor& executor);
void run(const Store& store, const gpu::Executor& executor);
void run(const Expansion& expansion, const gpu::Executor& executor);

}  // namespace cuda

}  // namespace kvferry::kernels
