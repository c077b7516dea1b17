// Stacks that take turns on one OS thread.
#pragma once

#include <cstdint>

namespace sim {

// A suspended flow of control: its stack pointer, with the saved registers on top.
using Context = void*;

extern "C" void sim_switch_context(Context* save, Context resume);

class Fiber {
 public:
  // One for each thread of the largest block, and one for the launcher.
  static constexpr int kCount = 1025;
  static constexpr int kLauncher = kCount - 1;

  // Maps the stacks, once for the process. Says whether there was room.
  static bool reserve_stacks();
  // A context that calls `entry` on the given stack. `entry` must not return.
  static Context start(int stack, void (*entry)());

  static bool holds(int stack, uintptr_t address) { return address - bottom(stack) < kStackBytes; }

 private:
  // Not a power of two, so that the tops of the stacks fall in different cache sets.
  static constexpr uintptr_t kStackBytes = (1 << 20) + 4096 + 320;
  static uintptr_t bottom(int stack) { return stacks_ + stack * kStackBytes; }
  static inline uintptr_t stacks_ = 0;
};

}  // namespace sim
