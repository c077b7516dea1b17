#include "block.h"

#include <algorithm>

#include "access.h"
#include "fault.h"
#include "signals.h"
#include "trace.h"
#include "warp.h"

namespace sim {
namespace {

constexpr long kMaxSteps = 1L << 30;

struct Scheduler {
  Context context;
  void (*call)(void*);
  void* closure;
  uint32_t runnable_lanes;
  // The last stack freed is the next one used, so threads that never wait all share one.
  std::vector<int> free_stacks;
  int stacks_used;
  long steps_left = kMaxSteps;
  std::string postponed_fault;
} scheduler;

void thread_main() {
  scheduler.call(scheduler.closure);
  scheduler.free_stacks.push_back(grid.current->stack);
  wait_as(Status::kDone);
}

int take_stack() {
  if (scheduler.free_stacks.empty()) return scheduler.stacks_used++;
  int stack = scheduler.free_stacks.back();
  scheduler.free_stacks.pop_back();
  return stack;
}

void resume(Thread& thread) {
  if (thread.status == Status::kNew) {
    thread.basic_block = 0;
    thread.stack = take_stack();
    thread.context = Fiber::start(thread.stack, thread_main);
  }
  thread.status = Status::kRunning;
  threadIdx = thread.index;
  grid.current = &thread;
  sim_switch_context(&scheduler.context, thread.context);
  grid.current = nullptr;
}

void run_warp(Thread* lanes, int count) {
  scheduler.runnable_lanes = ~0u >> (kWarpSize - count);
  for (int lane = 0; lane < count; ++lane) lanes[lane].time = grid.last_barrier;
  do {
    while (scheduler.runnable_lanes) {
      int lane = lowest_lane(scheduler.runnable_lanes);
      scheduler.runnable_lanes &= ~(1u << lane);
      resume(lanes[lane]);
    }
    complete_warp_ops(lanes, count);
    if (!scheduler.runnable_lanes) answer_active_mask(lanes, count);
  } while (scheduler.runnable_lanes);
  replay_warp(lanes->warp());
}

// Once no thread can run, either all have returned, or all wait at one barrier, or it is a fault.
bool all_at_barrier() {
  if (!scheduler.postponed_fault.empty()) fail(scheduler.postponed_fault);
  Thread *begin = grid.threads, *end = begin + grid.thread_count, *waiting = nullptr;
  for (Thread* thread = begin; thread != end; ++thread) {
    if (thread->status == Status::kAtWarpOp) fail_stuck_warp(*thread);
    if (thread->status == Status::kAtBarrier && !waiting) waiting = thread;
  }
  if (!waiting) return false;
  for (Thread* other = begin; other != end; ++other) {
    bool done = other->status == Status::kDone;
    if (!done && other->barrier == waiting->barrier) continue;
    std::string instead = done ? "has returned" : format("waits at line %d", other->line);
    fail(locate(format("divergent barrier: __syncthreads at line %d is not reached by thread %s, "
                       "which %s",
                       waiting->line, describe(other->index).c_str(), instead.c_str()),
                *waiting));
  }
  return true;
}

[[noreturn, gnu::cold, gnu::noinline]] void stop_stepping() {
  if (interrupted) fail("the run was interrupted");
  if (grid.current && !scheduler.postponed_fault.empty()) fail(scheduler.postponed_fault);
  fail_here(format("endless loop: no end after %ld steps", kMaxSteps));
}

}  // namespace

void run_block(void (*call)(void*), void* closure) {
  scheduler.call = call;
  scheduler.closure = closure;
  scheduler.free_stacks.clear();
  scheduler.stacks_used = 0;
  scheduler.postponed_fault.clear();
  reset_steps();
  grid.block_start = ++grid.now;
  grid.block_starts.push_back(grid.block_start);
  for (int id = 0; id < grid.thread_count; ++id) grid.threads[id].status = Status::kNew;
  do {
    grid.last_barrier = ++grid.now;
    for (int first = 0; first < grid.thread_count; first += kWarpSize)
      run_warp(grid.threads + first, std::min(kWarpSize, grid.thread_count - first));
  } while (all_at_barrier());
}

void wait_as(Status status) {
  settle_last_read();
  grid.current->status = status;
  sim_switch_context(&grid.current->context, scheduler.context);
}

void wake_lanes(uint32_t lanes) { scheduler.runnable_lanes |= lanes; }

void fail_later(const std::string& problem) {
  if (scheduler.postponed_fault.empty()) scheduler.postponed_fault = locate(problem, *grid.current);
  wait_as(Status::kStopped);
  __builtin_unreachable();
}

inline void count_step() {
  if (--scheduler.steps_left < 0 || interrupted.load(std::memory_order_relaxed)) stop_stepping();
}

void reset_steps() { scheduler.steps_left = kMaxSteps; }

}  // namespace sim

void sim_sync_threads(int line) {
  sim::grid.current->line = line;
  sim::grid.current->barrier = __builtin_return_address(0);
  sim::wait_as(sim::Status::kAtBarrier);
}
