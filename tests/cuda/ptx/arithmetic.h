// Instructions that compute a register from others of the same lane. The approximate ones are exact here.
#pragma once
#include "machine.h"

// One lane's view of an instruction. Operand 0 is the result.
struct Lane {
  Warp& warp;
  const Instruction& instruction;
  // Of the sources.
  const Type type;
  const int number;

  u64 bits(int place) const { return warp.operand(instruction, place)[number]; }
  u64 operator[](int place) const { return type.extended(bits(place)); }
  __int128 wide(int place) const { return type.kind == Type::SIGNED ? __int128(i64((*this)[place])) : (*this)[place]; }

  template <class T> T flushed(T x) const {
    return instruction.flushes_subnormals && std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(T(0), x) : x;
  }

  template <class T> T real(int place) const {
    if constexpr (sizeof(T) == 4) return flushed(std::bit_cast<float>(u32(bits(place))));
    else return flushed(std::bit_cast<double>(bits(place)));
  }

  template <class T> u64 result(T x) const {
    if constexpr (std::is_same_v<T, bool>) {
      return x;
    } else {
      x = !instruction.saturates ? flushed(x) : x > 0 ? std::min(flushed(x), T(1)) : 0;
      return std::bit_cast<std::conditional_t<sizeof(T) == 4, u32, u64>>(x);
    }
  }
};

template <class Function> Handler lanewise(Function) {
  return [](Warp& warp, const Instruction& instruction) {
    const Type type = instruction.types.back();
    Register results;
    for (int lane = 0; lane < LANES; lane++) results[lane] = Function{}(Lane{warp, instruction, type, lane});
    warp.assign(warp.operand(instruction, 0), results);
  };
}

// Of one, two or three operands in either precision.
template <class Function> Handler real(Function) {
  return lanewise([](Lane x) {
    const auto in = [&]<class T>(T) {
      if constexpr (std::is_invocable_v<Function, T>) return x.result(Function{}(x.real<T>(1)));
      else if constexpr (std::is_invocable_v<Function, T, T>) return x.result(Function{}(x.real<T>(1), x.real<T>(2)));
      else return x.result(Function{}(x.real<T>(1), x.real<T>(2), x.real<T>(3)));
    };
    return x.type.bits == 32 ? in(0.0f) : in(0.0);
  });
}

template <class Function> Handler on_half_pairs(Function) {
  return lanewise([](Lane x) {
    const auto half = [&](int shift) {
      return to_half(Function{}(from_half(x.bits(1) >> shift), from_half(x.bits(2) >> shift))) << shift;
    };
    return half(0) | half(16);
  });
}

// The carry is a borrow in a subtraction.
template <bool TAKES_CARRY, bool GIVES_CARRY> u64 carrying(Lane x, u64 a, u64 b, int sign = 1) {
  u64& carry = x.warp.carry[x.number];
  const __int128 total = (a & x.type.mask()) + sign * (__int128(b & x.type.mask()) + (TAKES_CARRY ? carry : 0));
  if (GIVES_CARRY && x.warp.active >> x.number & 1) carry = total >> x.type.bits & 1;
  return total;
}

inline u64 high_product(Lane x) { return (unsigned __int128)x.wide(1) * x.wide(2) >> x.type.bits; }
inline u64 low_bits(u64 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }
inline u64 joined(u64 low, u64 high) { return u32(low) | high << 32; }

inline u64 extract_field(Lane x) {
  const int start = u8(x.bits(2)), length = u8(x.bits(3));
  return length ? Type{x.type.kind, std::min(length, 64)}.extended(x.wide(1) >> std::min(start, 64)) : 0;
}

inline u64 insert_field(Lane x) {
  const int start = u8(x.bits(3));
  const u64 field = start < 64 ? low_bits(u8(x.bits(4))) << start : 0;
  return (x[2] & ~field) | (x[1] << start % 64 & field);
}

inline u64 permute_bytes(Lane x) {
  u64 result = 0;
  for (int place = 0; place < 4; place++) {
    const int choice = x[3] >> 4 * place & 15;
    const int8_t byte = joined(x[1], x[2]) >> choice % 8 * 8;
    result |= u64(u8(choice < 8 ? byte : byte >> 7)) << 8 * place;
  }
  return result;
}

// Bit 4a + 2b + c of the table is the result for bits a, b and c.
inline u64 look_up_bits(Lane x) {
  u64 result = 0;
  for (int row = 0; row < 8; row++) {
    const auto matches = [&](int place, int bit) { return row & bit ? x[place] : ~x[place]; };
    if (x[4] >> row & 1) result |= matches(1, 4) & matches(2, 2) & matches(3, 1);
  }
  return result;
}

// Of the COUNT parts of one operand and as many bytes of the other, from the FIRST on.
template <int COUNT, int FIRST> u64 dot_product(Lane x) {
  const Type left{x.instruction.types[0].kind, 32 / COUNT}, right{x.type.kind, 8};
  u64 total = x.bits(3);
  for (int i = 0; i < COUNT; i++) total += left.extended(x[1] >> i * left.bits) * right.extended(x[2] >> 8 * (FIRST + i));
  return total;
}

inline u64 saturated(double x, Type from, Type to) {
  if (x != x) return from.bits == 64 || to.bits == 64 ? 1ull << (to.bits - 1) : 0;
  const __int128 most = to.mask() >> (to.kind == Type::SIGNED), least = to.kind == Type::SIGNED ? -most - 1 : 0;
  return std::clamp(__int128(std::clamp(x, -0x1p65, 0x1p65)), least, most);
}

inline u64 convert(Lane x) {
  const Type from = x.type, to = x.instruction.types[0];
  if (from.kind != Type::REAL) {
    if (to.kind != Type::REAL) return to.extended(x[1]);
    const auto as = [&]<class T>(T) { return x.result(from.kind == Type::SIGNED ? T(i64(x[1])) : T(x[1])); };
    return to.bits == 64 ? as(0.0) : to.bits == 32 ? as(0.0f) : to_half(x.wide(1));
  }
  double value = from.bits == 16 ? from_half(x[1]) : from.bits == 32 ? x.real<float>(1) : x.real<double>(1);
  if (to.kind == Type::TF32) return std::isfinite(value) ? (x[1] + 0x1000) & ~0x1FFFull : x[1];
  if (x.instruction.rounds_to_integer) value = std::nearbyint(value);
  if (to.kind != Type::REAL) return saturated(value, from, to);
  return to.bits == 16 ? to_half(value) : to.bits == 32 ? x.result(float(value)) : x.result(value);
}

// A `mov` between a register and a list of narrower ones.
inline u64 pack(Lane x) {
  const int parts = x.instruction.operands.size() - 1, bits = x.type.bits / parts;
  u64 whole = 0;
  for (int part = 0; part < parts; part++) whole |= (x.bits(1 + part) & low_bits(bits)) << part * bits;
  return whole;
}

inline void unpack(Warp& warp, const Instruction& instruction) {
  const int parts = instruction.operands.size() - 1, bits = instruction.types[0].bits / parts;
  warp.each_active_lane([&](int lane) {
    const u64 whole = warp.operand(instruction, parts)[lane];
    for (int part = 0; part < parts; part++) warp.operand(instruction, part)[lane] = whole >> part * bits;
  });
}

#define IS(expression) lanewise([](Lane x) -> u64 { return expression; })
#define OF_A(expression) real([](auto a) { return expression; })
#define OF_A_B(expression) real([](auto a, auto b) { return expression; })

inline const Handlers ON_ANY_TYPE = {
    {"mov", IS(x.bits(1))},
    {"mov.pack", IS(pack(x))},
    {"mov.unpack", unpack},
    {"selp", IS(x.bits(3) & 1 ? x.bits(1) : x.bits(2))},
    {"cvt", IS(convert(x))},
    {"cvt.rna", IS(convert(x))},
};

// A predicate is an integer of one bit.
inline const Handlers ON_INTEGERS = {
    {"add", IS(x.bits(1) + x.bits(2))},
    {"sub", IS(x.bits(1) - x.bits(2))},
    {"neg", IS(-x.bits(1))},
    {"abs", IS(i64(x[1]) < 0 ? -x[1] : x[1])},
    {"min", IS(x.wide(1) < x.wide(2) ? x[1] : x[2])},
    {"max", IS(x.wide(1) > x.wide(2) ? x[1] : x[2])},
    {"mul.lo", IS(x.bits(1) * x.bits(2))},
    {"mul.wide", IS(x[1] * x[2])},
    {"mul.hi", IS(high_product(x))},
    {"mad.lo", IS(x.bits(1) * x.bits(2) + x.bits(3))},
    {"mad.wide", IS(x[1] * x[2] + x.bits(3))},
    {"mad.hi", IS(high_product(x) + x.bits(3))},
    {"dp2a.lo", IS((dot_product<2, 0>(x)))},
    {"dp2a.hi", IS((dot_product<2, 2>(x)))},
    {"dp4a", IS((dot_product<4, 0>(x)))},
    {"div", IS(x[2] ? x.wide(1) / x.wide(2) : -1)},
    {"rem", IS(x[2] ? x.wide(1) % x.wide(2) : -1)},
    {"add.cc", IS((carrying<false, true>(x, x[1], x[2])))},
    {"addc", IS((carrying<true, false>(x, x[1], x[2])))},
    {"addc.cc", IS((carrying<true, true>(x, x[1], x[2])))},
    {"sub.cc", IS((carrying<false, true>(x, x[1], x[2], -1)))},
    {"subc", IS((carrying<true, false>(x, x[1], x[2], -1)))},
    {"subc.cc", IS((carrying<true, true>(x, x[1], x[2], -1)))},
    {"mad.lo.cc", IS((carrying<false, true>(x, x[1] * x[2], x[3])))},
    {"madc.lo.cc", IS((carrying<true, true>(x, x[1] * x[2], x[3])))},
    {"madc.hi", IS((carrying<true, false>(x, high_product(x), x[3])))},
    {"madc.hi.cc", IS((carrying<true, true>(x, high_product(x), x[3])))},
    {"and", IS(x.bits(1) & x.bits(2))},
    {"or", IS(x.bits(1) | x.bits(2))},
    {"xor", IS(x.bits(1) ^ x.bits(2))},
    {"not", IS(~x.bits(1))},
    {"lop3", IS(look_up_bits(x))},
    {"shl", IS(u32(x.bits(2)) < 64 ? x.bits(1) << u32(x.bits(2)) : 0)},
    {"shr", IS(x.wide(1) >> std::min(u32(x.bits(2)), 64u))},
    {"shf.l.wrap", IS(joined(x[1], x[2]) << x[3] % 32 >> 32)},
    {"shf.r.wrap", IS(joined(x[1], x[2]) >> x[3] % 32)},
    {"clz", IS(std::countl_zero(x[1]) - (64 - x.type.bits))},
    {"bfe", IS(extract_field(x))},
    {"bfi", IS(insert_field(x))},
    {"prmt", IS(permute_bytes(x))},
    {"setp.eq", IS(x[1] == x[2])},
    {"setp.ne", IS(x[1] != x[2])},
    {"setp.lt", IS(x.wide(1) < x.wide(2))},
    {"setp.le", IS(x.wide(1) <= x.wide(2))},
    {"setp.gt", IS(x.wide(1) > x.wide(2))},
    {"setp.ge", IS(x.wide(1) >= x.wide(2))},
};

inline const Handlers ON_REALS = {
    {"add", OF_A_B(a + b)},
    {"sub", OF_A_B(a - b)},
    {"mul", OF_A_B(a * b)},
    {"div", OF_A_B(a / b)},
    {"fma", real([](auto a, auto b, auto c) { return std::fma(a, b, c); })},
    {"neg", OF_A(-a)},
    {"abs", OF_A(std::abs(a))},
    {"copysign", OF_A_B(std::copysign(b, a))},
    {"min", OF_A_B(std::fmin(a, b))},
    {"max", OF_A_B(std::fmax(a, b))},
    {"max.NaN", OF_A_B(std::isunordered(a, b) ? a + b : std::fmax(a, b))},
    {"rcp", OF_A(1 / a)},
    {"sqrt", OF_A(std::sqrt(a))},
    {"rsqrt", OF_A(1 / std::sqrt(a))},
    {"ex2", OF_A(std::exp2(a))},
    {"lg2", OF_A(std::log2(a))},
    {"setp.eq", OF_A_B(a == b)},
    {"setp.ne", OF_A_B(a < b || a > b)},
    {"setp.lt", OF_A_B(a < b)},
    {"setp.le", OF_A_B(a <= b)},
    {"setp.gt", OF_A_B(a > b)},
    {"setp.ge", OF_A_B(a >= b)},
    {"setp.equ", OF_A_B(!(a < b || a > b))},
    {"setp.neu", OF_A_B(a != b)},
    {"setp.ltu", OF_A_B(!(a >= b))},
    {"setp.leu", OF_A_B(!(a > b))},
    {"setp.gtu", OF_A_B(!(a <= b))},
    {"setp.geu", OF_A_B(!(a < b))},
    {"setp.nan", OF_A_B(std::isunordered(a, b))},
    {"setp.num", OF_A_B(!std::isunordered(a, b))},
};

inline const Handlers ON_HALF_PAIRS = {
    {"sub", on_half_pairs([](float a, float b) { return a - b; })},
    {"mul", on_half_pairs([](float a, float b) { return a * b; })},
};
