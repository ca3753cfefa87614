// The states of the ring's slots, shared between one reader and many writers.
//
//   free --claim--> filling --publish--> ready --take--> copying --release--> free
//          writer              writer            reader            reader
//
// Each slot has one writer. A published batch carries a ticket, and tickets only grow. The
// reader drops read-ahead by raising the floor: it never takes a ticket below the floor, and a
// writer may claim a slot that holds one. There is no lock, so a killed writer blocks nobody.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>

#include <atomic>
#include <climits>
#include <ctime>
#include <stdexcept>

#include "mapping.h"

namespace prefetch {

// A counter to sleep on. Read it, check the condition, then wait for it to move.
class Signal {
 public:
  uint32_t count() const { return count_.load(std::memory_order_acquire); }

  // Both sides write one word and then read the other, which takes sequential consistency.
  void wait(uint32_t seen, double seconds) {
    timespec limit{static_cast<time_t>(seconds), 0};
    limit.tv_nsec = static_cast<long>((seconds - static_cast<double>(limit.tv_sec)) * 1e9);
    sleeping_.store(1, std::memory_order_seq_cst);
    if (count_.load(std::memory_order_seq_cst) == seen) {
      syscall(SYS_futex, &count_, FUTEX_WAIT, seen, &limit, nullptr, 0);
    }
    sleeping_.store(0, std::memory_order_relaxed);
  }

  void raise() {
    count_.fetch_add(1, std::memory_order_seq_cst);
    if (sleeping_.load(std::memory_order_seq_cst)) {
      syscall(SYS_futex, &count_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }
  }

 private:
  std::atomic<uint32_t> count_;
  std::atomic<uint32_t> sleeping_;  // One sleeper at most.
};

class Ring {
  enum State : uint64_t { kFree, kFilling, kReady, kCopying };

  // A cache line each, so that writers do not slow one another.
  struct alignas(64) Slot {
    std::atomic<uint64_t> word;  // ticket * 4 + state: one word, so they change together
    std::atomic<uint64_t> size;
    std::atomic<int64_t> progress;
    Signal freed;
  };

  struct Header {
    alignas(64) Signal published;
    alignas(64) std::atomic<uint64_t> floor;
  };

 public:
  // The file's first bytes(slots) bytes start as zeros, which is a ring of free slots.
  Ring(int fd, uint32_t slots) : memory_(fd, 0, bytes(slots)), count_(slots) {}

  static size_t bytes(uint32_t slots) { return sizeof(Header) + slots * sizeof(Slot); }

  // Writer. False if the slot is still in use after one wait of at most `seconds`.
  bool claim(uint32_t index, double seconds) {
    Slot& slot = at(index);
    uint32_t seen = slot.freed.count();
    if (try_claim(slot)) return true;
    slot.freed.wait(seen, seconds);
    return try_claim(slot);
  }

  void publish(uint32_t index, uint64_t ticket, uint64_t size) {
    Slot& slot = at(index);
    slot.size.store(size, std::memory_order_relaxed);
    slot.word.store(ticket * 4 + kReady, std::memory_order_release);
    header().published.raise();
  }

  // Frees a slot whose writer gave up or died while filling it.
  void abandon(uint32_t index) {
    uint64_t filling = kFilling;
    at(index).word.compare_exchange_strong(filling, kFree, std::memory_order_acq_rel);
  }

  // Which sample of its batch a writer is on, for error messages.
  void set_progress(uint32_t index, int64_t sample) {
    at(index).progress.store(sample, std::memory_order_relaxed);
  }
  int64_t progress(uint32_t index) { return at(index).progress.load(std::memory_order_relaxed); }

  // Reader.
  bool holds(uint32_t index, uint64_t ticket) {
    return at(index).word.load(std::memory_order_acquire) == ticket * 4 + kReady;
  }

  // The batch's size in bytes, or -1 if it is not there yet.
  int64_t take(uint32_t index, uint64_t ticket) {
    Slot& slot = at(index);
    uint64_t ready = ticket * 4 + kReady;
    if (!slot.word.compare_exchange_strong(ready, kCopying, std::memory_order_acquire)) return -1;
    return static_cast<int64_t>(slot.size.load(std::memory_order_relaxed));
  }

  void release(uint32_t index) {
    Slot& slot = at(index);
    slot.word.store(kFree, std::memory_order_release);
    slot.freed.raise();
  }

  void raise_floor(uint64_t ticket) {
    header().floor.store(ticket, std::memory_order_release);
    for (uint32_t index = 0; index < count_; ++index) at(index).freed.raise();
  }
  uint64_t floor() { return header().floor.load(std::memory_order_acquire); }

  uint32_t published() { return header().published.count(); }
  void wait(uint32_t seen, double seconds) { header().published.wait(seen, seconds); }

 private:
  bool try_claim(Slot& slot) {
    uint64_t word = slot.word.load(std::memory_order_acquire);
    bool unused = word == kFree || (word % 4 == kReady && word / 4 < floor());
    if (!unused || !slot.word.compare_exchange_strong(word, kFilling, std::memory_order_acq_rel)) {
      return false;
    }
    slot.progress.store(-1, std::memory_order_relaxed);
    return true;
  }

  Header& header() { return *static_cast<Header*>(memory_.data()); }

  Slot& at(uint32_t index) {
    if (index >= count_) throw std::out_of_range("no such slot");
    return reinterpret_cast<Slot*>(&header() + 1)[index];
  }

  Mapping memory_;
  uint32_t count_;
};

}  // namespace prefetch
