// Atomic operations. A thread is never interrupted inside one, so plain code is atomic.
#pragma once

#include "language.cuh"

namespace sim {

template <class T>
struct Operand {
  using Type = T;
};

template <class T>
SIM_UNCHECKED T begin_atomic(T* address, Access access) {
  sim_access(address, sizeof(T), sizeof(T), access);
  return bit_cast<T>(*address);
}

template <class T>
SIM_UNCHECKED void end_atomic(T* address, T value) {
  __builtin_memcpy(address, &value, sizeof(T));
}

}  // namespace sim

#define SIM_ATOMIC(name, access, result)                                   \
  template <class T>                                                       \
  SIM_UNCHECKED T name(T* address, typename sim::Operand<T>::Type value) { \
    T old = sim::begin_atomic(address, sim::Access::access);               \
    sim::end_atomic<T>(address, result);                                   \
    return old;                                                            \
  }

SIM_ATOMIC(atomicAdd, kAtomic, old + value)
SIM_ATOMIC(atomicMax, kAtomic, old < value ? value : old)
SIM_ATOMIC(atomicMin, kAtomic, value < old ? value : old)
SIM_ATOMIC(atomicExch, kAtomicExchange, value)

template <class T>
SIM_UNCHECKED T atomicCAS(T* address, typename sim::Operand<T>::Type expected,
                          typename sim::Operand<T>::Type value) {
  T old = sim::begin_atomic(address, sim::Access::kCompareAndSwap);
  if (old == expected) sim::end_atomic(address, value);
  return old;
}
