// The calls that g++'s sanitizers put into the CUDA file. Their own libraries are not linked.

#include "access.h"
#include "block.h"
#include "fault.h"
#include "trace.h"

using namespace sim;

#define SIM_ACCESS_HOOKS(name, access)                                                            \
  SIM_EXPORT void __tsan_##name##1(void* p) { check_access(Size(p), 1, 1, access); }              \
  SIM_EXPORT void __tsan_##name##2(void* p) { check_access(Size(p), 2, 2, access); }              \
  SIM_EXPORT void __tsan_##name##4(void* p) { check_access(Size(p), 4, 4, access); }              \
  SIM_EXPORT void __tsan_##name##8(void* p) { check_access(Size(p), 8, 8, access); }              \
  SIM_EXPORT void __tsan_##name##16(void* p) { check_access(Size(p), 16, 8, access); }            \
  SIM_EXPORT void __tsan_##name##_range(void* p, long n) { check_access(Size(p), n, 1, access); }

extern "C" {

SIM_EXPORT void __tsan_init() {}
SIM_ACCESS_HOOKS(read, Access::kRead)
SIM_ACCESS_HOOKS(write, Access::kWrite)

void sim_access(const volatile void* address, Size size, Size alignment, Access access) {
  check_access(Size(address), size, alignment, access);
}

SIM_EXPORT void __sanitizer_cov_trace_pc() {
  count_step();
  trace_block(Size(__builtin_return_address(0)));
}

// For an array that stays on the stack, since it was declared without `alignas`. The first
// argument starts with the place in the source.
SIM_EXPORT void __ubsan_handle_out_of_bounds(void* details, void*) {
  struct Place {
    const char* file;
    unsigned line;
  };
  unsigned line = static_cast<Place*>(details)->line;
  fail_here(format("out-of-bounds index of an array at line %u", line));
}
}
