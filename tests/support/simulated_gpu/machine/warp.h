// A warp's registers, and the form in which ../ptx.py hands over a kernel.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <unordered_map>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using f32 = float;
using f64 = double;

constexpr int kLanes = 32;
constexpr u32 kAllLanes = ~0u;

struct Instruction;
struct Warp;
// `lanes` has a bit for each lane that takes part.
using Handler = void (*)(Warp&, const Instruction&, u32 lanes);

// Those from kWholeWarp on wait until all of a warp's lanes have come.
enum Flow : u32 { kPlain, kBranch, kReturn, kWholeWarp, kBarrier };

// As INSTRUCTION in ../ptx.py. A register is the index of its first word in the warp's file.
struct Instruction {
  Handler handler;
  Flow flow;
  u32 line;
  u32 guard, inverted;  // The lanes that take part are the guard's bits, xor `inverted`.
  s64 offset;           // From an address; or a branch's target; or the register that names an exchange's lanes.
  u32 count;            // Of the registers in a vector.
  u32 is_wide;          // Whether a load's registers have 64 bits.
  u32 operands[6];
};

struct Fault {
  const char* what;
  u64 address;
};

template <class To, class From> To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A register has a word for each lane, then another if it has 64 bits. A predicate is one word, with a bit a lane.
struct Warp {
  u32* file;
  u32 first_thread;
  u32 live;  // The lanes that have not returned.
  u32 at;    // The next instruction, unless the lanes have parted.
  bool has_parted;
  u32 each_at[kLanes];
  u64 executed;

  template <class T> [[gnu::always_inline]] T get(u32 name, int lane) const {
    const u32* words = file + name;
    if constexpr (std::is_same_v<T, bool>) return words[0] >> lane & 1;
    else if constexpr (sizeof(T) == 8) return bits_as<T>(words[lane] | u64{words[kLanes + lane]} << 32);
    else if constexpr (sizeof(T) == 4) return bits_as<T>(words[lane]);
    else return static_cast<T>(words[lane]);
  }

  // `value(lane)` is called for every lane, and may read the register that is set.
  template <class T, class Value> [[gnu::always_inline]] void set(u32 name, u32 lanes, Value value) {
    u32* words = file + name;
    if constexpr (std::is_same_v<T, bool>) {
      u32 truths = 0;
#pragma GCC unroll 1
      for (int lane = 0; lane < kLanes; ++lane) truths |= u32{value(lane)} << lane;
      words[0] = (words[0] & ~lanes) | (truths & lanes);
    } else {
      alignas(32) u32 low[kLanes], high[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        T result = value(lane);
        if constexpr (sizeof(T) == 8) low[lane] = u32(bits_as<u64>(result)), high[lane] = u32(bits_as<u64>(result) >> 32);
        else if constexpr (sizeof(T) == 4) low[lane] = bits_as<u32>(result);
        else low[lane] = static_cast<u32>(result);
      }
      keep(words, low, lanes);
      if constexpr (sizeof(T) == 8) keep(words + kLanes, high, lanes);
    }
  }

  [[gnu::always_inline]] static void keep(u32* __restrict words, const u32* __restrict values, u32 lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      u32 taken = 0 - (lanes >> lane & 1);
      words[lane] = lanes == kAllLanes ? values[lane] : (values[lane] & taken) | (words[lane] & ~taken);
    }
  }
};

// Every opcode that the machine knows, spelled as ../ptx.py spells it.
inline std::unordered_map<std::string, Handler> handlers;

template <class T> std::string suffix() {
  if constexpr (std::is_same_v<T, bool>) return ".pred";
  else return (std::is_floating_point_v<T> ? ".f" : std::is_signed_v<T> ? ".s" : ".u") + std::to_string(8 * sizeof(T));
}

template <class... Types, class Action> void for_types(Action action) { (action(Types{}), ...); }
