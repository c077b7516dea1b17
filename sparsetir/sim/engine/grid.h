// The launch in progress: its shape, its running block and that block's threads.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "../include/abi.h"
#include "fiber.h"

extern "C" {
SIM_EXPORT inline sim::Index3 threadIdx __attribute__((used)), blockIdx __attribute__((used)),
    blockDim __attribute__((used)), gridDim __attribute__((used));
}

namespace sim {

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 1024;

// Ticks at every block and every barrier. An access bears the last tick that its thread saw.
using Time = uint64_t;

inline int lowest_lane(uint32_t lanes) { return __builtin_ctz(lanes); }

enum class Status { kNew, kRunning, kAtBarrier, kAtWarpOp, kAtActiveMask, kStopped, kDone };

struct Thread {
  int id;
  Index3 index;
  Status status;
  int stack;
  Context context;
  Time time;
  // What each lane of this warp did before this time is ordered before this thread.
  Time synced_with[kWarpSize];
  // While it is traced: the last basic block that it entered, as an offset into the kernel.
  uint32_t basic_block;

  // The operation that it waits in.
  int line;
  const void* barrier;
  WarpOp op;
  uint32_t mask;
  int source_lane;
  Size value, result;

  int warp() const { return id / kWarpSize; }
  int lane() const { return id % kWarpSize; }
  // Lane 0 of its warp.
  Thread* lanes() { return this - lane(); }
};

struct Grid {
  const Kernel* kernel = nullptr;
  int thread_count = 0;
  Thread threads[kMaxThreads] = {};
  // Null while the launcher or the scheduler runs.
  Thread* current = nullptr;

  Time now = 0, launch_start = 0, block_start = 0, last_barrier = 0;
  std::vector<Time> block_starts;
};

inline Grid grid;

Index3 unflatten(Size position, Index3 shape);
std::string describe(Index3 index);
// "block (1, 0, 0), thread (5, 0, 0)", for the given thread of the block that ran at `time`.
std::string describe_thread(int id, Time time);
// The problem, followed by the kernel, block and thread.
std::string locate(const std::string& problem, const Thread& thread);
// Fails in the name of the running thread, or else of the launcher.
[[noreturn]] void fail_here(const std::string& problem);

}  // namespace sim
