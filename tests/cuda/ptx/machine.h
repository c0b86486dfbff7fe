// The state of a GPU that interprets PTX. It runs one block at a time, and an instruction for a whole warp at once.
//
//     machine.cpp      decodes instructions, and schedules warps and the paths that their lanes take
//     arithmetic.h     instructions on one lane's registers
//     races.h          which accesses are ordered
//     memory.h         loads, stores and asynchronous copies
//     collective.h     shuffles and tensor cores
//
// The meaning of each instruction is that of NVIDIA's PTX manual. One that is not written here fails to load.
#pragma once
#include <algorithm>
#include <array>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <vector>

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr int LANES = 32;
constexpr u32 ALL_LANES = ~0u;
// Memory starts as this byte, which is NaN in every floating-point type.
constexpr u8 POISON = 0xFF;

struct Fault { const char* what; };

inline void require(bool condition, const char* failure) {
  if (!condition) throw Fault{failure};
}

struct Type {
  enum Kind { UNSIGNED, SIGNED, REAL, BFLOAT, TF32, HALF_PAIR } kind;
  int bits;

  u64 mask() const { return ~0ull >> (64 - bits); }

  // A register's bits above its type's mean nothing, so every reader extends it.
  u64 extended(u64 x) const {
    const u64 sign = u64(kind == SIGNED) << (bits - 1);
    return ((x & mask()) ^ sign) - sign;
  }
};

enum Space { GENERIC, GLOBAL, SHARED, LOCAL };

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&);
using Handlers = std::map<std::string, Handler>;

struct Instruction {
  enum Flow { NEXT, BRANCH, EXIT, BARRIER } flow = NEXT;
  Handler handler = nullptr;
  // Whether all the lanes of a warp must come to it together.
  bool is_collective = false;
  // In the order of its suffixes, so the result's comes first.
  std::vector<Type> types;
  Space space = GENERIC;
  int rounding = FE_TONEAREST;
  bool rounds_to_integer = false, flushes_subnormals = false, saturates = false;
  // The rows and columns of a matrix instruction's result, and its depth.
  int m = 0, n = 0, k = 0;
  // Registers, as parser.py numbers them. An address takes two, which are added.
  std::vector<int> operands;
  int guard;
  bool is_guard_negated;
};

// The first registers, in the order of parser.py's SPECIAL.
enum Special { THREAD, BLOCK_SIZE, BLOCK_X, BLOCK_Y, BLOCK_Z, GRID_X, GRID_Y, GRID_Z };

using Register = std::array<u64, LANES>;

// Asynchronous work that is awaited in groups. Each item is 16 bytes of shared memory.
struct Groups {
  std::vector<u32> open;
  std::deque<std::vector<u32>> committed;

  void commit() { committed.emplace_back().swap(open); }

  template <class Finish> void await(size_t pending, Finish finish) {
    for (; committed.size() > pending; committed.pop_front()) std::ranges::for_each(committed.front(), finish);
  }
};

struct Warp {
  int number;
  std::vector<Register> registers;
  // The lanes that are at each instruction. They part at a branch, and join when they meet again.
  std::map<int, u32> paths;
  u32 alive, active, has_awaited_previous_kernel;
  bool is_at_barrier;
  Register carry;
  std::vector<u8> local[LANES];
  Groups copies[LANES], products;

  Register& operand(const Instruction& instruction, int place) { return registers[instruction.operands[place]]; }

  template <class Work> void each_active_lane(Work work) {
    for (u32 left = active; left; left &= left - 1) work(std::countr_zero(left));
  }

  void assign(Register& target, const Register& values) const {
    if (active == ALL_LANES) target = values;
    else for (int lane = 0; lane < LANES; lane++) target[lane] = active >> lane & 1 ? values[lane] : target[lane];
  }
};

// Since the process began. machine.py has the same fields.
inline struct Counters { u64 instructions, matrix_loads, bank_conflicts; } counters;

inline float from_half(u64 bits) { return std::bit_cast<_Float16>(uint16_t(bits)); }
inline u64 to_half(float x) { return std::bit_cast<uint16_t>(_Float16(x)); }
