// What a compiled CUDA file and the engine know of each other.
#pragma once

#define SIM_EXPORT __attribute__((visibility("default")))

namespace sim {

using Size = unsigned long;

struct Index3 {
  unsigned x, y, z;
};

enum class Access { kRead, kWrite, kAtomic, kAtomicExchange, kCompareAndSwap };
enum class Space { kGlobal, kShared, kDynamicShared, kLocal };
enum class WarpOp { kSync, kShuffle, kShuffleUp, kShuffleDown, kShuffleXor };

// A row of the table of kernels. A null function ends the table.
struct Kernel {
  const void* function;
  const char* name;
  unsigned max_threads;
};

}  // namespace sim

extern "C" {

// Device code.
SIM_EXPORT void sim_access(const volatile void* address, sim::Size size, sim::Size alignment,
                           sim::Access access);
SIM_EXPORT void* sim_declare(sim::Space space, const char* name, int line, sim::Size nbytes,
                             sim::Size itemsize, sim::Size alignment);
SIM_EXPORT void sim_sync_threads(int line);
SIM_EXPORT void sim_sync_warp(unsigned mask, int line);
SIM_EXPORT sim::Size sim_shuffle(sim::WarpOp op, int line, unsigned mask, sim::Size value,
                                 int operand, int width);
SIM_EXPORT unsigned sim_active_mask(int line);
SIM_EXPORT float sim_widen(unsigned short bits, int fraction_bits);
SIM_EXPORT unsigned short sim_narrow(double value, int fraction_bits);

// The host launcher.
SIM_EXPORT sim::Size sim_device_pointer(sim::Size host_address);
SIM_EXPORT sim::Size sim_device_integer(sim::Size value);
SIM_EXPORT void sim_allow_dynamic_shared(const void* function, long nbytes);
SIM_EXPORT void sim_launch(const void* function, sim::Index3 grid, sim::Index3 block,
                           sim::Size dynamic_shared, void (*call)(void*), void* closure);
SIM_EXPORT void sim_launcher_error(const char* const* parts, int count);
}
