// An emulated GPU. It runs one block at a time, with a fiber for each thread, and is as unkind as the rules allow:
//
// - A warp runs as far ahead of the others as barriers let it, and a thread as far ahead of its warp. They go first
//   to last in one block and last to first in the next, so a missing barrier gives wrong numbers.
// - Shared memory starts as NaN, and so does the target of an asynchronous copy until the copy is awaited.
// - Every access to global memory must be aligned, and lie wholly inside one buffer.
//
// It says nothing about speed, or about races between blocks.
#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <vector>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace machine {
namespace {

constexpr int WARP = 32, MOST_THREADS = 1024;
constexpr Size STACK_BYTES = (256 << 10) + 320, MOST_SHARED_BYTES = 99 << 10;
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

struct Buffer { uintptr_t start, end; };
struct Copy { void* target; const void* source; int bytes; };
struct Barrier { unsigned waiting, round; };

struct Thread {
  Fiber fiber;
  bool is_done;
  // The barrier that it waits at, and in which round.
  const Barrier* barrier;
  unsigned round;
  std::vector<Copy> uncommitted;
  std::deque<std::vector<Copy>> groups;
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
Size shared_bytes;
const Buffer *buffers, *buffers_end;
void (*kernel)(long long*, int, int);
struct { long long* batch; int words, row; } arguments;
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

void check_shared_chunk(const void* address) {
  const Size offset = static_cast<const unsigned char*>(address) - shared;
  require(offset < shared_bytes && offset + 16 <= shared_bytes, "an access outside shared memory");
  require(offset % 16 == 0, "a misaligned access to shared memory");
}

void thread_main() {
  kernel(arguments.batch, arguments.words, arguments.row);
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
  block = {};
  for (unsigned warp = 0; warp < count; warp++) warps[warp].barrier = {};
  for (unsigned number = 0; number < blockDim.x; number++) {
    Thread& thread = threads[number];
    thread.is_done = false;
    thread.barrier = nullptr;
    thread.uncommitted.clear();
    thread.groups.clear();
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

float from_bfloat16(unsigned short bits) {
  const unsigned wide = unsigned(bits) << 16;
  float x;
  std::memcpy(&x, &wide, 4);
  return x;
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

void check_global(const void* address, Size size, Size alignment) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(address);
  require((start & (alignment - 1)) == 0, "a misaligned access to global memory");
  const Buffer* next = std::partition_point(buffers, buffers_end, [&](Buffer each) { return each.start <= start; });
  require(next != buffers && start < next[-1].end && size <= next[-1].end - start, "an access outside every buffer");
}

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
  check_global(source, bytes, 16);
  std::memset(target, POISON, 16);
  self().uncommitted.push_back({target, source, bytes});
}

void commit_copies() { self().groups.emplace_back().swap(self().uncommitted); }

void await_copies(int pending) {
  for (auto& groups = self().groups; groups.size() > Size(pending); groups.pop_front()) {
    for (const Copy& copy : groups.front()) {
      std::memset(copy.target, 0, 16);
      std::memcpy(copy.target, copy.source, copy.bytes);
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

void multiply_matrices(bool is_bfloat16, float* sums, const unsigned* a, unsigned b_low, unsigned b_high) {
  const unsigned b[] = {b_low, b_high};
  as_a_warp({is_bfloat16 ? "mma.bf16" : "mma.f16", {a, b}, sums}, [&](const Offer* lanes) {
    float left[16][16], right[16][8], product[16][8] = {};
    for (int lane = 0; lane < WARP; lane++) {
      const int group = lane / 4, pair = lane % 4 * 2;
      const auto element = [&](int operand, int number) {
        const unsigned short bits = static_cast<const unsigned short*>(lanes[lane].operands[operand])[number];
        return is_bfloat16 ? from_bfloat16(bits) : from_half(bits);
      };
      for (int i = 0; i < 8; i++) left[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = element(0, i);
      for (int i = 0; i < 4; i++) right[pair + i % 2 + i / 2 * 8][group] = element(1, i);
    }
    for (int row = 0; row < 16; row++) {
      for (int k = 0; k < 16; k++) {
        for (int column = 0; column < 8; column++) product[row][column] += left[row][k] * right[k][column];
      }
    }
    for (int lane = 0; lane < WARP; lane++) {
      float* result = static_cast<float*>(lanes[lane].result);
      for (int i = 0; i < 4; i++) result[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
  });
}

// `live` holds the start and end of each buffer, in order. Gives the fault that stopped the launch, or null.
extern "C" const char* launch(decltype(kernel) function, unsigned width, unsigned height, unsigned block_threads,
                              Size block_bytes, long long* batch, int words, int row, const void* live, Size count) {
  if (!width || !height || height > 65535) return "a grid of an impossible size";
  if (!block_threads || block_threads % WARP || block_threads > MOST_THREADS) return "a block of an impossible size";
  if (block_bytes > MOST_SHARED_BYTES) return "a block with too much shared memory";
  kernel = function;
  arguments = {batch, words, row};
  buffers = static_cast<const Buffer*>(live);
  buffers_end = buffers + count;
  gridDim = {width, height, 1};
  blockDim = {block_threads, 1, 1};
  shared_bytes = block_bytes;
  fault = nullptr;
  for (blockIdx.y = 0; blockIdx.y < height && !fault; blockIdx.y++) {
    for (blockIdx.x = 0; blockIdx.x < width && !fault; blockIdx.x++) run_block((blockIdx.x + blockIdx.y) % 2);
  }
  return fault;
}

}  // namespace machine
