// Finds races, whatever order the threads happen to run in.
//
// Each byte remembers its last write and its reads since. Two accesses, of which one writes, race unless one thread
// made both, or a barrier that both threads take part in came between them, or they belong to different launches.
#pragma once
#include "machine.h"

constexpr int MOST_THREADS = 1024, MOST_WARPS = MOST_THREADS / LANES;

// When an access was made, and by which thread of its block.
struct Stamp {
  // Reads by several threads are kept as one, by SOME_LANES plus their warp's number, or else by SOME_WARPS.
  static constexpr int SOME_LANES = MOST_THREADS, SOME_WARPS = SOME_LANES + MOST_WARPS, IN_FLIGHT = SOME_WARPS + 1;
  u64 bits = 0;

  Stamp() = default;
  Stamp(u64 time, int who) : bits(time << 16 | who) {}
  u64 time() const { return bits >> 16; }
  int who() const { return bits & 0xFFFF; }
  int warp() const { return who() < SOME_LANES ? who() / LANES : who() - SOME_LANES; }
  bool operator==(const Stamp&) const = default;
};

struct History {
  Stamp write, read;
  bool operator==(const History&) const = default;
};

// Time moves on at each event that orders accesses. These are the times of the latest.
inline struct Clock {
  u64 now, launch, block, barrier, warp_barriers[MOST_WARPS];
  // Each thread's fence for wgmma, and the last one that a barrier has followed.
  u64 fences[MOST_THREADS], published[MOST_THREADS];

  u64 tick() { return ++now; }

  void pass_barrier(int threads) {
    barrier = tick();
    std::copy_n(fences, threads, published);
  }

  // Why `thread` could come before an earlier access, or null if it cannot.
  const char* race(Stamp earlier, int thread) const {
    if (earlier.time() < launch) return nullptr;
    if (earlier.time() < block) return "a race between blocks";
    if (earlier.who() == Stamp::IN_FLIGHT) return "a race with an asynchronous copy that has not been awaited";
    if (earlier.time() < barrier || earlier.who() == thread) return nullptr;
    if (earlier.warp() != thread / LANES) return "a race between warps";
    return earlier.time() < warp_barriers[thread / LANES] ? nullptr : "a race between the lanes of a warp";
  }

  void require_order(Stamp earlier, int thread) const {
    if (const char* what = race(earlier, thread)) throw Fault{what};
  }

  History after_read(History before, int thread) const {
    require_order(before.write, thread);
    if (!race(before.read, thread)) return {before.write, {now, thread}};
    if (before.read.time() < block) return before;
    const int warp = thread / LANES;
    return {before.write, {now, before.read.warp() == warp ? Stamp::SOME_LANES + warp : Stamp::SOME_WARPS}};
  }

  History after_write(History before, int thread) const {
    require_order(before.write, thread);
    require_order(before.read, thread);
    return {{now, thread}, {}};
  }

  // Neighbouring bytes mostly have one history, which is then judged once.
  void record(History* bytes, int count, int thread, bool is_write) const {
    for (int byte = 0; byte < count;) {
      const History before = bytes[byte], after = is_write ? after_write(before, thread) : after_read(before, thread);
      while (byte < count && bytes[byte] == before) bytes[byte++] = after;
    }
  }
} order;
