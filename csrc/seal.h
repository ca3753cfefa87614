// Checksums that show whether stored rows of bytes are still as they were written.
//
// A sealed row is its bytes, then eight more. They depend on a seed and on the row's number, so a
// sound row in the wrong place fails too. They find accidents, and would not stop a forger.
// The disk cache stores them, so their values are part of its format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace prefetch {

constexpr size_t kSealBytes = 8;

namespace sealing {

// The first hexadecimal digits of pi's fraction.
constexpr uint64_t kKeys[] = {0x243f6a8885a308d3, 0x13198a2e03707344, 0xa4093822299f31d0, 0x082efa98ec4e6c89,
                              0x452821e638d01377, 0xbe5466cf34e90c6c, 0xc0ac29b7c97c50dd, 0x3f84d5b5b5470917};
constexpr size_t kLanes = 4, kBlock = 16 * kLanes;  // Enough lanes to keep the multiplier busy.

inline uint64_t fold(uint64_t one, uint64_t other) {
  __uint128_t product = static_cast<__uint128_t>(one) * other;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

inline uint64_t word_at(const uint8_t* bytes) {
  uint64_t word;
  memcpy(&word, bytes, sizeof word);
  return word;
}

inline void absorb(uint64_t* lanes, const uint8_t* block) {
  for (size_t lane = 0; lane < kLanes; ++lane) {
    lanes[lane] += fold(word_at(block + 16 * lane) ^ kKeys[lane], word_at(block + 16 * lane + 8) ^ lanes[lane]);
  }
}

inline uint64_t checksum(const uint8_t* bytes, size_t size, uint64_t seed) {
  uint64_t lanes[kLanes];
  for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] = fold(seed ^ kKeys[lane], kKeys[kLanes + lane]);
  size_t at = 0;
  for (; at + kBlock <= size; at += kBlock) absorb(lanes, bytes + at);
  uint8_t last[kBlock] = {};
  memcpy(last, bytes + at, size - at);
  absorb(lanes, last);
  uint64_t sum = size;
  for (size_t lane = 0; lane < kLanes; ++lane) sum = fold(sum ^ lanes[lane], kKeys[kLanes + lane]);
  return sum;
}

}  // namespace sealing

// `size` is that of one row without its seal.
inline void seal(const uint8_t* rows, size_t count, size_t size, uint64_t seed, uint8_t* out) {
  for (size_t row = 0; row < count; ++row, rows += size, out += size + kSealBytes) {
    uint64_t sum = sealing::checksum(rows, size, seed + row);
    memcpy(out, rows, size);
    memcpy(out + size, &sum, kSealBytes);
  }
}

inline bool are_sealed(const uint8_t* rows, size_t count, size_t size, uint64_t seed) {
  for (size_t row = 0; row < count; ++row, rows += size + kSealBytes) {
    if (sealing::checksum(rows, size, seed + row) != sealing::word_at(rows + size)) return false;
  }
  return true;
}

}  // namespace prefetch
