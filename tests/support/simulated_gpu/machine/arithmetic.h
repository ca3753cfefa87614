// The instructions that touch only registers, as NVIDIA's "Parallel Thread Execution ISA" defines them.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <utility>

#include "warp.h"

template <class Function, class Result, class... Inputs, size_t... kAt>
[[gnu::always_inline]] inline void apply(Warp& warp, const Instruction& instruction, u32 lanes,
                                         Result (Function::*)(Inputs...) const, std::index_sequence<kAt...>) {
  const u32 names[] = {instruction.operands[1 + kAt]...};
  warp.set<Result>(instruction.operands[0], lanes,
                   [&](int lane) { return Function{}(warp.get<Inputs>(names[kAt], lane)...); });
}

template <class Function, class Result, class... Inputs> constexpr auto inputs_of(Result (Function::*)(Inputs...) const) {
  return std::index_sequence_for<Inputs...>{};
}

// An opcode that does this in each lane. The lambda's types say how its registers are read and written.
template <class Function> void define(const std::string& opcode, Function) {
  handlers[opcode] = [](Warp& warp, const Instruction& instruction, u32 lanes) {
    apply(warp, instruction, lanes, &Function::operator(), inputs_of(&Function::operator()));
  };
}

template <class T> constexpr u32 kBits = 8 * sizeof(T);
template <class T> using Twice = std::conditional_t<
    sizeof(T) == 2, std::conditional_t<std::is_signed_v<T>, s32, u32>,
    std::conditional_t<sizeof(T) == 4, std::conditional_t<std::is_signed_v<T>, s64, u64>,
                       std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>>>;

template <class T> T shifted_left(T value, u32 by) { return by < kBits<T> ? T(value << (by % kBits<T>)) : 0; }
template <class T> T shifted_right(T value, u32 by) {
  T most = T(value >> std::min(by, kBits<T> - 1));
  return std::is_signed_v<T> || by < kBits<T> ? most : 0;
}

template <class T> void define_comparisons() {
  std::string type = suffix<T>();
  define("setp.eq" + type, [](T a, T b) { return a == b; });
  define("setp.ne" + type, [](T a, T b) { return bool((a < b) | (a > b)); });
  define("setp.lt" + type, [](T a, T b) { return a < b; });
  define("setp.le" + type, [](T a, T b) { return a <= b; });
  define("setp.gt" + type, [](T a, T b) { return a > b; });
  define("setp.ge" + type, [](T a, T b) { return a >= b; });
  if constexpr (std::is_floating_point_v<T>) {  // These hold for a NaN too.
    define("setp.equ" + type, [](T a, T b) { return !((a < b) | (a > b)); });
    define("setp.neu" + type, [](T a, T b) { return a != b; });
    define("setp.ltu" + type, [](T a, T b) { return !(a >= b); });
    define("setp.leu" + type, [](T a, T b) { return !(a > b); });
    define("setp.gtu" + type, [](T a, T b) { return !(a <= b); });
    define("setp.geu" + type, [](T a, T b) { return !(a < b); });
    define("setp.nan" + type, [](T a, T b) { return bool((a != a) | (b != b)); });
    define("setp.num" + type, [](T a, T b) { return bool((a == a) & (b == b)); });
  }
}

template <class T> void define_integers() {
  using Wide = Twice<T>;
  std::string type = suffix<T>();
  define_comparisons<T>();
  define("add" + type, [](T a, T b) { return T(a + b); });
  define("sub" + type, [](T a, T b) { return T(a - b); });
  define("mul.lo" + type, [](T a, T b) { return T(a * b); });
  define("mul.hi" + type, [](T a, T b) { return T(Wide(a) * b >> kBits<T>); });
  define("mad.lo" + type, [](T a, T b, T c) { return T(a * b + c); });
  // What a division by zero gives is left open, and lanes whose results are not used do divide by it.
  define("div" + type, [](T a, T b) { return T(b ? Wide(a) / b : -1); });
  define("rem" + type, [](T a, T b) { return T(b ? Wide(a) % b : -1); });
  define("min" + type, [](T a, T b) { return T(a < b ? a : b); });
  define("max" + type, [](T a, T b) { return T(a > b ? a : b); });
  define("shr" + type, [](T a, u32 by) { return shifted_right(a, by); });
  define("bfe" + type, [](T a, u32 first, u32 length) {
    u32 spare = kBits<T> - std::min(length & 255, kBits<T>);
    return shifted_right(shifted_left(shifted_right(a, first & 255), spare), spare);
  });
  if constexpr (sizeof(T) < 8) {
    define("mul.wide" + type, [](T a, T b) { return Wide(Wide(a) * b); });
    define("mad.wide" + type, [](T a, T b, Wide c) { return Wide(Wide(a) * b + c); });
  }
  if constexpr (std::is_signed_v<T>) {
    define("neg" + type, [](T a) { return T(-a); });
    define("abs" + type, [](T a) { return T(a < 0 ? -a : a); });
    define("min.relu" + type, [](T a, T b) { return T(a < 0 || b < 0 ? 0 : a < b ? a : b); });
  } else {
    define("mov" + type, [](T a) { return a; });
    define("selp" + type, [](T a, T b, bool first) { return first ? a : b; });
    define("and" + type, [](T a, T b) { return T(a & b); });
    define("or" + type, [](T a, T b) { return T(a | b); });
    define("xor" + type, [](T a, T b) { return T(a ^ b); });
    define("not" + type, [](T a) { return T(~a); });
    define("shl" + type, [](T a, u32 by) { return shifted_left(a, by); });
    define("popc" + type, [](T a) { return u32(__builtin_popcountll(a)); });
    define("bfi" + type, [](T field, T into, u32 first, u32 length) {
      T mask = shifted_left(T(shifted_left(T{1}, length & 255) - 1), first & 255);
      return T((into & ~mask) | (shifted_left(field, first & 255) & mask));
    });
  }
}

// Two values side by side in one register.
template <class T, class Pair, class Function> void define_pairs(const std::string& opcode, Function) {
  using Half = std::conditional_t<sizeof(T) == 2, u16, u32>;
  define(opcode + suffix<T>() + "x2", [](Pair a, Pair b) {
    auto half = [&](u32 by) { return Pair(bits_as<Half>(T(Function{}(bits_as<T>(Half(a >> by)), bits_as<T>(Half(b >> by)))))) << by; };
    return Pair(half(0) | half(kBits<T>));
  });
}

// NVIDIA gives these results only to within a bit or two. Moving them shows up a kernel that needs more.
inline f32 roughly(f32 value) {
  u32 bits = bits_as<u32>(value);
  return std::isnormal(value) ? bits_as<f32>(bits + (bits * 2654435761u >> 16) % 3 - 1) : value;
}

inline f32 flushed(f32 value) {
  return std::fabs(value) < std::numeric_limits<f32>::min() ? std::copysign(0.0f, value) : value;
}

template <class T> void define_floats() {
  std::string type = suffix<T>();
  define_comparisons<T>();
  // With no ".rn", ptxas may fuse a product into a sum, so what the PTX gives says little. Those are left out.
  define("add.rn" + type, [](T a, T b) { return a + b; });
  define("sub.rn" + type, [](T a, T b) { return a - b; });
  define("mul.rn" + type, [](T a, T b) { return a * b; });
  define("div.rn" + type, [](T a, T b) { return a / b; });
  define("rcp.rn" + type, [](T a) { return 1 / a; });
  define("fma.rn" + type, [](T a, T b, T c) { return std::fma(a, b, c); });
  define("neg" + type, [](T a) { return -a; });
  define("abs" + type, [](T a) { return std::fabs(a); });
  define("min" + type, [](T a, T b) { return (a < b) | (b != b) ? a : b; });
  define("max" + type, [](T a, T b) { return (a > b) | (b != b) ? a : b; });
  define("cvt.rni" + type + type, [](T a) { return std::nearbyint(a); });
  define("cvt.rzi" + type + type, [](T a) { return std::trunc(a); });
  define("cvt.rmi" + type + type, [](T a) { return std::floor(a); });
  define("cvt.rpi" + type + type, [](T a) { return std::ceil(a); });
}

template <class To, class From> To saturated(From value) {
  using Limits = std::numeric_limits<To>;
  bool is_low = value <= From(Limits::min()), is_high = value >= From(Limits::max());
  To inside = To(is_low | is_high | (value != value) ? 0 : value);
  return is_low ? Limits::min() : is_high ? Limits::max() : inside;
}

// To the nearest float of 16 bits, with ties to even.
template <int kFraction> u16 narrowed(f64 value) {
  constexpr int kBias = (1 << (14 - kFraction)) - 1, kInfinity = (2 * kBias + 1) << kFraction;
  if (value != value) return 0x7FFF;
  int exponent = std::clamp(std::ilogb(value), 1 - kBias, kBias + 1);
  f64 steps = std::nearbyint(std::ldexp(std::fabs(value), kFraction - exponent));
  f64 magnitude = std::min<f64>(((exponent + kBias - 1) << kFraction) + steps, kInfinity);
  return u16(u16(magnitude) | std::signbit(value) << 15);
}

inline void define_conversions() {
  for_types<u8, s8, u16, s16, u32, s32, u64, s64>([]<class From>(From) {
    for_types<u16, s16, u32, s32, u64, s64>([]<class To>(To) {
      define("cvt" + suffix<To>() + suffix<From>(), [](From a) { return To(a); });
    });
    if constexpr (sizeof(From) > 1) {
      for_types<f32, f64>([]<class Float>(Float) {
        define("cvt.rn" + suffix<Float>() + suffix<From>(), [](From a) { return Float(a); });
        define("cvt.rzi" + suffix<From>() + suffix<Float>(), [](Float a) { return saturated<From>(a); });
      });
    }
  });
  define("cvt.rni.s32.f64", [](f64 a) { return saturated<s32>(std::nearbyint(a)); });
  define("cvt.f64.f32", [](f32 a) { return f64(a); });
  define("cvt.rn.f32.f64", [](f64 a) { return f32(a); });
  for_types<f32, f64>([]<class From>(From) {
    define("cvt.rn.f16" + suffix<From>(), [](From a) { return narrowed<10>(a); });
    define("cvt.rn.bf16" + suffix<From>(), [](From a) { return narrowed<7>(a); });
  });
  define("cvt.rn.f16x2.f32", [](f32 high, f32 low) { return u32(narrowed<10>(high)) << 16 | narrowed<10>(low); });
  define("cvt.rn.bf16x2.f32", [](f32 high, f32 low) { return u32(narrowed<7>(high)) << 16 | narrowed<7>(low); });
}

template <class Function> void define_logic(const std::string& opcode, Function) {
  handlers[opcode + ".pred"] = [](Warp& warp, const Instruction& instruction, u32 lanes) {
    u32 *file = warp.file, result = Function{}(file[instruction.operands[1]], file[instruction.operands[2]]);
    file[instruction.operands[0]] ^= (file[instruction.operands[0]] ^ result) & lanes;
  };
}

// mov.b64 whole, {parts}, and the other way round. The whole is the first operand of both.
template <class Whole> void define_packing() {
  handlers["pack" + suffix<Whole>()] = [](Warp& warp, const Instruction& instruction, u32 lanes) {
    u32 width = kBits<Whole> / instruction.count;
    warp.set<Whole>(instruction.operands[0], lanes, [&](int lane) {
      Whole whole = 0;
      for (u32 part = 0; part < instruction.count; ++part) {
        whole |= Whole(warp.get<u32>(instruction.operands[1 + part], lane) & (~0u >> (32 - width))) << part * width;
      }
      return whole;
    });
  };
  handlers["unpack" + suffix<Whole>()] = [](Warp& warp, const Instruction& instruction, u32 lanes) {
    for (u32 part = 0, whole = instruction.operands[0]; part < instruction.count; ++part) {
      u32 by = part * kBits<Whole> / instruction.count;
      warp.set<u32>(instruction.operands[1 + part], lanes, [&](int lane) { return u32(warp.get<Whole>(whole, lane) >> by); });
    }
  };
}

// The operands are the result, the value, and which lane to take it from. ../ptx.py checks the others.
template <class Source> void define_shuffle(const std::string& mode, Source) {
  handlers["shfl.sync." + mode + ".u32"] = [](Warp& warp, const Instruction& instruction, u32 lanes) {
    warp.set<u32>(instruction.operands[0], lanes, [&](int lane) {
      u32 source = Source{}(u32(lane), warp.get<u32>(instruction.operands[2], lane) % kLanes);
      return warp.get<u32>(instruction.operands[1], source < kLanes ? source : lane);
    });
  };
}

template <class T, class Function> void define_reduction(const std::string& name, Function) {
  handlers["redux.sync." + name + suffix<T>()] = [](Warp& warp, const Instruction& instruction, u32 lanes) {
    T total = warp.get<T>(instruction.operands[1], 0);
    for (int lane = 1; lane < kLanes; ++lane) total = Function{}(total, warp.get<T>(instruction.operands[1], lane));
    warp.set<T>(instruction.operands[0], lanes, [&](int) { return total; });
  };
}

inline void define_arithmetic() {
  auto least = [](auto a, auto b) { return a < b ? a : b; };
  auto most = [](auto a, auto b) { return a > b ? a : b; };
  for_types<u16, s16, u32, s32, u64, s64>([]<class T>(T) { define_integers<T>(); });
  for_types<u16, s16>([&]<class T>(T) {
    define_pairs<T, u32>("add", std::plus{});
    define_pairs<T, u32>("min", least);
    define_pairs<T, u32>("max", most);
  });
  define_floats<f32>();
  define_floats<f64>();
  define("div.full.f32", [](f32 a, f32 b) { return roughly(a / b); });
  define("ex2.approx.f32", [](f32 a) { return roughly(std::exp2(a)); });
  define("div.rn.ftz.f32", [](f32 a, f32 b) { return flushed(flushed(a) / flushed(b)); });
  define("cvt.rmi.ftz.f32.f32", [](f32 a) { return std::floor(flushed(a)); });
  define_conversions();

  define("prmt.u32", [](u32 low, u32 high, u32 picks) {
    u32 result = 0;
    for (int byte = 0; byte < 4; ++byte) {
      u32 pick = picks >> 4 * byte, value = (pick & 4 ? high : low) >> 8 * (pick & 3) & 255;
      result |= (pick & 8 ? (value >> 7) * 255 : value) << 8 * byte;
    }
    return result;
  });
  define("shf.l.wrap.u32", [](u32 low, u32 high, u32 by) { return u32((u64{high} << 32 | low) << by % 32 >> 32); });
  define("shf.r.wrap.u32", [](u32 low, u32 high, u32 by) { return u32((u64{high} << 32 | low) >> by % 32); });
  for_types<u16, u32, u64>([]<class T>(T) { define_packing<T>(); });

  define_logic("and", std::bit_and{});
  define_logic("or", std::bit_or{});
  define_logic("xor", std::bit_xor{});
  define_logic("not", [](u32 a, u32) { return ~a; });
  define_logic("mov", [](u32 a, u32) { return a; });

  define_shuffle("bfly", std::bit_xor{});
  define_shuffle("up", std::minus{});
  define_shuffle("down", std::plus{});
  define_shuffle("idx", [](u32, u32 source) { return source; });
  for_types<u32, s32>([&]<class T>(T) {
    define_reduction<T>("add", std::plus{});
    define_reduction<T>("min", least);
    define_reduction<T>("max", most);
  });
  handlers["vote.sync.ballot.u32"] = [](Warp& warp, const Instruction& instruction, u32 lanes) {
    u32 votes = warp.file[instruction.operands[1]];
    warp.set<u32>(instruction.operands[0], lanes, [&](int) { return votes; });
  };
}
