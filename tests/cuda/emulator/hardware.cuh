// Stands in for the back end's hardware.cuh and for CUDA's built-in names, so that kernels compile as plain C++.
#pragma once
#include "machine.h"

#define __device__
#define __global__
#define __launch_bounds__(threads, blocks)
#define DEVICE inline

// Standard headers would take longer to compile than most kernels do.
extern "C" {
void* memcpy(void*, const void*, machine::Size);
#define OF_ONE(name) double name(double); float name##f(float);
OF_ONE(ceil) OF_ONE(cos) OF_ONE(erf) OF_ONE(erfc) OF_ONE(exp) OF_ONE(exp2) OF_ONE(expm1) OF_ONE(fabs) OF_ONE(floor)
OF_ONE(atan) OF_ONE(log) OF_ONE(log1p) OF_ONE(rint) OF_ONE(sin) OF_ONE(sqrt) OF_ONE(tanh)
#define OF_TWO(name) double name(double, double); float name##f(float, float);
OF_TWO(fmax) OF_TWO(fmod) OF_TWO(pow)
double fma(double, double, double);
float fmaf(float, float, float);
}

inline void __syncthreads() { machine::block_barrier(); }
inline void __syncwarp() { machine::warp_barrier(); }

template <class T> T __shfl_xor_sync(unsigned, T x, int mask) {
  unsigned long long bits = 0;
  memcpy(&bits, &x, sizeof(x));
  bits = machine::shuffle(bits, mask);
  memcpy(&x, &bits, sizeof(x));
  return x;
}

template <class T> T* global(long long address) { return reinterpret_cast<T*>(address); }

template <class T> T read(const T* address) {
  machine::check_global(address, sizeof(T), alignof(T));
  return *address;
}

template <class T> T read_constant(const T* address) {
  machine::check_global(address, sizeof(T), alignof(T), true);
  return *address;
}

template <class T> void write(T* address, T value) {
  machine::check_global(address, sizeof(T), alignof(T));
  *address = value;
}

// Threads take turns, so nothing comes between the read and the write.
template <class T> T atomicCAS(T* address, T expected, T value) {
  const T found = read(address);
  if (found == expected) write(address, value);
  return found;
}

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
inline float widen(Half x) { return machine::from_half(x.bits); }
inline Half to_half(float x) { return {machine::to_half(x)}; }

inline unsigned to_tf32(unsigned bits) { return (bits & 0x7F800000) == 0x7F800000 ? bits : bits + 0x1000 & ~0x1FFFu; }
inline float quick_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float maximum_or_nan(float a, float b) { return b > a || b != b ? b : a; }
using machine::await_previous_kernel;
template <class T> T* kept(T* pointer) { return pointer; }
inline int opaque(int count) { return count; }
inline unsigned warp_number() { return threadIdx.x / 32; }

template <class T> T& shared_memory() { return *static_cast<T*>(machine::shared_memory(sizeof(T))); }

using machine::commit_copies, machine::copy_async;
inline void copy_async(void* target, const void* source, bool exists) { copy_async(target, source, exists ? 16 : 0); }
template <int PENDING> void await_copies() { machine::await_copies(PENDING); }

template <bool TRANSPOSED> void load_matrices(unsigned (&parts)[4], const void* row) {
  machine::load_matrices(parts, row, TRANSPOSED);
}

constexpr machine::Type type_of(Half) { return machine::F16; }
constexpr machine::Type type_of(BFloat16) { return machine::BF16; }
constexpr machine::Type type_of(float) { return machine::TF32; }

template <class T> void multiply_matrices(T, float (&sums)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
  machine::multiply_matrices(type_of(T{}), sums, a, b_low, b_high);
}

template <class T> void multiply_matrices(T, int (&sums)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
  float exact[4] = {};
  machine::multiply_matrices(T(-1) < 0 ? machine::S8 : machine::U8, exact, a, b_low, b_high);
  for (int i = 0; i < 4; i++) sums[i] += int(exact[i]);
}

inline unsigned masked_into(unsigned a, unsigned mask, unsigned bits) { return a & mask | bits; }

inline unsigned rescaled_pair(unsigned pair, unsigned factors) {
  using machine::from_half;
  const auto one = [&](unsigned x) { return machine::to_half((from_half(x) - from_half(factors >> 16)) * from_half(factors)); };
  return one(pair) | unsigned(one(pair >> 16)) << 16;
}

using machine::commit_products, machine::publish_to_warpgroups;
inline void begin_products() {}
inline void settle(float&) {}
template <int PENDING> void await_products() { machine::await_products(PENDING); }

template <class T, int N> void start_product(T, float (&sums)[N][4], const void* a, const void* b, int step) {
  machine::start_product(type_of(T{}), sums[0], 8 * N, (const char*)a + 32 * step, (const char*)b + 32 * step);
}
