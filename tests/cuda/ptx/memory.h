// Loads, stores and asynchronous copies. Each must be aligned, lie inside one buffer, and race with no other.
#pragma once
#include "arithmetic.h"
#include "races.h"

// A part of global memory. One that no kernel writes, but for the statuses in tables, has no history.
struct Buffer {
  u64 start, size;
  History* history;
};

// Of the running launch, in the order of their addresses.
inline std::vector<Buffer> buffers;

inline struct {
  std::vector<u8> bytes;
  std::vector<History> history;
  // How many unfinished wgmma instructions read each 16 bytes.
  std::vector<int> readers;

  void reset(size_t size) {
    bytes.assign(size, POISON);
    history.assign(size, {});
    readers.assign(size / 16 + 1, 0);
  }
} shared;

// A generic address has its space in these bits, unless that is the global one.
constexpr int SPACE_SHIFT = 60;

enum Access { READ, READ_CONSTANT, WRITE, ATOMIC };

inline u8* in_shared(u32 address, int size, int thread, Access access) {
  require(address % size == 0, "a misaligned access to shared memory");
  require(u64(address) + size <= shared.bytes.size(), "an access outside shared memory");
  require(access != WRITE || !shared.readers[address / 16], "a race with a wgmma that has not been awaited");
  order.record(&shared.history[address], size, thread, access == WRITE);
  return &shared.bytes[address];
}

inline u8* in_global(u64 address, int size, const Warp& warp, int lane, Access access) {
  require(address % size == 0, "a misaligned access to global memory");
  const auto next = std::ranges::upper_bound(buffers, address, {}, &Buffer::start);
  require(next != buffers.begin(), "an access outside every buffer");
  const Buffer& buffer = next[-1];
  const u64 offset = address - buffer.start;
  require(offset < buffer.size && offset + size <= buffer.size, "an access outside every buffer");
  if (buffer.history) {
    require(access != READ_CONSTANT, "a read of what a kernel writes, as if it were constant");
    require(warp.has_awaited_previous_kernel >> lane & 1, "an access before the previous kernel has ended");
    if (access != ATOMIC) order.record(buffer.history + offset, size, warp.number * LANES + lane, access == WRITE);
  }
  return reinterpret_cast<u8*>(address);
}

inline u8* locate(Space space, u64 address, int size, Warp& warp, int lane, Access access) {
  if (space == GENERIC) {
    space = Space(address >> SPACE_SHIFT);
    address &= low_bits(SPACE_SHIFT);
  }
  if (space == SHARED) return in_shared(address, size, warp.number * LANES + lane, access);
  if (space != LOCAL) return in_global(address, size, warp, lane, access);
  require(address % size == 0 && address + size <= warp.local[lane].size(), "a bad access to local memory");
  return &warp.local[lane][address];
}

inline u64 address_at(Warp& warp, const Instruction& instruction, int place, int lane) {
  return warp.operand(instruction, place)[lane] + warp.operand(instruction, place + 1)[lane];
}

inline u64 window(Lane x) { return x.instruction.space == GLOBAL ? 0 : u64(x.instruction.space) << SPACE_SHIFT; }

template <Access ACCESS> void load(Warp& warp, const Instruction& instruction) {
  const Type type = instruction.types[0];
  const int count = instruction.operands.size() - 2, size = type.bits / 8;
  warp.each_active_lane([&](int lane) {
    const u8* source = locate(instruction.space, address_at(warp, instruction, count, lane), count * size, warp, lane, ACCESS);
    for (int element = 0; element < count; element++) {
      u64 value = 0;
      for (int byte = 0; byte < size; byte++) value |= u64(*source++) << 8 * byte;
      warp.operand(instruction, element)[lane] = type.extended(value);
    }
  });
}

inline void store(Warp& warp, const Instruction& instruction) {
  const int count = instruction.operands.size() - 2, size = instruction.types[0].bits / 8;
  warp.each_active_lane([&](int lane) {
    u8* target = locate(instruction.space, address_at(warp, instruction, 0, lane), count * size, warp, lane, WRITE);
    for (int element = 0; element < count; element++) {
      std::memcpy(target + element * size, &warp.operand(instruction, 2 + element)[lane], size);
    }
  });
}

inline void compare_and_swap(Warp& warp, const Instruction& instruction) {
  const int size = instruction.types[0].bits / 8;
  warp.each_active_lane([&](int lane) {
    u8* place = locate(instruction.space, address_at(warp, instruction, 1, lane), size, warp, lane, ATOMIC);
    u64 found = 0;
    std::memcpy(&found, place, size);
    if (!std::memcmp(place, &warp.operand(instruction, 3)[lane], size)) std::memcpy(place, &warp.operand(instruction, 4)[lane], size);
    warp.operand(instruction, 0)[lane] = found;
  });
}

inline void stamp_chunk(u32 address, int who) { std::fill_n(&shared.history[address], 16, History{{order.now, who}, {}}); }

// Its last operand is how many of the 16 bytes to read, or else a predicate that says to read none.
template <bool HAS_PREDICATE> void start_copy(Warp& warp, const Instruction& instruction) {
  warp.each_active_lane([&](int lane) {
    const u32 address = address_at(warp, instruction, 0, lane), last = warp.operand(instruction, 5)[lane];
    const u32 count = !HAS_PREDICATE ? last : last & 1 ? 0 : 16;
    const u64 source = address_at(warp, instruction, 2, lane);
    require(warp.operand(instruction, 4)[lane] == 16 && count <= 16, "an asynchronous copy of other than 16 bytes");
    require(!count || source % 16 == 0, "a misaligned access to global memory");
    u8* target = in_shared(address, 16, warp.number * LANES + lane, WRITE);
    std::memset(target, 0, 16);
    if (count == 16) std::memcpy(target, in_global(source, 16, warp, lane, READ), 16);
    else for (u32 byte = 0; byte < count; byte++) target[byte] = *in_global(source + byte, 1, warp, lane, READ);
    stamp_chunk(address, Stamp::IN_FLIGHT);
    warp.copies[lane].open.push_back(address);
  });
}

inline void await_copies(Warp& warp, const Instruction& instruction) {
  warp.each_active_lane([&](int lane) {
    const auto arrive = [&](u32 address) { stamp_chunk(address, warp.number * LANES + lane); };
    warp.copies[lane].await(warp.operand(instruction, 0)[lane], arrive);
  });
}

inline void commit_copies(Warp& warp, const Instruction&) {
  warp.each_active_lane([&](int lane) { warp.copies[lane].commit(); });
}

inline void fence_for_wgmma(Warp& warp, const Instruction&) {
  const u64 now = order.tick();
  warp.each_active_lane([&](int lane) { order.fences[warp.number * LANES + lane] = now; });
}

inline const Handlers ON_MEMORY = {
    {"cvta", IS(x.bits(1) + window(x))},
    {"cvta.to", IS(x.bits(1) - window(x))},
    {"ld", load<READ>},
    {"ld.nc", load<READ_CONSTANT>},
    {"st", store},
    {"atom.cas", compare_and_swap},
    {"cp.async.cg", start_copy<false>},
    {"cp.async.cg.unless", start_copy<true>},
    {"cp.async.commit_group", commit_copies},
    {"cp.async.wait_group", await_copies},
    {"fence.proxy.async", fence_for_wgmma},
    {"griddepcontrol.wait", [](Warp& warp, const Instruction&) { warp.has_awaited_previous_kernel |= warp.active; }},
    // Every kernel that may overlap is taken to start as early as it could.
    {"griddepcontrol.launch_dependents", [](Warp&, const Instruction&) {}},
};
