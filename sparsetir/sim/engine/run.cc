// The engine's entry point. One run at a time: the caller holds a lock.

#include <pthread.h>
#include <signal.h>

#include "arrays.h"
#include "block.h"
#include "fault.h"
#include "globals.h"
#include "launch.h"

namespace sim {
namespace {

using Launcher = int (*)(void* self, void* args, int count, void* result);

struct Run {
  Launcher launcher;
  void* args;
  int arg_count;
  const Region* regions;
  Size region_count;
  pthread_t os_thread;
  struct sigaction outer_handler;
  std::string fault;
} run;

// x86 traps on an integer division for which a GPU returns an unspecified value.
void on_arithmetic_trap(int) {
  if (pthread_equal(pthread_self(), run.os_thread))
    fail_here("integer division by zero, or of the least integer by -1");
  // Another OS thread's trap recurs, and goes where it would have gone.
  sigaction(SIGFPE, &run.outer_handler, nullptr);
}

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
                                          int arg_count, const Region* regions, Size region_count) {
  run = {launcher, args, arg_count, regions, region_count, pthread_self()};
  use_kernels(kernels);
  struct sigaction handler = {};
  handler.sa_handler = on_arithmetic_trap;
  // The handler does not return, so the signal must not be left blocked.
  handler.sa_flags = SA_NODEFER;
  sigaction(SIGFPE, &handler, &run.outer_handler);
  run.fault = catch_fault(run_launcher);
  sigaction(SIGFPE, &run.outer_handler, nullptr);
  grid.current = nullptr;
  // Loading a library takes steps too, and must not fail.
  reset_steps();
  forget_arrays();
  memory.release_all();
  return run.fault.empty() ? nullptr : run.fault.c_str();
}
