// Moves shared and local arrays into the engine's memory, where they have names and bounds.
//
// The source is not edited. `__shared__` and `alignas` expand to a macro of their own line, which
// _outline.py defines. On a line that declares an array, that macro is SIM_DECLARE.
#pragma once

#include "language.cuh"

#define SIM_PASTE(a, b) a##b
#define SIM_JOIN(a, b) SIM_PASTE(a, b)
#define __shared__ SIM_JOIN(SIM_SHARED_, __LINE__)
#define alignas(n) SIM_JOIN(SIM_ALIGNAS_, __LINE__)(n)

// The first declaration uses up an `extern` that came before, and the last line turns the rest
// of the original declaration into a typedef in a scope of its own.
#define SIM_DECLARE(line, space, variable, name, alignment, ...)                                  \
  int sim_unused_##line;                                                                          \
  auto&& variable = sim::Storage<__VA_ARGS__>::declare(sim::Space::space, name, line, alignment); \
  if (false) typedef

namespace sim {

template <class T>
struct Storage {
  static constexpr Size kItemsize = sizeof(T);
  static SIM_UNCHECKED T& declare(Space space, const char* name, int line, Size alignment) {
    return *static_cast<T*>(sim_declare(space, name, line, sizeof(T), sizeof(T),
                                        alignment ? alignment : alignof(T)));
  }
};

template <class T, Size length>
struct Storage<T[length]> {
  static constexpr Size kItemsize = Storage<T>::kItemsize;
  static SIM_UNCHECKED T* declare(Space space, const char* name, int line, Size alignment) {
    return static_cast<T*>(sim_declare(space, name, line, length * sizeof(T), kItemsize,
                                       alignment ? alignment : alignof(T)));
  }
};

// The launch gives a dynamic array its length.
template <class T>
struct Storage<T[]> : Storage<T[1]> {};

}  // namespace sim
