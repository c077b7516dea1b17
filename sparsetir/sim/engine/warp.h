// Operations among the lanes of a warp.
#pragma once

#include "grid.h"

namespace sim {

// The warp operation that the thread is in, and its line.
std::string describe_op(const Thread& thread);

// Waits until all 32 lanes are at this matrix operation. `call` becomes the thread's `value`.
void meet_whole_warp(WarpOp op, int line, const void* call);

// Wakes the lanes that waited only for others that have since returned.
void complete_warp_ops(Thread* lanes, int count);

// Wakes one group of lanes that wait in __activemask, if any do. No other lane may be runnable.
void answer_active_mask(Thread* lanes, int count);

// Reports the lane that `thread` waits for in vain.
[[noreturn]] void fail_stuck_warp(Thread& thread);

}  // namespace sim
