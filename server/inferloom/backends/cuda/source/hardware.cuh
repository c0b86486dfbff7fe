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

// Rounded to the ten bits of fraction that tensor cores read. They would otherwise cut the others off. From sm_80 on.
DEVICE unsigned to_tf32(unsigned bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// One instruction, good to two units in the last place. A subnormal result is 0.
DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float maximum_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return b > a || b != b ? b : a;
#endif
}

// From sm_90 on a kernel starts while the one before it runs, and may read only tables and weights until this returns.
// Some block of every kernel must call it, or the next kernel would not wait for those before this one.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A T as the widest words that its alignment allows. Left to itself, the compiler moves halves one by one.
template <int BYTES> struct Widest;
template <> struct Widest<1> { using Type = unsigned char; };
template <> struct Widest<2> { using Type = unsigned short; };
template <> struct Widest<4> { using Type = unsigned; };
template <> struct Widest<8> { using Type = uint2; };
template <> struct Widest<16> { using Type = uint4; };
template <class T> struct Words { typename Widest<alignof(T)>::Type at[sizeof(T) / alignof(T)]; };

// An address from a table. Not told where it points, the compiler would use slower instructions.
template <class T> DEVICE T* global(long long address) { return static_cast<T*>(__cvta_global_to_generic(address)); }

// Kernels reach global memory through these three, and through copy_async.
template <class T> DEVICE T read(const T* address) {
  const Words<T> words = *reinterpret_cast<const Words<T>*>(address);
  T value;
  memcpy(&value, &words, sizeof(T));
  return value;
}

// For what no kernel writes. The compiler may move such a read ahead of any store or wait.
template <class T> DEVICE T read_constant(const T* address) {
  Words<T> words;
#pragma unroll
  for (int i = 0; i < sizeof(T) / alignof(T); i++) words.at[i] = __ldg(reinterpret_cast<const Words<T>*>(address)->at + i);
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

// The same pointer. Left to itself, the compiler would compute it afresh at every use, from its 64-bit terms.
template <class T> DEVICE T* kept(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Tells the compiler that a whole warp has this value, which then needs no register in each thread.
DEVICE unsigned warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// A loop's first count, from a whole warp. For Turing the assembler unrolls a loop of a few known turns though it is
// told not to, and then spills.
DEVICE int opaque(int count) {
#if __CUDA_ARCH__ >= 800
  return count;
#else
  return __shfl_sync(~0u, count, 0);
#endif
}

// The block's shared memory, whose size is given at the launch.
template <class T> DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

DEVICE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// Starts to fill 16 aligned bytes of shared memory with the first `bytes` at the aligned `source`, and then zeros.
// With no bytes, nothing need be at `source`.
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

// The same for 16 bytes or none, in fewer instructions.
DEVICE void copy_async(void* target, const void* source, bool exists) {
#if __CUDA_ARCH__ >= 800
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }"
               :: "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)), "r"(int(exists)) : "memory");
#else
  *static_cast<uint4*>(target) = exists ? read(static_cast<const uint4*>(source)) : uint4{0, 0, 0, 0};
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

// sums (16x8) += a (16 rows of 32 bytes) . b (8 columns of 32 bytes), on a warp's tensor cores. Floats count as TF32.
#define MULTIPLY_MATRICES(Type, shape, name)                                                                         \
  DEVICE void multiply_matrices(Type, float (&sums)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {   \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." name "." name ".f32 "                                     \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                   \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));                             \
  }
#if __CUDA_ARCH__ >= 800
MULTIPLY_MATRICES(Half, "m16n8k16", "f16")
MULTIPLY_MATRICES(BFloat16, "m16n8k16", "bf16")
MULTIPLY_MATRICES(float, "m16n8k8", "tf32")
#else
// Turing takes half the depth at a time, and has no other type.
DEVICE void multiply_matrices(Half, float (&sums)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};\n"
               "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}
#endif

// The same for bytes, exactly. B is signed. Turing takes a quarter of the work at a time.
#if __CUDA_ARCH__ >= 800
#define MULTIPLY_BYTES(name)                                                                                         \
  "mma.sync.aligned.m16n8k32.row.col.s32." name ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
#else
#define QUARTER(name, sums, a, b) "mma.sync.aligned.m8n8k16.row.col.s32." name ".s8.s32 " sums ", " a ", " b ", " sums ";\n"
#define MULTIPLY_BYTES(name)                                                                                         \
  QUARTER(name, "{%0, %1}", "{%4}", "{%8}") QUARTER(name, "{%2, %3}", "{%5}", "{%8}")                                \
  QUARTER(name, "{%0, %1}", "{%6}", "{%9}") QUARTER(name, "{%2, %3}", "{%7}", "{%9}")
#endif
#define MULTIPLY_INTEGERS(Type, name)                                                                                \
  DEVICE void multiply_matrices(Type, int (&sums)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {     \
    asm volatile(MULTIPLY_BYTES(name) : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));                             \
  }
MULTIPLY_INTEGERS(signed char, "s8")
MULTIPLY_INTEGERS(unsigned char, "u8")

// (a & mask) | bits. Given two constants, the compiler would take two instructions.
DEVICE unsigned masked_into(unsigned a, unsigned mask, unsigned bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(a) : "r"(mask), "r"(bits));
  return a;
}

// (x - offset) * scale for both of a pair of halves. `factors` holds the scale and then the offset.
DEVICE unsigned rescaled_pair(unsigned pair, unsigned factors) {
  asm("{ .reg .b16 low, high; .reg .b32 scales, offsets;\n"
      "mov.b32 {low, high}, %1; mov.b32 scales, {low, low}; mov.b32 offsets, {high, high};\n"
      "sub.rn.f16x2 %0, %0, offsets; mul.rn.f16x2 %0, %0, scales; }" : "+r"(pair) : "r"(factors));
  return pair;
}

// The rest is for sm_90 alone, where a warpgroup of four warps multiplies straight from shared memory, asynchronously.

// Between a thread's writes to shared memory and the barrier after which a warpgroup reads them.
DEVICE void publish_to_warpgroups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of this warpgroup's groups of products but the latest PENDING.
template <int PENDING> DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// After the last wait, so that the compiler reads no sum before it.
DEVICE void settle(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }

// Describes the step-th 32 bytes of lines of 128 bytes with the 128-byte swizzle, in groups of eight lines.
DEVICE unsigned long long matrix_descriptor(const void* start, int step) {
  return 0x4000'0040ull << 32 | (shared_address(start) / 16 & 0x3FFF) + (0x1'0000 + 2 * step);
}

#define SUMS_16(j) "+f"(s[j][0]), "+f"(s[j][1]), "+f"(s[j][2]), "+f"(s[j][3]),                                       \
                   "+f"(s[j + 1][0]), "+f"(s[j + 1][1]), "+f"(s[j + 1][2]), "+f"(s[j + 1][3])
#define SUMS_32(j) SUMS_16(j), SUMS_16(j + 2)
#define SUMS_64(j) SUMS_32(j), SUMS_32(j + 4)
#define SUMS_128(j) SUMS_64(j), SUMS_64(j + 8)
#define SUMS_192(j) SUMS_128(j), SUMS_64(j + 16)
#define SUMS_256(j) SUMS_128(j), SUMS_128(j + 16)
#define TEN(n) ", %" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9"
#define PLACES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define THIRTY PLACES_16 ", %8, %9" TEN(1) TEN(2)
#define PLACES_32 PLACES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PLACES_64 THIRTY ", %30, %31"
#define PLACES_128 THIRTY TEN(3) TEN(4) TEN(5) ", %60, %61, %62, %63"
#define NINETY THIRTY TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8)
#define PLACES_192 NINETY ", %90, %91, %92, %93, %94, %95"
#define PLACES_256 NINETY TEN(9) TEN(10) TEN(11) ", %120, %121, %122, %123, %124, %125, %126, %127"

// Starts sums (64 x COLUMNS) += a (64x16) . b (16 x COLUMNS). Each warp has 16 rows, laid out as above.
#define START_PRODUCT(Type, name, COLUMNS, descriptors)                                                              \
  DEVICE void start_product(Type, float (&s)[COLUMNS / 8][4], const void* a, const void* b, int step) {              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." name "." name                               \
                 " {" PLACES_##COLUMNS "}, " descriptors ", 1, 1, 1, 0, 0;"                                          \
                 : SUMS_##COLUMNS(0) : "l"(matrix_descriptor(a, step)), "l"(matrix_descriptor(b, step)) : "memory"); \
  }
#define START_PRODUCTS(COLUMNS, descriptors)                                                                         \
  START_PRODUCT(Half, "f16", COLUMNS, descriptors) START_PRODUCT(BFloat16, "bf16", COLUMNS, descriptors)
START_PRODUCTS(16, "%8, %9")
START_PRODUCTS(32, "%16, %17")
START_PRODUCTS(64, "%32, %33")
START_PRODUCTS(128, "%64, %65")
START_PRODUCTS(192, "%96, %97")
START_PRODUCTS(256, "%128, %129")
