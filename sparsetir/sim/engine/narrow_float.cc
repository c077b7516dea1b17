// Conversions of 16-bit floats: 10 fraction bits make a half, and 7 a bfloat16.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "../include/abi.h"

namespace {

constexpr unsigned kSignBit = 0x8000;

int exponent_bias(int fraction_bits) { return (1 << (14 - fraction_bits)) - 1; }
unsigned infinity_bits(int fraction_bits) { return 0x7fff >> fraction_bits << fraction_bits; }

double power_of_two(int exponent) {
  unsigned long bits = static_cast<unsigned long>(exponent + 1023) << 52;
  double power;
  memcpy(&power, &bits, sizeof power);
  return power;
}

}  // namespace

float sim_widen(unsigned short bits, int fraction_bits) {
  unsigned magnitude = bits & ~kSignBit, infinity = infinity_bits(fraction_bits);
  int exponent = std::max<int>(magnitude >> fraction_bits, 1);
  unsigned significand = magnitude - ((exponent - 1) << fraction_bits);
  float value = significand * power_of_two(exponent - exponent_bias(fraction_bits) - fraction_bits);
  if (magnitude >= infinity) value = magnitude == infinity ? INFINITY : NAN;
  return bits & kSignBit ? -value : value;
}

// Rounds to nearest, ties to even. A carry out of the significand lands in the exponent.
unsigned short sim_narrow(double value, int fraction_bits) {
  if (std::isnan(value)) return 0x7fff;
  unsigned sign = std::signbit(value) ? kSignBit : 0;
  int bias = exponent_bias(fraction_bits);
  int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
  if (exponent > bias) return sign | infinity_bits(fraction_bits);
  unsigned significand = std::rint(std::fabs(value) * power_of_two(fraction_bits - exponent));
  return sign | (((exponent + bias - 1) << fraction_bits) + significand);
}
