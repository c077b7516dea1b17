// A thread's position, barriers and warp operations.
#pragma once

#include "language.cuh"

// Const, so that reading them is not instrumented.
extern "C" SIM_EXPORT const sim::Index3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

#define __syncthreads() sim_sync_threads(__LINE__)
#define __activemask() sim_active_mask(__LINE__)

SIM_UNCHECKED void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  sim_sync_warp(mask, line);
}

#define SIM_SHUFFLE(name, op)                                                              \
  template <class T>                                                                       \
  SIM_UNCHECKED T name(unsigned mask, T value, int operand, int width = warpSize,          \
                       int line = __builtin_LINE()) {                                      \
    static_assert(sizeof(T) <= sizeof(sim::Size), "a shuffle moves at most 8 bytes");      \
    return sim::bit_cast<T>(sim_shuffle(sim::WarpOp::op, line, mask,                       \
                                        sim::bit_cast<sim::Size>(value), operand, width)); \
  }

SIM_SHUFFLE(__shfl_sync, kShuffle)
SIM_SHUFFLE(__shfl_up_sync, kShuffleUp)
SIM_SHUFFLE(__shfl_down_sync, kShuffleDown)
SIM_SHUFFLE(__shfl_xor_sync, kShuffleXor)
