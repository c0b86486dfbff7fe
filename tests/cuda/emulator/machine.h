// What kernels and the emulated machine know of each other.
#pragma once

struct Index { unsigned x, y, z; };
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace machine {

using Size = __SIZE_TYPE__;
enum Type { F16, BF16, TF32, S8, U8 };

// Each of these stops the launch with a fault where a GPU would fail, hang or give an undefined result.
void check_global(const void* address, Size size, Size alignment, bool is_constant = false);
void await_previous_kernel();
void* shared_memory(Size size);
void block_barrier();
void warp_barrier();
unsigned long long shuffle(unsigned long long value, int mask);
void copy_async(void* target, const void* source, int bytes);
void commit_copies();
void await_copies(int pending);
void load_matrices(unsigned* parts, const void* row, bool transposed);
void multiply_matrices(Type type, float* sums, const unsigned* a, unsigned b_low, unsigned b_high);
void publish_to_warpgroups();
void start_product(Type type, float* sums, int columns, const void* a, const void* b);
void commit_products();
void await_products(int pending);
float from_half(unsigned short bits);
unsigned short to_half(float x);

}  // namespace machine
