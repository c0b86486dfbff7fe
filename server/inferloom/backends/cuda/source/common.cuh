// What every kernel is written with: the batch's tables, the element types, and the functions of the loop description.
//
// Kernels are compiled without contraction, so a fused multiply-add happens where fma is written and nowhere else.
// That is why two kernels that do the same sums in the same order give the same bits.
#pragma once
#include <hardware.cuh>

using word = long long;
using unsigned_word = unsigned long long;

#define UNROLLED _Pragma("unroll")
#define EACH_LANE(count) UNROLLED for (int lane = 0; lane < (count); lane++)

// One request's table, and the running step's row in it. See lowering/stage.py and kernels.py.
struct Request {
  word* table;
  const word* row;

  DEVICE word argument(int place) const { return read_constant(row + place); }
  DEVICE word units() const { return argument(0); }
  // The units of the requests before this one.
  DEVICE word start() const { return argument(1); }

  // The first failure is the one that is kept. Later steps still run, on values that a failed check has made harmless.
  DEVICE void fail(word check, word first = 0, word second = 0) const {
    if (atomicCAS(reinterpret_cast<unsigned_word*>(table), 0ull, unsigned_word(check)) != 0) return;
    write(table + 1, first);
    write(table + 2, second);
  }
};

// In memory, the number of requests and then their tables.
struct Batch {
  word* memory;
  int words, row;

  DEVICE word count() const { return read_constant(memory); }

  DEVICE Request request(word number) const {
    word* table = memory + 1 + number * words;
    return {table, table + row};
  }

  // The request that has the unit-th of the batch's `total` units. The first guess is right if all are of one size.
  DEVICE Request owner(word unit, word total) const {
    int low = 0, high = count(), guess = (unit + 0.5f) / total * high;
    for (guess = guess < high ? guess : high - 1; high - low > 1; guess = (low + high) / 2) {
      const word start = request(guess).start(), end = start + request(guess).units();
      if (unit >= start) low = guess + (unit >= end);
      if (unit < end) high = guess + (unit >= start);
    }
    return request(low);
  }
};

// Neighbouring elements that move as one.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Pack { T at[COUNT]; };

template <class T> DEVICE T zero() { return {}; }

struct Truth { unsigned char bits; };

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;
template <class T> constexpr bool IS_REAL = IS_SAME<T, float> || IS_SAME<T, double>;

template <class To, class From> DEVICE To viewed(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &x, sizeof(x));
  return result;
}

// Tells a generic lambda something at compile time.
template <bool VALUE> struct Known { static constexpr bool IS_SO = VALUE; };

DEVICE word divide_up(word a, word b) { return unsigned_word(a + b - 1) / unsigned_word(b); }

// From the type that is stored to the type that is computed with, and back.
template <class T> DEVICE T widen(T x) { return x; }
DEVICE bool widen(Truth x) { return x.bits != 0; }
DEVICE float widen(BFloat16 x) { return viewed<float>(unsigned(x.bits) << 16); }

template <class To, class From> DEVICE To narrow(From x) {
  if constexpr (IS_SAME<To, Truth>) {
    return {x != From(0)};
  } else if constexpr (IS_SAME<To, Half>) {
    return to_half(float(x));
  } else if constexpr (IS_SAME<To, BFloat16>) {
    const unsigned bits = viewed<unsigned>(float(x));
    return {static_cast<unsigned short>((x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000) >> 16)};
  } else if constexpr (IS_REAL<From> && !IS_REAL<To>) {
    return IS_SAME<To, unsigned_word> && x > 0 ? To(x) : To(word(x));
  } else {
    return To(x);
  }
}

// `x` of the lane whose number differs from this one's in the bits of `mask`.
template <class T> DEVICE T exchange(T x, int mask) {
  if constexpr (sizeof(T) == 8) return viewed<T>(__shfl_xor_sync(~0u, viewed<unsigned_word>(x), mask));
  else if constexpr (IS_REAL<T>) return __shfl_xor_sync(~0u, x, mask);
  else return T(__shfl_xor_sync(~0u, unsigned(x), mask));
}

// `x` combined over a team, which is one warp or the whole block. Every member gets the result.
template <int TEAM, class T, class Combine> DEVICE T across(T x, Combine combine) {
  UNROLLED for (int mask = 16; mask; mask /= 2) x = combine(x, exchange(x, mask));
  if constexpr (TEAM > 32) {
    auto& warps = shared_memory<T[TEAM / 32]>();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = warps[0];
    UNROLLED for (int warp = 1; warp < TEAM / 32; warp++) x = combine(x, warps[warp]);
    __syncthreads();
  }
  return x;
}

// Each function in this namespace renders the one of its name in the loop description. Integers wrap round.
namespace term {

#define WRAPPING(name, sign)                                                                                         \
  template <class T> DEVICE T name(T a, T b) {                                                                       \
    if constexpr (IS_REAL<T>) return a sign b;                                                                       \
    else return T(unsigned_word(a) sign unsigned_word(b));                                                           \
  }
WRAPPING(add, +)
WRAPPING(subtract, -)
WRAPPING(multiply, *)

template <class T> DEVICE T negate(T x) {
  if constexpr (IS_REAL<T>) return -x;
  else return subtract(T(0), x);
}

template <class T> DEVICE T divide(T a, T b) {
  if constexpr (IS_REAL<T>) return a / b;
  else return b == 0 ? a : T(-1) < T(0) && b == T(-1) ? negate(a) : T(a / b);
}

template <class T> DEVICE T absolute(T x) { return x < T(0) ? negate(x) : x; }
DEVICE float absolute(float x) { return fabsf(x); }
DEVICE double absolute(double x) { return fabs(x); }

template <class T> DEVICE T minimum(T a, T b) { return b < a || b != b ? b : a; }
template <class T> DEVICE T maximum(T a, T b) { return b > a || b != b ? b : a; }
DEVICE float maximum(float a, float b) { return maximum_or_nan(a, b); }
template <class T> DEVICE bool less(T a, T b) { return a < b; }
template <class T> DEVICE bool at_most(T a, T b) { return a <= b; }
template <class T> DEVICE bool equal(T a, T b) { return a == b; }
template <class T> DEVICE T both(T a, T b) { return a & b; }
template <class T> DEVICE T shift_right(T a, T b) { return a >> b; }
template <class T> DEVICE T either(T a, T b) { return a | b; }
template <class T> DEVICE T where(bool condition, T a, T b) { return condition ? a : b; }

#define FROM_LIBRARY(name, function)                                                                                 \
  template <class... Rest> DEVICE float name(float x, Rest... rest) { return ::function##f(x, rest...); }            \
  template <class... Rest> DEVICE double name(double x, Rest... rest) { return ::function(x, rest...); }
FROM_LIBRARY(atan, atan)
FROM_LIBRARY(ceil, ceil)
FROM_LIBRARY(cos, cos)
FROM_LIBRARY(erf, erf)
FROM_LIBRARY(erfc, erfc)
FROM_LIBRARY(exp, exp)
FROM_LIBRARY(expm1, expm1)
FROM_LIBRARY(floor, floor)
FROM_LIBRARY(fmod, fmod)
FROM_LIBRARY(log, log)
FROM_LIBRARY(log1p, log1p)
FROM_LIBRARY(multiply_add, fma)
FROM_LIBRARY(pow, pow)
FROM_LIBRARY(round, rint)
FROM_LIBRARY(sin, sin)
FROM_LIBRARY(sqrt, sqrt)
FROM_LIBRARY(tanh, tanh)
FROM_LIBRARY(quick_tanh, tanh)

template <class T> DEVICE T sigmoid(T x) { return T(1) / (T(1) + term::exp(-x)); }

DEVICE double gelu(double x) { return x * 0.5 * term::erfc(x * -0.70710678118654752); }

// The library's erfc would take longer than the product before it. This is a minimax fit of the logarithm of the normal
// distribution's tail, and is off by at most 1.5e-7 times the larger of 1 and |x|.
DEVICE float gelu(float x) {
  constexpr float FIT[] = {1.5018687e-5f, -6.90182278e-5f, -4.17725299e-4f, 7.41794566e-3f,
                           -5.27247004e-2f, -0.45914191f,  -1.15111136f,    -1.0f};
  float exponent = -8.58871203e-7f;
  UNROLLED for (int i = 0; i < 8; i++) exponent = fmaf(exponent, fabsf(x), FIT[i]);
  const float tail = quick_exp2(exponent);
  return x * (x < 0 ? tail : 1 - tail);
}

}  // namespace term
