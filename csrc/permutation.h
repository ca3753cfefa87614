// A keyed permutation of [0, size) that is computed one position at a time.
//
// A Feistel network permutes the smallest power of two that holds `size`, and a result past the
// end is fed through again. prefetch/epochs/permutation_kernel.py computes the same values on a
// GPU. Saved states depend on them: changing anything here changes the state format.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace prefetch {

class Permutation {
 public:
  Permutation(uint64_t size, uint64_t key) : size_(size), key_(key) {
    // Halves of under 3 bits mix too slowly to make every order of a tiny set equally likely.
    int bits = 6;
    while (bits < 62 && (uint64_t{1} << bits) < size) ++bits;
    low_bits_ = bits / 2;
    low_mask_ = (1u << low_bits_) - 1;
    high_mask_ = (1u << (bits - low_bits_)) - 1;
  }

  // Replaces each position by its value.
  void apply(int64_t* values, size_t count) const {
    // Whole passes over a block vectorise; walking one value at a time would not.
    constexpr size_t kBlock = 512;
    uint32_t high[kBlock], low[kBlock], where[kBlock];
    for (size_t start = 0; start < count; start += kBlock) {
      int64_t* block = values + start;
      size_t left = std::min(kBlock, count - start);
      for (size_t i = 0; i < left; ++i) where[i] = static_cast<uint32_t>(i);
      while (left > 0) {
        for (size_t i = 0; i < left; ++i) {
          high[i] = static_cast<uint32_t>(block[where[i]] >> low_bits_);
          low[i] = static_cast<uint32_t>(block[where[i]]) & low_mask_;
        }
        scramble(high, low, left);
        size_t outside = 0;
        for (size_t i = 0; i < left; ++i) {
          uint64_t value = uint64_t{high[i]} << low_bits_ | low[i];
          block[where[i]] = static_cast<int64_t>(value);
          where[outside] = where[i];
          outside += value >= size_;
        }
        left = outside;
      }
    }
  }

 private:
  static uint32_t mix(uint32_t x) {
    x *= 0x2c1b3c6du;
    x ^= x >> 15;
    x *= 0x297a2d39u;
    return x ^ x >> 15;
  }

  void scramble(uint32_t* high, uint32_t* low, size_t count) const {
    uint32_t first = static_cast<uint32_t>(key_), second = static_cast<uint32_t>(key_ >> 32);
    for (int round = 0; round < 4; ++round) {
      first = mix(first + second + 1);
      second = mix(first + second + 1);
      for (size_t i = 0; i < count; ++i) {
        high[i] = (high[i] + mix(low[i] ^ first)) & high_mask_;
        low[i] = (low[i] + mix(high[i] ^ second)) & low_mask_;
      }
    }
  }

  uint64_t size_, key_;
  int low_bits_;
  uint32_t low_mask_, high_mask_;
};

}  // namespace prefetch
