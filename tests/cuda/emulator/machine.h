// What kernels and the emulated machine know of each other.
#pragma once

struct Index { unsigned x, y, z; };
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace machine {

using Size = __SIZE_TYPE__;

// Each of these stops the launch with a fault where a GPU would fail, hang or give an undefined result.
void check_global(const void* address, Size size, Size alignment);
void* shared_memory(Size size);
void block_barrier();
void warp_barrier();
unsigned long long shuffle(unsigned long long value, int mask);
void copy_async(void* target, const void* source, int bytes);
void commit_copies();
void await_copies(int pending);
void load_matrices(unsigned* parts, const void* row, bool transposed);
void multiply_matrices(bool is_bfloat16, float* sums, const unsigned* a, unsigned b_low, unsigned b_high);
float from_half(unsigned short bits);
unsigned short to_half(float x);

}  // namespace machine
