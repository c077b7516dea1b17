// float4 and its kin, with the hardware's alignment.
#pragma once

#include "language.cuh"

namespace sim {

template <class V>
SIM_UNCHECKED void copy_vector(V* to, const V* from) {
  sim_access(from, sizeof(V), alignof(V), Access::kRead);
  sim_access(to, sizeof(V), alignof(V), Access::kWrite);
  __builtin_memmove(to, from, sizeof(V));
}

// g++ does not instrument a plain struct that is a call's argument or result, so a vector
// reports its own copies.
#define SIM_VECTOR_COPIES(V)                                       \
  V() = default;                                                   \
  SIM_UNCHECKED V(const V& other) { copy_vector(this, &other); }   \
  SIM_UNCHECKED V& operator=(const V& other) {                     \
    copy_vector(this, &other);                                     \
    return *this;                                                  \
  }

template <class T>
struct __align__(2 * sizeof(T)) Vector2 {
  T x, y;
  SIM_UNCHECKED Vector2(T x, T y) : x(x), y(y) {}
  SIM_VECTOR_COPIES(Vector2)
};

template <class T>
struct Vector3 {
  T x, y, z;
  SIM_UNCHECKED Vector3(T x, T y, T z) : x(x), y(y), z(z) {}
  SIM_VECTOR_COPIES(Vector3)
};

template <class T>
struct __align__(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Vector4 {
  T x, y, z, w;
  SIM_UNCHECKED Vector4(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  SIM_VECTOR_COPIES(Vector4)
};

}  // namespace sim

// The makers are templates so that a type which is not used costs no compile time.
#define SIM_VECTORS(name, T)                                                  \
  using name##2 = sim::Vector2<T>;                                            \
  using name##3 = sim::Vector3<T>;                                            \
  using name##4 = sim::Vector4<T>;                                            \
  template <class V = name##2>                                                \
  SIM_UNCHECKED V make_##name##2(T x, T y) { return V(x, y); }                \
  template <class V = name##3>                                                \
  SIM_UNCHECKED V make_##name##3(T x, T y, T z) { return V(x, y, z); }        \
  template <class V = name##4>                                                \
  SIM_UNCHECKED V make_##name##4(T x, T y, T z, T w) { return V(x, y, z, w); }

SIM_VECTORS(char, signed char)
SIM_VECTORS(uchar, unsigned char)
SIM_VECTORS(short, short)
SIM_VECTORS(ushort, unsigned short)
SIM_VECTORS(int, int)
SIM_VECTORS(uint, unsigned)
SIM_VECTORS(longlong, long long)
SIM_VECTORS(ulonglong, unsigned long long)
SIM_VECTORS(float, float)
SIM_VECTORS(double, double)
