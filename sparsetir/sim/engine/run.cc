// The engine's entry point. One run at a time: the caller holds a lock.

#include "access.h"
#include "arrays.h"
#include "block.h"
#include "counts.h"
#include "fault.h"
#include "globals.h"
#include "launch.h"
#include "signals.h"
#include "trace.h"

namespace sim {
namespace {

using Launcher = int (*)(void* self, void* args, int count, void* result);

struct Run {
  Launcher launcher;
  void* args;
  int arg_count;
  const Region* regions;
  Size region_count;
  std::string fault;
} run;

void run_launcher() {
  mirror_regions(run.regions, run.region_count);
  Size result[2] = {};
  if (run.launcher(nullptr, run.args, run.arg_count, result) != 0) fail("the launcher failed");
  copy_writes_out();
}

}  // namespace
}  // namespace sim

using namespace sim;

void sim_launcher_error(const char* const* parts, int count) {
  std::string message = "the launcher refused the call: ";
  for (int i = 0; i < count; ++i) message += parts[i];
  fail(std::move(message));
}

// Returns the fault, which lasts until the next run, or null.
extern "C" SIM_EXPORT const char* sim_run(Launcher launcher, const Kernel* kernels, void* args,
                                          int arg_count, const Region* regions, Size region_count,
                                          bool profile) {
  run = {launcher, args, arg_count, regions, region_count};
  use_kernels(kernels);
  reset_counts(profile);
  catch_signals();
  run.fault = catch_fault(run_launcher);
  release_signals();
  grid.current = nullptr;
  // Loading a library takes steps too, and must not fail.
  reset_steps();
  forget_last_read();
  forget_arrays();
  stop_tracing();
  memory.release_all();
  return run.fault.empty() ? nullptr : run.fault.c_str();
}

extern "C" SIM_EXPORT const char* sim_counts() { return counts_as_json().c_str(); }
