// Stands in for CUDA's header of this name.
#pragma once

#include "narrow_float.cuh"

using __half = sim::NarrowFloat<10>;
using __half2 = sim::Vector2<__half>;
using half = __half;
using half2 = __half2;
SIM_NARROW_VECTOR4(half)

inline half2 make_half2(half x, half y) { return half2(x, y); }
inline float __half2float(half x) { return x; }
inline half __float2half(float x) { return x; }
inline half __float2half_rn(float x) { return x; }
inline half __double2half(double x) { return x; }
inline unsigned short __half_as_ushort(half x) { return x.bits; }
inline short __half_as_short(half x) { return x.bits; }
SIM_REINTERPRET(__ushort_as_half, half, unsigned short)
SIM_REINTERPRET(__short_as_half, half, short)
