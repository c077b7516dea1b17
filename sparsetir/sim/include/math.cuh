// Device mathematics, computed by the C library.
#pragma once

#include "language.cuh"

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

#define SIM_UNARY(name) extern "C" double name(double); extern "C" float name##f(float);
#define SIM_BINARY(name) \
  extern "C" double name(double, double); extern "C" float name##f(float, float);

SIM_UNARY(exp) SIM_UNARY(exp2) SIM_UNARY(exp10) SIM_UNARY(expm1)
SIM_UNARY(log) SIM_UNARY(log2) SIM_UNARY(log10) SIM_UNARY(log1p)
SIM_UNARY(sin) SIM_UNARY(cos) SIM_UNARY(tan) SIM_UNARY(asin) SIM_UNARY(acos) SIM_UNARY(atan)
SIM_UNARY(sinh) SIM_UNARY(cosh) SIM_UNARY(tanh) SIM_UNARY(asinh) SIM_UNARY(acosh) SIM_UNARY(atanh)
SIM_UNARY(floor) SIM_UNARY(ceil) SIM_UNARY(trunc) SIM_UNARY(round) SIM_UNARY(rint)
SIM_UNARY(nearbyint) SIM_UNARY(sqrt) SIM_UNARY(fabs) SIM_UNARY(erf) SIM_UNARY(erfc)
SIM_BINARY(pow) SIM_BINARY(fmod) SIM_BINARY(atan2) SIM_BINARY(hypot)
SIM_BINARY(fmax) SIM_BINARY(fmin) SIM_BINARY(copysign) SIM_BINARY(nextafter)
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);
extern "C" double ldexp(double, int);
extern "C" float ldexpf(float, int);

#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __powf powf
#define __fmaf_rn fmaf
#define isnan(x) __builtin_isnan(x)
#define isinf(x) (__builtin_isinf(x) != 0)
#define isfinite(x) __builtin_isfinite(x)

inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }

template <class T>
SIM_UNCHECKED T abs(T x) { return x <= 0 ? 0 - x : x; }

// As on the device, a NaN loses against a number.
template <class A, class B>
SIM_UNCHECKED auto max(A a, B b) { return a < b || a != a ? +b : +a; }
template <class A, class B>
SIM_UNCHECKED auto min(A a, B b) { return b < a || a != a ? +b : +a; }
