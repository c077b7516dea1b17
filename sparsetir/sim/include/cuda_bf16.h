// Stands in for CUDA's header of this name.
#pragma once

#include "narrow_float.cuh"

using __nv_bfloat16 = sim::NarrowFloat<7>;
using __nv_bfloat162 = sim::Vector2<__nv_bfloat16>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
SIM_NARROW_VECTOR4(nv_bfloat16)

inline nv_bfloat162 make_bfloat162(nv_bfloat16 x, nv_bfloat16 y) { return nv_bfloat162(x, y); }
inline float __bfloat162float(nv_bfloat16 x) { return x; }
inline nv_bfloat16 __float2bfloat16(float x) { return x; }
inline nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
inline nv_bfloat16 __double2bfloat16(double x) { return x; }
inline unsigned short __bfloat16_as_ushort(nv_bfloat16 x) { return x.bits; }
inline short __bfloat16_as_short(nv_bfloat16 x) { return x.bits; }
SIM_REINTERPRET(__ushort_as_bfloat16, nv_bfloat16, unsigned short)
SIM_REINTERPRET(__short_as_bfloat16, nv_bfloat16, short)
