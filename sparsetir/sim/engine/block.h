// Runs the threads of one block, each until it must wait, and holds them at __syncthreads.
#pragma once

#include <string>

#include "grid.h"

namespace sim {

void run_block(void (*call)(void*), void* closure);

// Suspends the running thread until another, or the scheduler, wakes it.
void wait_as(Status status);
// Makes the given lanes of the running warp runnable.
void wake_lanes(uint32_t lanes);

// Stops the running thread for good. The others go on as far as they can, in case one of them
// shows the cause, and then the block fails with this problem.
[[noreturn]] void fail_later(const std::string& problem);

// Called for each basic block of the CUDA file, so that an endless loop ends.
void count_step();
void reset_steps();

}  // namespace sim
