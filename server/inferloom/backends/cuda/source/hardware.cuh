// Everything that only a GPU can do. The emulated device replaces this file and runs all the others unchanged.
// It includes no header, so NVRTC needs no toolkit.
#pragma once

#define DEVICE __device__ __forceinline__

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

DEVICE float widen(Half x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

DEVICE Half to_half(float x) {
  Half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}

// A T as the widest words that its alignment allows. Left to itself, the compiler moves halves one by one.
template <int BYTES> struct Widest;
template <> struct Widest<1> { using Type = unsigned char; };
template <> struct Widest<2> { using Type = unsigned short; };
template <> struct Widest<4> { using Type = unsigned; };
template <> struct Widest<8> { using Type = unsigned long long; };
template <> struct Widest<16> { using Type = uint4; };
template <class T> struct Words { typename Widest<alignof(T)>::Type at[sizeof(T) / alignof(T)]; };

// Kernels reach global memory through these two, and through copy_async.
template <class T> DEVICE T read(const T* address) {
  const Words<T> words = *reinterpret_cast<const Words<T>*>(address);
  T value;
  memcpy(&value, &words, sizeof(T));
  return value;
}

template <class T> DEVICE void write(T* address, T value) {
  Words<T> words;
  memcpy(&words, &value, sizeof(T));
  if constexpr (alignof(T) == 16) {
#pragma unroll
    for (int i = 0; i < sizeof(T) / 16; i++) {
      const uint4 part = words.at[i];
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                   :: "l"(__cvta_generic_to_global(address) + 16 * i), "r"(part.x), "r"(part.y), "r"(part.z), "r"(part.w)
                   : "memory");
    }
  } else {
    *reinterpret_cast<Words<T>*>(address) = words;
  }
}

// The block's shared memory, whose size is given at the launch.
template <class T> DEVICE T& shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

DEVICE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// Starts to fill 16 aligned bytes of shared memory with the first `bytes` at the aligned `source`, and then zeros.
DEVICE void copy_async(void* target, const void* source, int bytes) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)), "r"(bytes) : "memory");
#else
  if (bytes == 16) {
    *static_cast<uint4*>(target) = *static_cast<const uint4*>(source);
  } else {
    *static_cast<uint4*>(target) = uint4{0, 0, 0, 0};
#pragma unroll 1
    for (int i = 0; i < bytes; i++) static_cast<char*>(target)[i] = static_cast<const char*>(source)[i];
  }
#endif
}

// Makes a group of the copies that this thread has started since the last one.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the latest PENDING.
template <int PENDING> DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// Four 8x8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8, and receives from each matrix the
// elements 2 * (l % 4) and the next of row l / 4, or of that column when TRANSPOSED.
template <bool TRANSPOSED> DEVICE void load_matrices(unsigned (&parts)[4], const void* row) {
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3]) : "r"(shared_address(row)) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3]) : "r"(shared_address(row)) : "memory");
  }
}

// sums (16x8) += a (16x16) . b (16x8), on a warp's tensor cores. From sm_80 on.
#define MULTIPLY_MATRICES(Type, name)                                                                                \
  DEVICE void multiply_matrices(Type, float (&sums)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {   \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                                      \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                   \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));                             \
  }
MULTIPLY_MATRICES(Half, "f16")
MULTIPLY_MATRICES(BFloat16, "bf16")
