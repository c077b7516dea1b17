#include "grid.h"

#include <algorithm>

#include "access.h"
#include "fault.h"

namespace sim {

Index3 unflatten(Size position, Index3 shape) {
  return {unsigned(position % shape.x), unsigned(position / shape.x % shape.y),
          unsigned(position / shape.x / shape.y)};
}

std::string describe(Index3 index) { return format("(%u, %u, %u)", index.x, index.y, index.z); }

std::string describe_thread(int id, Time time) {
  const auto& starts = grid.block_starts;
  Size block = std::upper_bound(starts.begin(), starts.end(), time) - starts.begin() - 1;
  return "block " + describe(unflatten(block, gridDim)) + ", thread " +
         describe(grid.threads[id].index);
}

std::string locate(const std::string& problem, const Thread& thread) {
  return problem + "\n  in kernel " + grid.kernel->name + ", " +
         describe_thread(thread.id, grid.now);
}

void fail_here(const std::string& problem) {
  // If the last read raced, that is the likely cause.
  settle_last_read();
  fail(grid.current ? locate(problem, *grid.current) : problem + "\n  in the host launcher");
}

}  // namespace sim
