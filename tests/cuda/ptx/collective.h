// Instructions that a whole warp executes together: shuffles, and those of the tensor cores.
//
// Every matrix in registers is made of pieces of 8 lines by 4 registers, and lane l has register l % 4 of line l / 4.
// A line is a row of A, or a column of B, and runs along the depth. The sums have two columns in each lane.
// Sums are rounded to nearest. Real tensor cores add a few products at a time, and truncate.
#pragma once
#include "memory.h"

constexpr int MOST_DEPTH = 32, MOST_COLUMNS = 256;

inline void require_all_lanes(Warp& warp, const Instruction& instruction) {
  require(u32(warp.registers[instruction.operands.back()][0]) == ALL_LANES, "a mask of only some lanes");
}

template <bool IS_BUTTERFLY> void shuffle(Warp& warp, const Instruction& instruction) {
  require_all_lanes(warp, instruction);
  require(u32(warp.operand(instruction, 4)[0]) == LANES - 1, "a shuffle within parts of a warp");
  const Register values = warp.operand(instruction, 2), choices = warp.operand(instruction, 3);
  for (int lane = 0; lane < LANES; lane++) {
    warp.operand(instruction, 0)[lane] = values[(choices[lane] ^ (IS_BUTTERFLY ? lane : 0)) % LANES];
  }
  warp.operand(instruction, 1).fill(1);
}

inline void warp_barrier(Warp& warp, const Instruction& instruction) {
  require_all_lanes(warp, instruction);
  order.warp_barriers[warp.number] = order.tick();
}

// A matrix takes one pass through shared memory if its eight rows lie in different banks, which repeat every 128 bytes.
template <bool IS_TRANSPOSED> void load_matrices(Warp& warp, const Instruction& instruction) {
  const int count = instruction.operands.size() - 2;
  u32 addresses[LANES];
  for (int lane = 0; lane < LANES; lane++) addresses[lane] = address_at(warp, instruction, count, lane);
  for (int matrix = 0; matrix < count; matrix++) {
    uint16_t rows[8][8];
    u32 banks = 0;
    for (int row = 0, lane = 8 * matrix; row < 8; row++, lane++) {
      std::memcpy(rows[row], in_shared(addresses[lane], 16, warp.number * LANES + lane, READ), 16);
      banks |= 1 << addresses[lane] / 16 % 8;
    }
    counters.matrix_loads++;
    counters.bank_conflicts += banks != 0xFF;
    for (int lane = 0; lane < LANES; lane++) {
      const auto element = [&](int place) -> u32 { return IS_TRANSPOSED ? rows[place][lane / 4] : rows[lane / 4][place]; };
      warp.operand(instruction, matrix)[lane] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
  }
}

// Tensor cores ignore the last 13 bits of a TF32. A float holds a sum of 32 products of bytes exactly.
inline float element_of(Type type, u64 bits) {
  if (type.kind == Type::REAL) return from_half(bits);
  if (type.kind == Type::BFLOAT) return std::bit_cast<float>(u32(bits << 16));
  if (type.kind == Type::TF32) return std::bit_cast<float>(u32(bits) & ~0x1FFFu);
  return i64(type.extended(bits));
}

// A warp's share of a product. Both operands are by depth, and then by row or by column.
struct Factors {
  float a[MOST_DEPTH][16], b[MOST_DEPTH][MOST_COLUMNS];

  // Adds it to the sums in the operands from `first` on, and leaves the results in the first operands.
  void accumulate(Warp& warp, const Instruction& instruction, int rows, int first) const {
    const bool is_real = instruction.types[0].kind == Type::REAL;
    for (int row = 0; row < rows; row++) {
      for (int left = 0; left < instruction.n; left += 8) {
        float totals[8] = {};
        for (int k = 0; k < instruction.k; k++) {
          for (int column = 0; column < 8; column++) totals[column] += a[k][row] * b[k][left + column];
        }
        for (int column = 0; column < 8; column++) {
          const int place = left / 2 + row / 8 * 2 + column % 2, lane = row % 8 * 4 + column / 2;
          const u32 before = warp.operand(instruction, first + place)[lane];
          warp.operand(instruction, place)[lane] =
              is_real ? std::bit_cast<u32>(std::bit_cast<float>(before) + totals[column]) : before + int(totals[column]);
        }
      }
    }
  }
};

// The operands are the results, A with its pieces going down and then along the depth, B, and the sums.
inline void multiply_matrices(Warp& warp, const Instruction& instruction) {
  const int bits = instruction.types[1].bits, each = 32 / bits, down = instruction.m / 8, along = instruction.k / each / 4;
  int place = 2 * down;
  const auto take_piece = [&](Type type, auto& matrix, int first_line, int first_k) {
    const Register& piece = warp.operand(instruction, place++);
    for (int lane = 0; lane < LANES; lane++) {
      for (int i = 0; i < each; i++) {
        matrix[first_k + lane % 4 * each + i][first_line + lane / 4] = element_of(type, piece[lane] >> i * bits);
      }
    }
  };
  Factors factors;
  for (int piece = 0; piece < down * along; piece++) {
    take_piece(instruction.types[1], factors.a, piece % down * 8, piece / down * 4 * each);
  }
  for (int piece = 0; piece < along; piece++) take_piece(instruction.types[2], factors.b, 0, piece * 4 * each);
  factors.accumulate(warp, instruction, instruction.m, place);
}

// Where a wgmma finds a matrix whose lines run along the depth.
struct Descriptor {
  u64 bits;

  u32 start() const { return (bits & 0x3FFF) << 4; }
  u32 bytes_per_eight_lines() const { return (bits >> 32 & 0x3FFF) << 4; }
  u32 base_offset() const { return bits >> 49 & 7; }
  bool has_128_byte_swizzle() const { return bits >> 62 == 1; }

  u32 address(int line, int chunk) const {
    require(has_128_byte_swizzle() && !base_offset() && start() % 1024 < 128, "a layout for wgmma that is not interpreted");
    const u32 plain = start() + line / 8 * bytes_per_eight_lines() + line % 8 * 128 + chunk * 16;
    return plain ^ (plain >> 7 & 7) << 4;
  }
};

// The operands are the sums, two descriptors, and five numbers. Shared memory is in use until the product is awaited.
inline void start_product(Warp& warp, const Instruction& instruction) {
  const auto argument = [&](int place) { return warp.operand(instruction, instruction.n / 2 + place)[0]; };
  const bool is_plain = argument(2) == 1 && argument(3) == 1 && argument(4) == 1 && !argument(5) && !argument(6);
  require(is_plain, "a wgmma that scales or transposes is not interpreted");
  const auto take_line = [&](Descriptor from, int line, auto& matrix, int place) {
    for (int chunk = 0; chunk < 2; chunk++) {
      const u32 address = from.address(line, chunk);
      const auto* elements = reinterpret_cast<const uint16_t*>(in_shared(address, 16, warp.number * LANES, READ));
      const Stamp write = shared.history[address].write;
      require(write.time() < order.published[write.who()], "a wgmma reads what no fence and barrier have published");
      for (int k = 0; k < 8; k++) matrix[8 * chunk + k][place] = element_of(instruction.types[1], elements[k]);
      shared.readers[address / 16]++;
      warp.products.open.push_back(address);
    }
  };
  Factors factors;
  for (int row = 0; row < 16; row++) take_line({argument(0)}, warp.number % 4 * 16 + row, factors.a, row);
  for (int column = 0; column < instruction.n; column++) take_line({argument(1)}, column, factors.b, column);
  factors.accumulate(warp, instruction, 16, 0);
}

inline void await_products(Warp& warp, const Instruction& instruction) {
  warp.products.await(warp.operand(instruction, 0)[0], [&](u32 address) {
    shared.readers[address / 16]--;
    in_shared(address, 16, warp.number * LANES, READ);
  });
}

inline const Handlers COLLECTIVE = {
    {"shfl.bfly", shuffle<true>},
    {"shfl.idx", shuffle<false>},
    {"bar.warp", warp_barrier},
    {"ldmatrix.x4", load_matrices<false>},
    {"ldmatrix.x4.trans", load_matrices<true>},
    {"mma.row.col", multiply_matrices},
    // The assembler keeps the sums' registers safe, or else runs the products one at a time and says so.
    {"wgmma.fence", [](Warp&, const Instruction&) {}},
    {"wgmma.mma_async", start_product},
    {"wgmma.commit_group", [](Warp& warp, const Instruction&) { warp.products.commit(); }},
    {"wgmma.wait_group", await_products},
};
