// An emulated GPU. It runs one block at a time, with a fiber for each thread, and is as unkind as the rules allow:
//
// - A warp runs as far ahead of the others as barriers let it, and a thread as far ahead of its warp. They go first
//   to last in one block and last to first in the next, so a missing barrier gives wrong numbers.
// - Shared memory starts as NaN, and so does the target of an asynchronous copy until the copy is awaited.
// - A warpgroup's product reads shared memory only when it is awaited, and finds NaN where a copy is not yet published.
// - Until a thread has awaited the previous kernel it may touch only the tables and the weights.
// - Every access to global memory must be aligned, and lie wholly inside one buffer.
//
// It says nothing about speed, or about races between blocks.
#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <vector>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace machine {
namespace {

constexpr int WARP = 32, MOST_THREADS = 1024;
constexpr Size STACK_BYTES = (256 << 10) + 320, MOST_SHARED_BYTES = 227 << 10;
constexpr unsigned char POISON = 0xFF;

#ifdef __x86_64__
// Ten times as fast as swapcontext, which calls the operating system.
struct Fiber { void* stack; };

__attribute__((naked, noipa)) void switch_fibers(Fiber& from, Fiber& to) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);"
      "mov (%rsi), %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax");
}

void prepare(Fiber& fiber, char* stack, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + STACK_BYTES) - 2;
  *top = reinterpret_cast<void*>(entry);
  fiber.stack = top - 6;
}
#else
using Fiber = ucontext_t;

void switch_fibers(Fiber& from, Fiber& to) { swapcontext(&from, &to); }

void prepare(Fiber& fiber, char* stack, void (*entry)()) {
  getcontext(&fiber);
  fiber.uc_stack.ss_sp = stack;
  fiber.uc_stack.ss_size = STACK_BYTES;
  makecontext(&fiber, entry, 0);
}
#endif

struct Buffer { uintptr_t start, end, is_constant; };
struct Copy { void* target; const void* source; int bytes; };
struct Product { Type type; float* sums; int columns; Size a, b; };
struct Barrier { unsigned waiting, round; };

struct Thread {
  Fiber fiber;
  bool is_done;
  // The barrier that it waits at, and in which round.
  const Barrier* barrier;
  unsigned round;
  std::vector<Copy> uncommitted;
  std::deque<std::vector<Copy>> groups;
  // The chunks that it has filled since it last published them.
  std::vector<Size> unpublished;
  std::vector<Product> started;
  std::deque<std::vector<Product>> products;
  bool has_awaited;
};

// What a lane brings to an instruction that the whole warp executes.
struct Offer { const void* instruction; const void* operands[3]; void* result; };
struct Warp { Barrier barrier; Offer offers[WARP]; };

Fiber scheduler;
Thread threads[MOST_THREADS];
Warp warps[MOST_THREADS / WARP];
Barrier block;
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
alignas(64) unsigned char shared[MOST_SHARED_BYTES];
bool is_published[MOST_SHARED_BYTES / 16], has_any_awaited;
Size shared_bytes;
const Buffer *buffers, *buffers_end;
void (*kernel)(long long*, int, int, int);
struct { long long* batch; int words, row, length; } arguments;
const char* fault;

Thread& self() { return threads[threadIdx.x]; }
void yield() { switch_fibers(self().fiber, scheduler); }

void require(bool condition, const char* failure) {
  if (condition) return;
  fault = failure;
  yield();
}

// The last of `count` threads to arrive does `work` for all of them.
template <class Work> void meet(Barrier& barrier, unsigned count, Work work) {
  if (++barrier.waiting == count) {
    work();
    barrier = {0, barrier.round + 1};
  } else {
    self().barrier = &barrier;
    self().round = barrier.round;
    yield();
  }
}

template <class Work> void as_a_warp(Offer offer, Work work) {
  Warp& warp = warps[threadIdx.x / WARP];
  warp.offers[threadIdx.x % WARP] = offer;
  meet(warp.barrier, WARP, [&] {
    for (const Offer& each : warp.offers) require(each.instruction == offer.instruction, "a warp has diverged");
    work(warp.offers);
  });
}

Size check_shared_chunk(const void* address) {
  const Size offset = static_cast<const unsigned char*>(address) - shared;
  require(offset < shared_bytes && offset + 16 <= shared_bytes, "an access outside shared memory");
  require(offset % 16 == 0, "a misaligned access to shared memory");
  return offset;
}

void thread_main() {
  kernel(arguments.batch, arguments.words, arguments.row, arguments.length);
  self().is_done = true;
  yield();
}

// Gives a turn to each thread of a warp that can go on, and says whether there was any.
bool advance(unsigned warp, bool is_backwards) {
  bool has_moved = false;
  for (int lane = 0; lane < WARP && !fault; lane++) {
    threadIdx.x = warp * WARP + (is_backwards ? WARP - 1 - lane : lane);
    Thread& thread = self();
    if (thread.is_done || (thread.barrier && thread.barrier->round == thread.round)) continue;
    thread.barrier = nullptr;
    switch_fibers(scheduler, thread.fiber);
    has_moved = true;
  }
  return has_moved;
}

void run_block(bool is_backwards) {
  const unsigned count = blockDim.x / WARP;
  std::memset(shared, POISON, shared_bytes);
  std::fill_n(is_published, shared_bytes / 16, true);
  block = {};
  for (unsigned warp = 0; warp < count; warp++) warps[warp].barrier = {};
  for (unsigned number = 0; number < blockDim.x; number++) {
    Thread& thread = threads[number];
    thread.is_done = false;
    thread.barrier = nullptr;
    thread.uncommitted.clear();
    thread.groups.clear();
    thread.unpublished.clear();
    thread.started.clear();
    thread.products.clear();
    thread.has_awaited = false;
    prepare(thread.fiber, stacks[number], thread_main);
  }
  for (bool has_moved = true; has_moved;) {
    has_moved = false;
    for (unsigned warp = 0; warp < count; warp++) {
      while (advance(is_backwards ? count - 1 - warp : warp, is_backwards)) has_moved = true;
    }
  }
  if (!fault && !std::all_of(threads, threads + blockDim.x, [](const Thread& each) { return each.is_done; })) {
    fault = "some threads wait at a barrier that others never reach";
  }
}

float viewed(unsigned bits) {
  float x;
  std::memcpy(&x, &bits, 4);
  return x;
}

// The number-th element of some registers or of a line. Tensor cores ignore the last 13 bits of a float.
float element(Type type, const void* elements, int number) {
  if (type == S8) return static_cast<const signed char*>(elements)[number];
  if (type == U8) return static_cast<const unsigned char*>(elements)[number];
  if (type == TF32) return viewed(static_cast<const unsigned*>(elements)[number] & ~0x1FFFu);
  const unsigned short bits = static_cast<const unsigned short*>(elements)[number];
  return type == BF16 ? viewed(unsigned(bits) << 16) : from_half(bits);
}

// The 16 elements that a warpgroup reads from a line, whose address has its bits 7 to 9 added to its bits 4 to 6.
void read_swizzled(Type type, Size start, int line, float (&elements)[16]) {
  for (int chunk = 0; chunk < 2; chunk++) {
    const Size plain = start + 128 * line + 16 * chunk, offset = check_shared_chunk(shared + (plain ^ plain >> 3 & 0x70));
    for (int k = 0; k < 8; k++) elements[8 * chunk + k] = is_published[offset / 16] ? element(type, shared + offset, k) : NAN;
  }
}

void finish_product(const Offer* lanes, const Product& product) {
  float left[16][16], right[16];
  for (int row = 0; row < 16; row++) read_swizzled(product.type, product.a, threadIdx.x / WARP % 4 * 16 + row, left[row]);
  for (int column = 0; column < product.columns; column++) {
    read_swizzled(product.type, product.b, column, right);
    for (int row = 0; row < 16; row++) {
      float total = 0;
      for (int k = 0; k < 16; k++) total += left[row][k] * right[k];
      static_cast<float*>(lanes[row % 8 * 4 + column % 8 / 2].result)[column / 8 * 4 + row / 8 * 2 + column % 2] += total;
    }
  }
}

}  // namespace

float from_half(unsigned short bits) {
  _Float16 x;
  std::memcpy(&x, &bits, 2);
  return x;
}

unsigned short to_half(float x) {
  const _Float16 narrow = x;
  unsigned short bits;
  std::memcpy(&bits, &narrow, 2);
  return bits;
}

void check_global(const void* address, Size size, Size alignment, bool is_constant) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(address);
  require((start & (alignment - 1)) == 0, "a misaligned access to global memory");
  const Buffer* next = std::partition_point(buffers, buffers_end, [&](Buffer each) { return each.start <= start; });
  require(next != buffers && start < next[-1].end && size <= next[-1].end - start, "an access outside every buffer");
  require(next[-1].is_constant || !is_constant, "a read of what a kernel writes, as if it were constant");
  require(next[-1].is_constant || self().has_awaited, "an access before the previous kernel has ended");
}

void await_previous_kernel() { self().has_awaited = has_any_awaited = true; }

void* shared_memory(Size size) {
  require(size <= shared_bytes, "a kernel uses more shared memory than its launch gave it");
  return shared;
}

void block_barrier() { meet(block, blockDim.x, [] {}); }

void warp_barrier() { as_a_warp({"bar.warp.sync"}, [](const Offer*) {}); }

unsigned long long shuffle(unsigned long long value, int mask) {
  unsigned long long result;
  as_a_warp({"shfl.sync.bfly", {&value}, &result}, [&](const Offer* lanes) {
    for (int lane = 0; lane < WARP; lane++) std::memcpy(lanes[lane].result, lanes[lane ^ mask].operands[0], 8);
  });
  return result;
}

void copy_async(void* target, const void* source, int bytes) {
  check_shared_chunk(target);
  require(0 <= bytes && bytes <= 16, "an asynchronous copy of more than 16 bytes");
  if (bytes) check_global(source, bytes, 16);
  std::memset(target, POISON, 16);
  self().uncommitted.push_back({target, source, bytes});
}

void commit_copies() { self().groups.emplace_back().swap(self().uncommitted); }

void await_copies(int pending) {
  for (auto& groups = self().groups; groups.size() > Size(pending); groups.pop_front()) {
    for (const Copy& copy : groups.front()) {
      std::memset(copy.target, 0, 16);
      std::memcpy(copy.target, copy.source, copy.bytes);
      self().unpublished.push_back(check_shared_chunk(copy.target) / 16);
      is_published[self().unpublished.back()] = false;
    }
  }
}

// The layouts of ldmatrix and mma are those of the PTX manual. A register holds two elements, the first in its low half.
void load_matrices(unsigned* parts, const void* row, bool transposed) {
  check_shared_chunk(row);
  as_a_warp({transposed ? "ldmatrix.trans" : "ldmatrix", {row}, parts}, [&](const Offer* lanes) {
    for (int lane = 0; lane < WARP; lane++) {
      for (int element = 0; element < 8; element++) {
        const int matrix = element / 2, line = lane / 4, place = lane % 4 * 2 + element % 2;
        const auto* source = static_cast<const unsigned short*>(lanes[8 * matrix + (transposed ? place : line)].operands[0]);
        static_cast<unsigned short*>(lanes[lane].result)[element] = source[transposed ? line : place];
      }
    }
  });
}

void multiply_matrices(Type type, float* sums, const unsigned* a, unsigned b_low, unsigned b_high) {
  const unsigned b[] = {b_low, b_high};
  as_a_warp({"mma", {a, b}, sums}, [&](const Offer* lanes) {
    // The elements in a register.
    const int each = type == TF32 ? 1 : type == S8 || type == U8 ? 4 : 2;
    const Type of_b = type == U8 ? S8 : type;
    float left[16][32] = {}, right[32][8] = {}, product[16][8] = {};
    for (int lane = 0; lane < WARP; lane++) {
      const auto depth = [&](int half, int i) { return (4 * half + lane % 4) * each + i % each; };
      for (int i = 0; i < 4 * each; i++) {
        left[lane / 4 + i / each % 2 * 8][depth(i / each / 2, i)] = element(type, lanes[lane].operands[0], i);
      }
      for (int i = 0; i < 2 * each; i++) right[depth(i / each, i)][lane / 4] = element(of_b, lanes[lane].operands[1], i);
    }
    for (int row = 0; row < 16; row++) {
      for (int k = 0; k < 8 * each; k++) {
        for (int column = 0; column < 8; column++) product[row][column] += left[row][k] * right[k][column];
      }
    }
    for (int lane = 0; lane < WARP; lane++) {
      float* result = static_cast<float*>(lanes[lane].result);
      for (int i = 0; i < 4; i++) result[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  });
}

void publish_to_warpgroups() {
  for (const Size chunk : self().unpublished) is_published[chunk] = true;
  self().unpublished.clear();
}

void start_product(Type type, float* sums, int columns, const void* a, const void* b) {
  const Size left = check_shared_chunk(a), right = check_shared_chunk(b);
  require(left % 1024 < 128 && right % 1024 < 128, "a warpgroup's matrix that starts inside a group of lines");
  self().started.push_back({type, sums, columns, left, right});
}

void commit_products() { self().products.emplace_back().swap(self().started); }

void await_products(int pending) {
  for (auto& groups = self().products; groups.size() > Size(pending); groups.pop_front()) {
    for (const Product& product : groups.front()) {
      as_a_warp({"wgmma", {}, product.sums}, [&](const Offer* lanes) { finish_product(lanes, product); });
    }
  }
}

// `live` holds each buffer, in order. Gives the fault that stopped the launch, or null.
extern "C" const char* launch(decltype(kernel) function, unsigned width, unsigned height, unsigned depth,
                              unsigned block_threads, Size block_bytes, long long* batch, int words, int row,
                              int length, const void* live, Size count) {
  if (!width || !height || !depth || height > 65535 || depth > 65535) return "a grid of an impossible size";
  if (!block_threads || block_threads % WARP || block_threads > MOST_THREADS) return "a block of an impossible size";
  if (block_bytes > MOST_SHARED_BYTES) return "a block with too much shared memory";
  kernel = function;
  arguments = {batch, words, row, length};
  buffers = static_cast<const Buffer*>(live);
  buffers_end = buffers + count;
  gridDim = {width, height, depth};
  blockDim = {block_threads, 1, 1};
  shared_bytes = block_bytes;
  fault = nullptr;
  has_any_awaited = false;
  for (Size number = 0; number < Size(width) * height * depth && !fault; number++) {
    blockIdx = {unsigned(number % width), unsigned(number / width % height), unsigned(number / width / height)};
    run_block((blockIdx.x + blockIdx.y) % 2);
  }
  return fault || has_any_awaited ? fault : "a kernel that never awaits the previous one";
}

}  // namespace machine
