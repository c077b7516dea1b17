#include "launch.h"

#include <algorithm>

#include "arrays.h"
#include "block.h"
#include "counts.h"
#include "fault.h"

namespace sim {
namespace {

struct LoadedKernel {
  const Kernel* kernel;
  // From cudaFuncSetAttribute; negative until that is called.
  long allowed_dynamic_bytes;
};

std::vector<LoadedKernel> loaded_kernels;

LoadedKernel& find_kernel(const void* function) {
  for (LoadedKernel& loaded : loaded_kernels)
    if (loaded.kernel->function == function) return loaded;
  fail_here("invalid launch of a function that is not a kernel");
}

[[noreturn]] void refuse_launch(const Kernel& kernel, const std::string& reason) {
  fail(format("invalid launch of kernel %s: %s", kernel.name, reason.c_str()));
}

void check_shape(const Kernel& kernel, const char* what, Index3 shape, Index3 limit) {
  if (shape.x - 1 >= limit.x || shape.y - 1 >= limit.y || shape.z - 1 >= limit.z)
    refuse_launch(kernel, format("the %s %s is not between (1, 1, 1) and %s", what,
                                 describe(shape).c_str(), describe(limit).c_str()));
}

void check_launch(const LoadedKernel& loaded, Index3 blocks, Index3 threads, Size dynamic_bytes) {
  const Kernel& kernel = *loaded.kernel;
  check_shape(kernel, "grid", blocks, {0x7fffffff, 65535, 65535});
  check_shape(kernel, "block", threads, {kMaxThreads, kMaxThreads, 64});
  unsigned count = threads.x * threads.y * threads.z;
  unsigned max_threads = std::min<unsigned>(kernel.max_threads, kMaxThreads);
  if (count > max_threads)
    refuse_launch(kernel,
                  format("a block has %u threads, and the limit is %u", count, max_threads));
  long allowed = loaded.allowed_dynamic_bytes;
  Size limit = allowed < 0 ? kDefaultSharedBytes : allowed;
  if (dynamic_bytes > limit)
    refuse_launch(kernel, format("it has %lu bytes of dynamic shared memory, and the limit is %lu",
                                 dynamic_bytes, limit));
}

}  // namespace

void use_kernels(const Kernel* table) {
  loaded_kernels.clear();
  for (; table->function; ++table) loaded_kernels.push_back({table, -1});
}

}  // namespace sim

using namespace sim;

void sim_allow_dynamic_shared(const void* function, long nbytes) {
  LoadedKernel& loaded = find_kernel(function);
  if (Size(nbytes) > kMaxSharedBytes)
    refuse_launch(*loaded.kernel,
                  format("it asks for %ld bytes of dynamic shared memory, and the limit is %lu",
                         nbytes, kMaxSharedBytes));
  loaded.allowed_dynamic_bytes = nbytes;
}

void sim_launch(const void* function, Index3 blocks, Index3 threads, Size dynamic_shared,
                void (*call)(void*), void* closure) {
  const LoadedKernel& loaded = find_kernel(function);
  check_launch(loaded, blocks, threads, dynamic_shared);
  begin_shared_memory(dynamic_shared,
                      loaded.allowed_dynamic_bytes < 0 ? kDefaultSharedBytes : kMaxSharedBytes);
  gridDim = blocks;
  blockDim = threads;
  grid.kernel = loaded.kernel;
  grid.launch_start = ++grid.now;
  grid.block_starts.clear();
  grid.thread_count = threads.x * threads.y * threads.z;
  for (int id = 0; id < grid.thread_count; ++id) {
    grid.threads[id].id = id;
    grid.threads[id].index = unflatten(id, threads);
  }
  count_launch_start();
  for (Size block = 0; block < Size(blocks.x) * blocks.y * blocks.z; ++block) {
    blockIdx = unflatten(block, blocks);
    run_block(call, closure);
    count_block_end();
  }
  count_launch_end();
}
