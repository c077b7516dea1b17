#include "signals.h"

#include <pthread.h>
#include <signal.h>

#include "grid.h"

namespace sim {
namespace {

pthread_t engine_thread;
struct sigaction outer_trap, outer_interrupt;

// x86 traps on an integer division for which a GPU returns an unspecified value.
void on_arithmetic_trap(int) {
  if (pthread_equal(pthread_self(), engine_thread))
    fail_here("integer division by zero, or of the least integer by -1");
  // Another OS thread's trap recurs, and goes where it would have gone.
  sigaction(SIGFPE, &outer_trap, nullptr);
}

// Python's handler only takes a note, and raises KeyboardInterrupt once the run has returned.
void on_interrupt(int number) {
  interrupted = true;
  outer_interrupt.sa_handler(number);
}

bool is_plain_handler(const struct sigaction& action) {
  return !(action.sa_flags & SA_SIGINFO) && action.sa_handler != SIG_DFL &&
         action.sa_handler != SIG_IGN;
}

}  // namespace

void catch_signals() {
  engine_thread = pthread_self();
  struct sigaction trap = {};
  trap.sa_handler = on_arithmetic_trap;
  // The handler does not return, so the signal must not be left blocked.
  trap.sa_flags = SA_NODEFER;
  sigaction(SIGFPE, &trap, &outer_trap);

  sigaction(SIGINT, nullptr, &outer_interrupt);
  if (!is_plain_handler(outer_interrupt)) return;
  struct sigaction interrupt = outer_interrupt;
  interrupt.sa_handler = on_interrupt;
  sigaction(SIGINT, &interrupt, nullptr);
}

void release_signals() {
  sigaction(SIGFPE, &outer_trap, nullptr);
  if (is_plain_handler(outer_interrupt)) sigaction(SIGINT, &outer_interrupt, nullptr);
  interrupted = false;
}

}  // namespace sim
