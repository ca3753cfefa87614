// Loads, stores and atomics. An address must be aligned and lie in an argument, and threads must not race.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <vector>

#include "warp.h"

// As SPAN in ../kernels.py: the memory of one argument.
struct Span {
  u64 begin, end;
  u64 may_change;  // Whether the address of any store comes from it.
  u64 has_changed;
};

// Time passes in phases. Another begins with each program, and after each of its barriers.
// Two threads race if one changes a value that the other uses in the same phase, or from another program.
class Races {
 public:
  // `grain` is the size of the kernel's smallest store, within which all bytes have one history.
  void start_launch(const Span* spans, size_t count, u32 grain) {
    spans_ = spans, grain_bits_ = __builtin_ctz(grain), phase_ = 0;
    histories_.clear();
    histories_.resize(count);
  }
  void start_program() {
    if (phase_ > kMostPhases / 2) start_launch(spans_, histories_.size(), 1u << grain_bits_);
    first_phase_ = ++phase_;
  }
  void pass_barrier() { ++phase_; }

  void read(const Span& span, u64 address, u32 size, u32 thread) {
    for (Use& use : uses(span, address, size)) {
      if (clashes(use.writer, thread)) throw Fault{"a race: another thread writes what is read", address};
      // Keep whichever reader a later writer would clash with.
      if (!clashes(use.reader, thread)) use.reader = stamp(thread);
      else if (use.reader >> kThreadBits == phase_) use.reader = stamp(kSeveral);
    }
  }

  // A store that changes nothing is harmless, as when spare threads repeat the last one's work.
  void write(const Span& span, u64 address, u32 size, u32 thread, bool changes) {
    for (Use& use : uses(span, address, size)) {
      if (changes && (clashes(use.writer, thread) || clashes(use.reader, thread))) {
        throw Fault{"a race: another thread uses what is written", address};
      }
      if (changes || !use.writer) use.writer = stamp(thread);
    }
  }

 private:
  static constexpr u32 kThreadBits = 11, kSeveral = (1u << kThreadBits) - 1, kMostPhases = ~0u >> kThreadBits;
  struct Use {
    u32 writer, reader;
  };
  struct Uses {
    Use *first, *last;
    Use* begin() const { return first; }
    Use* end() const { return last; }
  };
  struct Free {
    void operator()(Use* uses) const { free(uses); }
  };

  u32 stamp(u32 thread) const { return phase_ << kThreadBits | thread; }
  bool clashes(u32 earlier, u32 thread) const {
    u32 phase = earlier >> kThreadBits;
    return earlier && earlier != stamp(thread) && (phase < first_phase_ || phase == phase_);
  }
  Uses uses(const Span& span, u64 address, u32 size) {
    auto& history = histories_[&span - spans_];
    u64 origin = span.begin >> grain_bits_;
    if (!history) history.reset(static_cast<Use*>(calloc((span.end >> grain_bits_) - origin + 1, sizeof(Use))));
    return {history.get() + ((address >> grain_bits_) - origin),
            history.get() + (((address + size - 1) >> grain_bits_) - origin + 1)};
  }

  const Span* spans_;
  std::vector<std::unique_ptr<Use, Free>> histories_;
  u32 grain_bits_, phase_, first_phase_;
};

struct Memory {
  Span* spans;
  size_t span_count;
  std::vector<u8> shared;
  alignas(16) u8 local[1024][256];  // For each thread. Kernels have no stack, but libdevice's sine uses a few bytes.
  Races races;
  u64 loaded, stored;  // Bytes of global memory, summed over threads.

  Span* span_of(u64 first, u64 end) {
    for (Span* span = spans; span < spans + span_count; ++span) {
      if (span->begin <= first && first < end && end <= span->end) return span;
    }
    return nullptr;
  }
};
inline Memory memory;

enum Space { kGlobal, kVolatile, kShared, kLocal };
enum Access { kLoad, kStore, kAtomic };

// Calls `visit(lane, pointer, span)` for each lane, with a null span where no race is looked for.
template <Space kSpace, Access kAccess, class Visit>
[[gnu::always_inline]] inline void each_place(Warp& warp, const Instruction& instruction, u32 lanes, u32 size, Visit visit) {
  if constexpr (kSpace < kShared) {
    (kAccess == kLoad ? memory.loaded : memory.stored) += size * __builtin_popcount(lanes);
  }
  Span* span = nullptr;
  u64 begin = 0, room = 0;
  bool is_watched = false;
  for (; lanes; lanes &= lanes - 1) {
    int lane = __builtin_ctz(lanes);
    u64 address = instruction.offset + warp.get<std::conditional_t<kSpace >= kShared, s32, u64>>(instruction.operands[0], lane);
    if (address & (size - 1)) throw Fault{"a misaligned address", address};
    if constexpr (kSpace == kShared) {
      if (address >= memory.shared.size() || size > memory.shared.size() - address) {
        throw Fault{"an address outside shared memory", address};
      }
      visit(lane, memory.shared.data() + address, nullptr);
    } else if constexpr (kSpace == kLocal) {
      if (address > sizeof memory.local[0] - size) throw Fault{"an address outside local memory", address};
      visit(lane, memory.local[warp.first_thread + lane] + address, nullptr);
    } else {
      if (__builtin_expect(address - begin >= room, false)) {
        span = memory.span_of(address, address + size);
        if (!span) throw Fault{kAccess == kLoad ? "a read outside its arguments" : "a write outside its arguments", address};
        if (kAccess != kLoad && !span->may_change) throw Fault{"a write that strays into another argument", address};
        span->has_changed |= kAccess != kLoad;
        begin = span->begin, room = span->end - begin - size + 1;
        is_watched = kSpace == kGlobal && kAccess != kAtomic && span->may_change;
      }
      visit(lane, reinterpret_cast<u8*>(address), is_watched ? span : nullptr);
    }
  }
}

// Most loads read one argument that nothing writes. For those this does in a few vector steps what each_place does.
template <class T>
[[gnu::always_inline]] inline bool load_unwatched(Warp& warp, const Instruction& instruction, u32 lanes, T* values) {
  u64 first = instruction.offset + warp.get<u64>(instruction.operands[0], __builtin_ctz(lanes));
  const Span* span = memory.span_of(first, first + sizeof(T));
  if (!span || span->may_change || first % sizeof(T) || span->end - span->begin > INT32_MAX) return false;
  const u32* address = warp.file + instruction.operands[0];
  u64 base = span->begin - instruction.offset;
  u32 last = u32(span->end - span->begin - sizeof(T)), first_place = u32(first - span->begin), bad = 0;
  alignas(32) u32 places[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    u32 low = address[lane] - u32(base), high = address[kLanes + lane] - u32(base >> 32) - (address[lane] < u32(base));
    u32 taken = 0 - (lanes >> lane & 1);
    bad |= (high | (low > last) | (low - first_place) % u32{sizeof(T)}) & taken;
    places[lane] = (low & taken) | (first_place & ~taken);
  }
  if (bad) return false;
  const u8* bytes = reinterpret_cast<u8*>(span->begin);
  for (int lane = 0; lane < kLanes; ++lane) memcpy(values + lane, bytes + places[lane], sizeof(T));
  memory.loaded += sizeof(T) * __builtin_popcount(lanes);
  return true;
}

// The operands are the address, then the registers.
template <Space kSpace, class T, u32 kCount> void load(Warp& warp, const Instruction& instruction, u32 lanes) {
  using Extended = std::conditional_t<std::is_signed_v<T>, s64, u64>;
  alignas(32) T values[kCount][kLanes];
  if (kSpace >= kShared || kCount > 1 || !load_unwatched(warp, instruction, lanes, values[0])) {
    each_place<kSpace, kLoad>(warp, instruction, lanes, kCount * sizeof(T), [&](int lane, u8* place, Span* span) {
      if (span) memory.races.read(*span, u64(place), kCount * sizeof(T), warp.first_thread + lane);
      for (u32 part = 0; part < kCount; ++part) memcpy(&values[part][lane], place + part * sizeof(T), sizeof(T));
    });
  }
  for (u32 part = 0; part < kCount; ++part) {
    u32 name = instruction.operands[1 + part];
    if (instruction.is_wide) warp.set<Extended>(name, lanes, [&](int lane) { return Extended(values[part][lane]); });
    else warp.set<u32>(name, lanes, [&](int lane) { return u32(values[part][lane]); });
  }
}

template <Space kSpace, class T, u32 kCount> void store(Warp& warp, const Instruction& instruction, u32 lanes) {
  each_place<kSpace, kStore>(warp, instruction, lanes, kCount * sizeof(T), [&](int lane, u8* place, Span* span) {
    T values[kCount];
    for (u32 part = 0; part < kCount; ++part) values[part] = warp.get<T>(instruction.operands[1 + part], lane);
    if (span) {
      memory.races.write(*span, u64(place), sizeof values, warp.first_thread + lane, memcmp(place, values, sizeof values));
    }
    memcpy(place, values, sizeof values);
  });
}

// The operands are the address, the old value and the other input.
template <Space kSpace, class Function> void atomic(Warp& warp, const Instruction& instruction, u32 lanes) {
  each_place<kSpace, kAtomic>(warp, instruction, lanes, 4, [&](int lane, u8* place, Span*) {
    u32 *value = reinterpret_cast<u32*>(place), old = *value;
    *value = Function{}(old, warp.get<u32>(instruction.operands[2], lane));
    warp.file[instruction.operands[1] + lane] = old;
  });
}

template <Space kSpace> void define_accesses(const std::string& space) {
  for_types<u8, s8, u16, s16, u32, s32, u64>([&]<class T>(T) {
    handlers["ld" + space + suffix<T>()] = load<kSpace, T, 1>;
    if constexpr (!std::is_signed_v<T>) {
      handlers["ld" + space + ".v2" + suffix<T>()] = load<kSpace, T, 2>;
      handlers["ld" + space + ".v4" + suffix<T>()] = load<kSpace, T, 4>;
      handlers["st" + space + suffix<T>()] = store<kSpace, T, 1>;
      handlers["st" + space + ".v2" + suffix<T>()] = store<kSpace, T, 2>;
      handlers["st" + space + ".v4" + suffix<T>()] = store<kSpace, T, 4>;
    }
  });
  handlers["atom" + space + ".add.u32"] = atomic<kSpace, std::plus<u32>>;
  handlers["atom" + space + ".or.u32"] = atomic<kSpace, std::bit_or<u32>>;
}

inline void define_memory() {
  define_accesses<kGlobal>(".global");
  define_accesses<kShared>(".shared");
  handlers["ld.local.u32"] = load<kLocal, u32, 1>;
  handlers["st.local.u32"] = store<kLocal, u32, 1>;
  handlers["ld.volatile.global.u32"] = load<kVolatile, u32, 1>;
}
