// What half and nv_bfloat16 have in common.
#pragma once

#include "math.cuh"
#include "vectors.cuh"

namespace sim {

// The copies are written out because g++ does not instrument a plain struct that is a call's
// argument or result.
template <int fraction_bits>
struct NarrowFloat {
  unsigned short bits;

  NarrowFloat() = default;
  NarrowFloat(double value) : bits(sim_narrow(value, fraction_bits)) {}
  NarrowFloat(const NarrowFloat& other) : bits(other.bits) {}
  NarrowFloat(const volatile NarrowFloat& other) : bits(other.bits) {}
  void operator=(const NarrowFloat& other) volatile { bits = other.bits; }
  operator float() const volatile { return sim_widen(bits, fraction_bits); }

#define SIM_NARROW_OPERATOR(op)                                                     \
  friend NarrowFloat operator op(NarrowFloat a, NarrowFloat b) {                    \
    return static_cast<double>(a) op static_cast<double>(b);                        \
  }                                                                                 \
  friend void operator op##=(NarrowFloat& a, NarrowFloat b) { a = a op b; }

  SIM_NARROW_OPERATOR(+)
  SIM_NARROW_OPERATOR(-)
  SIM_NARROW_OPERATOR(*)
  SIM_NARROW_OPERATOR(/)
  friend NarrowFloat operator-(NarrowFloat a) { return -static_cast<float>(a); }
};

}  // namespace sim

// TVM defines this template further down. Its copies would look like four accesses of two bytes,
// with no demand on alignment, so each of its uses is specialized ahead of it.
template <class T, class Pair>
struct half4_bfloat164;

#define SIM_NARROW_VECTOR4(T)                                          \
  template <>                                                          \
  struct half4_bfloat164<T, sim::Vector2<T>> : sim::Vector4<T> {       \
    using sim::Vector4<T>::Vector4;                                    \
  };

#define SIM_NARROW_FUNCTION(name, result)                                              \
  template <int f>                                                                     \
  sim::NarrowFloat<f> name(sim::NarrowFloat<f> value) { float x = value; return result; }

SIM_NARROW_FUNCTION(hexp, expf(x))
SIM_NARROW_FUNCTION(hexp2, exp2f(x))
SIM_NARROW_FUNCTION(hexp10, exp10f(x))
SIM_NARROW_FUNCTION(hlog, logf(x))
SIM_NARROW_FUNCTION(hlog2, log2f(x))
SIM_NARROW_FUNCTION(hlog10, log10f(x))
SIM_NARROW_FUNCTION(hsin, sinf(x))
SIM_NARROW_FUNCTION(hcos, cosf(x))
SIM_NARROW_FUNCTION(htanh, tanhf(x))
SIM_NARROW_FUNCTION(hsqrt, sqrtf(x))
SIM_NARROW_FUNCTION(hrsqrt, rsqrtf(x))
SIM_NARROW_FUNCTION(hfloor, floorf(x))
SIM_NARROW_FUNCTION(hceil, ceilf(x))
SIM_NARROW_FUNCTION(htrunc, truncf(x))
SIM_NARROW_FUNCTION(hrint, rintf(x))
SIM_NARROW_FUNCTION(__habs, fabsf(x))

inline bool __hgt(float a, float b) { return a > b; }
inline bool __hlt(float a, float b) { return a < b; }
inline bool __hisnan(float x) { return x != x; }

template <int f>
sim::NarrowFloat<f> __hfma(sim::NarrowFloat<f> a, sim::NarrowFloat<f> b, sim::NarrowFloat<f> c) {
  return fma(a, b, c);
}
