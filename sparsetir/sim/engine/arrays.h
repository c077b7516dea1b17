// The shared and local arrays that kernels declare.
#pragma once

#include "memory.h"

namespace sim {

// sm_80: a block has 48 KiB of shared memory, or up to 163 KiB if its kernel asks.
constexpr Size kDefaultSharedBytes = 48 << 10, kMaxSharedBytes = 163 << 10;

// `limit` is for the static and the dynamic arrays together.
void begin_shared_memory(Size dynamic_bytes, Size limit);
void forget_arrays();

}  // namespace sim
