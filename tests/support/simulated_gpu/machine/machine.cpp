// Runs a kernel's PTX, a warp at a time. Programs run one after another, and their warps from barrier to barrier.
#include <cstdio>

#include "arithmetic.h"
#include "memory.h"

// As Launch in ../kernels.py.
struct Launch {
  const Instruction* code;
  const u32* file;  // What each warp's registers start as.
  u64 file_words;
  u64 grid[3], threads, shared_bytes, grain, is_backwards;
  Span* spans;
  u64 span_count;
  // What it did.
  u64 instructions, longest, loaded, stored;
  char fault[200];
};

namespace {

// The registers that ../ptx.py puts first. The very first is a predicate that always holds.
enum Special : u32 { kThread = kLanes, kLane = 2 * kLanes, kProgram = 3 * kLanes };
constexpr u64 kMostInstructions = u64{1} << 30;  // For one warp. A kernel that never ends must fail its test.

// The lanes to run next, when they are in different places: the hindmost of those that wait for no others.
u32 hindmost(Warp& warp, const Instruction* code) {
  u32 lanes = 0, others = 0;
  warp.at = ~0u;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!(warp.live >> lane & 1)) continue;
    u32 at = warp.each_at[lane];
    others |= at ^ warp.each_at[__builtin_ctz(warp.live)];
    if (code[at].flow >= kWholeWarp || at > warp.at) continue;
    lanes = (at == warp.at ? lanes : 0) | 1u << lane, warp.at = at;
  }
  if (!others) {
    warp.has_parted = false, warp.at = warp.each_at[__builtin_ctz(warp.live)];
    return warp.live;
  }
  if (lanes) return lanes;
  warp.at = warp.each_at[__builtin_ctz(warp.live)];
  throw Fault{"lanes that wait for each other in different places", 0};
}

void send(Warp& warp, u32 lanes, u32 to) {
  for (; lanes; lanes &= lanes - 1) warp.each_at[__builtin_ctz(lanes)] = to;
}

// Up to the warp's next barrier, or its end.
void advance(Warp& warp, const Instruction* code) {
  while (warp.live) {
    u32 here = warp.has_parted ? hindmost(warp, code) : warp.live;
    const Instruction& instruction = code[warp.at];
    u32 lanes = here & (warp.file[instruction.guard] ^ instruction.inverted), next = warp.at + 1;
    ++warp.executed;
    if (instruction.flow == kPlain) {
      if (lanes) instruction.handler(warp, instruction, lanes);
    } else if (instruction.flow == kBranch) {
      if (warp.executed > kMostInstructions) throw Fault{"a loop that does not end", 0};
      if (lanes == here) {
        next = u32(instruction.offset);
      } else if (lanes) {
        send(warp, lanes, u32(instruction.offset));
        here &= ~lanes, warp.has_parted = true;
      }
    } else if (instruction.flow == kReturn) {
      warp.live &= ~lanes;
    } else if (lanes) {
      if (instruction.flow == kWholeWarp) lanes &= warp.file[instruction.offset];
      if (lanes != kAllLanes) throw Fault{"part of a warp, where all of it is needed", 0};
      if (instruction.flow == kBarrier) {
        warp.at = next;
        return;
      }
      instruction.handler(warp, instruction, lanes);
    }
    if (warp.has_parted) send(warp, here, next);
    warp.at = next;
  }
}

void run_program(Launch& launch, std::vector<Warp>& warps, u64 number, Warp*& running) {
  const u64* grid = launch.grid;
  u32 place[] = {u32(number % grid[0]), u32(number / grid[0] % grid[1]), u32(number / grid[0] / grid[1])};
  for (Warp& warp : warps) {
    for (int axis = 0; axis < 3; ++axis) std::fill_n(warp.file + kProgram + axis * kLanes, kLanes, place[axis]);
    warp.live = kAllLanes, warp.at = 0, warp.has_parted = false, warp.executed = 0;
  }
  memory.shared.assign(launch.shared_bytes, 0x7F);
  memory.races.start_program();
  for (size_t ended = 0; ended < warps.size(); memory.races.pass_barrier()) {
    for (size_t turn = 0; turn < warps.size(); ++turn) {
      running = &warps[launch.is_backwards ? warps.size() - 1 - turn : turn];
      advance(*running, launch.code);
      ended += !running->live;
    }
    if (ended && ended < warps.size()) throw Fault{"a barrier that some warps never reach", 0};
  }
  for (Warp& warp : warps) launch.instructions += warp.executed, launch.longest = std::max(launch.longest, warp.executed);
}

}  // namespace

// Null for an opcode that the machine does not know.
extern "C" Handler handler_of(const char* opcode) {
  if (handlers.empty()) {
    define_arithmetic();
    define_memory();
    handlers["bar.warp.sync"] = [](Warp&, const Instruction&, u32) {};
    handlers["trap"] = [](Warp&, const Instruction&, u32) { throw Fault{"a trap or a call", 0}; };
  }
  auto found = handlers.find(opcode);
  return found == handlers.end() ? nullptr : found->second;
}

extern "C" void run(Launch* launch) {
  std::vector<Warp> warps(launch->threads / kLanes);
  std::vector<u32> files(warps.size() * launch->file_words + kLanes);
  u32* file = files.data() + -u64(files.data()) % 64 / 4;
  for (Warp& warp : warps) {
    warp.file = file, warp.first_thread = u32(&warp - warps.data()) * kLanes;
    file = std::copy_n(launch->file, launch->file_words, file);
    for (u32 lane = 0; lane < kLanes; ++lane) warp.file[kThread + lane] = warp.first_thread + lane, warp.file[kLane + lane] = lane;
  }
  memory.spans = launch->spans, memory.span_count = launch->span_count, memory.loaded = memory.stored = 0;
  memory.races.start_launch(launch->spans, launch->span_count, u32(launch->grain));
  u64 programs = launch->grid[0] * launch->grid[1] * launch->grid[2], number = 0;
  Warp* running = nullptr;
  try {
    for (u64 turn = 0; turn < programs; ++turn) {
      number = launch->is_backwards ? programs - 1 - turn : turn;
      run_program(*launch, warps, number, running);
    }
  } catch (const Fault& fault) {
    snprintf(launch->fault, sizeof launch->fault, "%s (PTX line %u, program %lu, warp %u, address %#lx)", fault.what,
             launch->code[running->at].line, number, running->first_thread / kLanes, fault.address);
  }
  memory.races.start_launch(nullptr, 0, 1);
  launch->loaded = memory.loaded, launch->stored = memory.stored;
}
