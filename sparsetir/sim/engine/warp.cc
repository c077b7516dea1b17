#include "warp.h"

#include <algorithm>
#include <climits>

#include "block.h"
#include "fault.h"

namespace sim {
namespace {

std::string describe_op(const Thread& thread) {
  static const char* const names[] = {"__syncwarp", "__shfl_sync", "__shfl_up_sync",
                                      "__shfl_down_sync", "__shfl_xor_sync"};
  return format("%s with mask 0x%08x at line %d", names[int(thread.op)], thread.mask, thread.line);
}

// A lane of the thread's mask that does not wait in the same operation, or -1. Lanes run from
// low to high, so the search from the top ends at once for all but the last to arrive.
int absent_lane(Thread& thread) {
  for (uint32_t rest = thread.mask; rest;) {
    int lane = kWarpSize - 1 - __builtin_clz(rest);
    rest &= ~(1u << lane);
    const Thread& other = thread.lanes()[lane];
    if (thread.warp() * kWarpSize + lane >= grid.thread_count ||
        other.status != Status::kAtWarpOp || other.op != thread.op || other.mask != thread.mask)
      return lane;
  }
  return -1;
}

// Each lane learns all that the others knew, so order carries through chains of barriers.
void order_lanes(Thread* lanes, uint32_t mask) {
  Time now = ++grid.now, known[kWarpSize] = {};
  for (int other = 0; other < kWarpSize; ++other) {
    if (mask >> other & 1) {
      known[other] = now;
      continue;
    }
    for (uint32_t rest = mask; rest; rest &= rest - 1)
      known[other] = std::max(known[other], lanes[lowest_lane(rest)].synced_with[other]);
  }
  for (uint32_t rest = mask; rest; rest &= rest - 1) {
    Thread& member = lanes[lowest_lane(rest)];
    std::copy_n(known, kWarpSize, member.synced_with);
    member.time = now;
  }
}

// Waits for the lanes of the thread's mask. The last to arrive does the operation for all.
void meet(Thread& thread) {
  thread.status = Status::kAtWarpOp;
  if (absent_lane(thread) >= 0) return wait_as(Status::kAtWarpOp);
  Thread* lanes = thread.lanes();
  if (thread.op == WarpOp::kSync) order_lanes(lanes, thread.mask);
  for (uint32_t rest = thread.mask; rest; rest &= rest - 1) {
    Thread& member = lanes[lowest_lane(rest)];
    member.result = lanes[member.source_lane].value;
    member.status = Status::kRunning;
  }
  wake_lanes(thread.mask);
  wait_as(Status::kRunning);
}

// As PTX defines shfl.sync: a source past the end of the lane's segment is the lane itself.
int source_lane(WarpOp op, int lane, int operand, int width) {
  int first = lane & -width, last = first + width - 1;
  operand &= kWarpSize - 1;
  if (op == WarpOp::kShuffle) return first + operand % width;
  if (op == WarpOp::kShuffleUp) return lane - operand >= first ? lane - operand : lane;
  int source = op == WarpOp::kShuffleDown ? lane + operand : lane ^ operand;
  return source <= last ? source : lane;
}

Thread& begin_op(WarpOp op, uint32_t mask, int line) {
  Thread& thread = *grid.current;
  thread.op = op;
  thread.mask = mask;
  thread.line = line;
  thread.source_lane = thread.lane();
  return thread;
}

}  // namespace

// The earliest line goes first, so that lanes inside a branch catch up with those after it.
void answer_active_mask(Thread* lanes, int count) {
  int line = INT_MAX;
  uint32_t active = 0;
  for (int lane = 0; lane < count; ++lane) {
    if (lanes[lane].status != Status::kAtActiveMask || lanes[lane].line > line) continue;
    if (lanes[lane].line < line) active = 0;
    line = lanes[lane].line;
    active |= 1u << lane;
  }
  for (uint32_t rest = active; rest; rest &= rest - 1) lanes[lowest_lane(rest)].result = active;
  wake_lanes(active);
}

void fail_stuck_warp(Thread& thread) {
  int lane = absent_lane(thread);
  const Thread& other = thread.lanes()[lane];
  std::string instead;
  if (thread.warp() * kWarpSize + lane >= grid.thread_count)
    instead = "is past the end of the block";
  else if (other.status == Status::kDone)
    instead = "has returned";
  else if (other.status == Status::kAtBarrier)
    instead = format("waits in __syncthreads at line %d", other.line);
  else
    instead = "waits in " + describe_op(other);
  fail(locate(format("divergent warp: %s is not reached by lane %d, which %s",
                     describe_op(thread).c_str(), lane, instead.c_str()),
              thread));
}

}  // namespace sim

using namespace sim;

void sim_sync_warp(unsigned mask, int line) {
  Thread& thread = begin_op(WarpOp::kSync, mask, line);
  // A lane outside the mask gains no order, so whatever relies on it shows as a race.
  if (mask >> thread.lane() & 1) meet(thread);
}

Size sim_shuffle(WarpOp op, int line, unsigned mask, Size value, int operand, int width) {
  Thread& thread = begin_op(op, mask, line);
  auto refuse = [&](const char* reason, int number) {
    fail_here("bad shuffle: " + describe_op(thread) + format(reason, number));
  };
  if (width < 1 || width > kWarpSize || (width & (width - 1)))
    refuse(" has width %d, which is not a power of two up to 32", width);
  if (!(mask >> thread.lane() & 1))
    refuse(" is called by lane %d, which is outside the mask", thread.lane());
  thread.source_lane = source_lane(op, thread.lane(), operand, width);
  if (!(mask >> thread.source_lane & 1))
    refuse(" reads lane %d, which is outside the mask", thread.source_lane);
  thread.value = value;
  meet(thread);
  return thread.result;
}

unsigned sim_active_mask(int line) {
  grid.current->line = line;
  wait_as(Status::kAtActiveMask);
  return grid.current->result;
}
