// Writers race a reader that holds slots for a while and drops its read-ahead at random.
// Payloads are plain memory, so ThreadSanitizer sees any ordering that the ring fails to give.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>
#include <thread>
#include <vector>

#include "ring.h"

namespace {

constexpr uint32_t kWriters = 4, kSlots = 2 * kWriters;
constexpr uint64_t kTickets = 40000;

uint64_t size_of(uint64_t ticket) { return 1 + ticket % 64; }

void require(bool holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "%s\n", what);
  abort();
}

}  // namespace

int main() {
  int fd = memfd_create("stress", 0);
  require(ftruncate(fd, prefetch::Ring::bytes(kSlots)) == 0, "ftruncate");
  prefetch::Ring ring(fd, kSlots);
  std::vector<std::vector<uint64_t>> payloads(kSlots, std::vector<uint64_t>(64));

  std::vector<std::thread> writers;
  for (uint32_t writer = 0; writer < kWriters; ++writer) {
    writers.emplace_back([&, writer] {
      for (uint64_t ticket = writer; ticket < kTickets; ticket += kWriters) {
        uint32_t slot = ticket % kSlots;
        bool claimed = false;
        // A lost wake-up would sleep for the whole minute, and the test would time out.
        while (!claimed && ticket >= ring.floor()) claimed = ring.claim(slot, 60);
        if (!claimed) continue;
        for (uint64_t i = 0; i < size_of(ticket); ++i) payloads[slot][i] = ticket + i;
        if (ticket < ring.floor() && ticket % 3 == 0) {
          ring.abandon(slot);
        } else {
          ring.publish(slot, ticket, size_of(ticket));
        }
      }
    });
  }

  std::mt19937 draws(0);
  std::deque<uint64_t> copying;
  uint64_t taken = 0;
  auto finish_copy = [&] {
    uint64_t ticket = copying.front();
    copying.pop_front();
    for (uint64_t i = 0; i < size_of(ticket); ++i) {
      require(payloads[ticket % kSlots][i] == ticket + i, "a slot changed while it was held");
    }
    ring.release(ticket % kSlots);
  };
  for (uint64_t ticket = 0; ticket < kTickets; ++ticket) {
    if (draws() % 50 == 0 && ticket + 20 < kTickets) ring.raise_floor(ticket += draws() % 20);
    for (;;) {
      uint32_t seen = ring.published();
      int64_t size = ring.take(ticket % kSlots, ticket);
      if (size >= 0) {
        require(static_cast<uint64_t>(size) == size_of(ticket), "another batch's size");
        break;
      }
      if (copying.empty()) {
        ring.wait(seen, 60);
      } else {
        finish_copy();
      }
    }
    ++taken;
    copying.push_back(ticket);
    while (copying.size() > draws() % 4) finish_copy();
  }
  while (!copying.empty()) finish_copy();
  for (std::thread& writer : writers) writer.join();
  printf("%llu batches\n", static_cast<unsigned long long>(taken));
}
