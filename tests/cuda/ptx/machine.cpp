// Decodes instructions, and runs a grid. See machine.h.
#include <cstdio>
#include <set>
#include <sstream>

#include "collective.h"

namespace {

using Kernel = std::vector<Instruction>;

// machine.py has the same fields.
struct Launch {
  u64 grid[3], threads, shared_bytes, may_overlap;
  // What each register starts as, and likewise each thread's local memory, which begins with the parameters.
  const u64* registers;
  u64 register_count;
  const u8* local;
  u64 local_bytes;
  const Buffer* buffers;
  u64 buffer_count;
};

const std::map<std::string, Type> TYPES = {
    {"pred", {Type::UNSIGNED, 1}}, {"b8", {Type::UNSIGNED, 8}},   {"b16", {Type::UNSIGNED, 16}},
    {"b32", {Type::UNSIGNED, 32}}, {"b64", {Type::UNSIGNED, 64}}, {"u8", {Type::UNSIGNED, 8}},
    {"u16", {Type::UNSIGNED, 16}}, {"u32", {Type::UNSIGNED, 32}}, {"u64", {Type::UNSIGNED, 64}},
    {"s8", {Type::SIGNED, 8}},     {"s16", {Type::SIGNED, 16}},   {"s32", {Type::SIGNED, 32}},
    {"s64", {Type::SIGNED, 64}},   {"f16", {Type::REAL, 16}},     {"f32", {Type::REAL, 32}},
    {"f64", {Type::REAL, 64}},     {"bf16", {Type::BFLOAT, 16}},  {"tf32", {Type::TF32, 32}},
    {"f16x2", {Type::HALF_PAIR, 32}},
};
const std::map<std::string, Space> SPACES = {
    {"global", GLOBAL}, {"shared", SHARED}, {"shared::cta", SHARED}, {"local", LOCAL}, {"param", LOCAL}};
const std::map<std::string, int> ROUNDINGS = {
    {"rn", FE_TONEAREST}, {"rz", FE_TOWARDZERO}, {"rm", FE_DOWNWARD}, {"rp", FE_UPWARD}};
const std::map<std::string, Instruction::Flow> FLOWS = {
    {"bra", Instruction::BRANCH}, {"ret", Instruction::EXIT}, {"bar", Instruction::BARRIER}};
// These say what the operands already show, or allow what is not needed here.
const std::set<std::string> IGNORED = {"v2", "v4", "sync", "aligned", "uni", "approx"};

// Takes the suffixes that many instructions have, and gives the name that is left.
std::string take_suffixes(const char* opcode, Instruction& instruction) {
  std::istringstream words(opcode);
  std::string name;
  for (std::string word; std::getline(words, word, '.');) {
    const bool is_integral = word.size() == 3 && word[2] == 'i' && ROUNDINGS.contains(word.substr(0, 2));
    if (TYPES.contains(word)) instruction.types.push_back(TYPES.at(word));
    else if (SPACES.contains(word)) instruction.space = SPACES.at(word);
    else if (ROUNDINGS.contains(word) || is_integral) instruction.rounding = ROUNDINGS.at(word.substr(0, 2));
    else if (word == "ftz") instruction.flushes_subnormals = true;
    else if (word == "sat" && std::strstr(opcode, ".sat.f")) instruction.saturates = true;
    else if (std::sscanf(word.c_str(), "m%dn%dk%d", &instruction.m, &instruction.n, &instruction.k) >= 2) continue;
    else if (!IGNORED.contains(word)) name += (name.empty() ? "" : ".") + word;
    instruction.rounds_to_integer |= is_integral;
  }
  return name;
}

bool decode(const char* opcode, Instruction& instruction) {
  const std::string name = take_suffixes(opcode, instruction);
  if (FLOWS.contains(name)) instruction.flow = FLOWS.at(name);
  instruction.is_collective = instruction.flow == Instruction::BARRIER || COLLECTIVE.contains(name);
  const Type::Kind kind = instruction.types.empty() ? Type::UNSIGNED : instruction.types.back().kind;
  const Handlers* typed = kind == Type::REAL ? &ON_REALS : kind == Type::HALF_PAIR ? &ON_HALF_PAIRS : &ON_INTEGERS;
  for (const Handlers* handlers : {typed, &ON_ANY_TYPE, &ON_MEMORY, &COLLECTIVE}) {
    if (handlers->contains(name)) instruction.handler = handlers->at(name);
  }
  return instruction.handler || instruction.flow != Instruction::NEXT;
}

// The instruction that is running, for the report of a fault.
int current;

u32 guarded(Warp& warp, const Instruction& instruction, u32 lanes) {
  if (instruction.guard < 0) return lanes;
  u32 holds = 0;
  for (int lane = 0; lane < LANES; lane++) holds |= u32(warp.registers[instruction.guard][lane] & 1) << lane;
  return lanes & (instruction.is_guard_negated ? ~holds : holds);
}

void execute(Warp& warp, const Instruction& instruction) {
  if (instruction.rounding != FE_TONEAREST) std::fesetround(instruction.rounding);
  instruction.handler(warp, instruction);
  if (instruction.rounding != FE_TONEAREST) std::fesetround(FE_TONEAREST);
}

// Takes `lanes` on from the current instruction, until they branch, meet other lanes, or have to wait for them.
void follow(const Kernel& kernel, Warp& warp, u32 lanes) {
  do {
    const Instruction& instruction = kernel[current];
    if (instruction.is_collective && lanes != warp.alive) break;
    counters.instructions++;
    if ((warp.active = guarded(warp, instruction, lanes))) {
      require(!instruction.is_collective || warp.active == ALL_LANES, "only some lanes execute what a whole warp must");
      if (instruction.flow == Instruction::NEXT) execute(warp, instruction);
      if (instruction.flow == Instruction::BARRIER) warp.is_at_barrier = true;
      if (instruction.flow == Instruction::BRANCH) warp.paths[warp.operand(instruction, 0)[0]] |= warp.active;
      if (instruction.flow == Instruction::EXIT) warp.alive &= ~warp.active;
      if (instruction.flow == Instruction::BRANCH || instruction.flow == Instruction::EXIT) lanes &= ~warp.active;
    }
    current++;
  } while (lanes && !warp.is_at_barrier && (warp.paths.empty() || warp.paths.begin()->first > current));
  if (lanes) warp.paths[current] |= lanes;
}

// Until it ends or comes to a barrier. The earliest path goes first, so that the others wait where it will join them.
void run_warp(const Kernel& kernel, Warp& warp) {
  while (warp.alive && !warp.is_at_barrier) {
    const auto can_go = [&](auto path) { return !kernel[path.first].is_collective || path.second == warp.alive; };
    const auto path = std::ranges::find_if(warp.paths, can_go);
    require(path != warp.paths.end(), "the lanes of a warp wait for each other at different instructions");
    const u32 lanes = path->second;
    current = path->first;
    warp.paths.erase(path);
    follow(kernel, warp, lanes);
  }
}

void run_block(const Kernel& kernel, const Launch& launch, std::vector<Warp>& warps) {
  order.block = order.tick();
  shared.reset(launch.shared_bytes);
  for (Warp& warp : warps) {
    warp.paths = {{0, warp.alive = ALL_LANES}};
    warp.has_awaited_previous_kernel = launch.may_overlap ? 0 : ALL_LANES;
    warp.is_at_barrier = false;
    warp.products = {};
    for (Groups& copies : warp.copies) copies.open.clear(), copies.committed.clear();
  }
  while (true) {
    for (Warp& warp : warps) run_warp(kernel, warp);
    if (std::ranges::none_of(warps, &Warp::is_at_barrier)) return;
    const auto is_with_first = [&](const Warp& warp) { return warp.is_at_barrier && warp.paths == warps[0].paths; };
    require(std::ranges::all_of(warps, is_with_first), "some threads wait at a barrier that others never reach");
    for (Warp& warp : warps) warp.is_at_barrier = false;
    order.pass_barrier(launch.threads);
  }
}

void prepare(Warp& warp, int number, const Launch& launch) {
  warp.number = number;
  warp.registers.resize(launch.register_count);
  for (u64 each = 0; each < launch.register_count; each++) warp.registers[each].fill(launch.registers[each]);
  warp.registers[BLOCK_SIZE].fill(launch.threads);
  for (int axis = 0; axis < 3; axis++) warp.registers[GRID_X + axis].fill(launch.grid[axis]);
  for (int lane = 0; lane < LANES; lane++) {
    warp.registers[THREAD][lane] = number * LANES + lane;
    warp.local[lane].assign(launch.local, launch.local + launch.local_bytes);
  }
}

void run_grid(const Kernel& kernel, const Launch& launch) {
  // Kept from launch to launch, since fresh pages for the registers would take longer than most kernels.
  static std::vector<Warp> warps_by_count[MOST_WARPS + 1];
  std::vector<Warp>& warps = warps_by_count[launch.threads / LANES];
  warps.resize(launch.threads / LANES);
  for (size_t number = 0; number < warps.size(); number++) prepare(warps[number], number, launch);
  buffers.assign(launch.buffers, launch.buffers + launch.buffer_count);
  order.launch = order.tick();
  bool has_any_awaited = false;
  const auto [width, height, depth] = launch.grid;
  for (u64 block = 0; block < width * height * depth; block++) {
    for (Warp& warp : warps) {
      warp.registers[BLOCK_X].fill(block % width);
      warp.registers[BLOCK_Y].fill(block / width % height);
      warp.registers[BLOCK_Z].fill(block / width / height);
    }
    run_block(kernel, launch, warps);
    has_any_awaited |= std::ranges::any_of(warps, &Warp::has_awaited_previous_kernel);
  }
  require(has_any_awaited, "a kernel that never awaits the previous one");
}

}  // namespace

extern "C" {

Kernel* new_kernel() { return new Kernel; }
void delete_kernel(Kernel* kernel) { delete kernel; }
const Counters* read_counters() { return &counters; }

// False if the instruction is not interpreted.
bool append(Kernel* kernel, const char* opcode, const int* operands, int count, int guard, bool is_guard_negated) {
  Instruction& instruction = kernel->emplace_back();
  instruction.operands.assign(operands, operands + count);
  instruction.guard = guard;
  instruction.is_guard_negated = is_guard_negated;
  return decode(opcode, instruction);
}

// The fault that stopped it, with the number of the instruction, or else null.
const char* run(const Kernel* kernel, const Launch* launch, int* instruction) {
  try {
    run_grid(*kernel, *launch);
    return nullptr;
  } catch (const Fault& fault) {
    *instruction = current;
    return fault.what;
  }
}
}
