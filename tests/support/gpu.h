#pragma once

#include <gtest/gtest.h>

#include "gpu/device.h"

/// Leaves a test as skipped, not as passed, on a machine without a GPU.
#define KVFERRY_SKIP_WITHOUT_GPU() \
  if (::kvferry::gpu::count() == 0) GTEST_SKIP() << "needs a GPU"
