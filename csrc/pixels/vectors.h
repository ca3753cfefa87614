// The inner loops of a resize, twice: plain C++ that compilers vectorise for any processor, and AVX2.
//
// Both passes of a resize mix whole lines of bytes. For the horizontal pass a strip of kStrip rows is
// transposed first, so that a column of it is a line.
#pragma once

#include "taps.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace prefetch::pixels {

constexpr int kStrip = 32;
constexpr int kBlock = 16;  // Columns that are transposed at once.

struct Plain {
  // out[i] = the weighted sum of lines[tap * stride + i], for i below `size`, which is kStrip at most.
  static void mix(const Taps& taps, const Mix& mix, const uint8_t* lines, ptrdiff_t stride, uint8_t* out,
                  int size = kStrip) {
    int32_t sums[kStrip];
    std::fill_n(sums, kStrip, 1 << (kWeightBits - 1));
    for (int tap = 0; tap < mix.count; ++tap) {
      int32_t weight = taps.weights[mix.at + tap];
      for (int i = 0; i < size; ++i) sums[i] += lines[tap * stride + i] * weight;
    }
    for (int i = 0; i < size; ++i) out[i] = clip8(sums[i] >> kWeightBits);
  }

  // columns[i * kStrip + r] = rows[r][x + i], for i below kBlock.
  static void to_columns(const uint8_t* const* rows, size_t x, uint8_t* columns) {
    uint8_t one[kCells], other[kCells];
    for (int r = 0; r < kStrip; ++r) memcpy(one + r * kBlock, rows[r] + x, kBlock);
    riffle(one, other), riffle(other, one), riffle(one, other), riffle(other, one), riffle(one, columns);
  }

  static void to_rows(const uint8_t* columns, uint8_t* const* rows, size_t x) {
    uint8_t one[kCells], other[kCells];
    riffle(columns, other), riffle(other, one), riffle(one, other), riffle(other, one);
    for (int r = 0; r < kStrip; ++r) memcpy(rows[r] + x, one + r * kBlock, kBlock);
  }

 private:
  static constexpr int kCells = kStrip * kBlock;

  // Rotates the bits of each cell's index by one. A few of these swap the row's bits with the column's.
  static void riffle(const uint8_t* __restrict in, uint8_t* __restrict out) {
    for (int i = 0; i < kCells / 2; ++i) out[2 * i] = in[i], out[2 * i + 1] = in[kCells / 2 + i];
  }
};

#ifdef __x86_64__
#define PREFETCH_AVX2 __attribute__((target("avx2")))

struct Avx2 {
  PREFETCH_AVX2 static void mix(const Taps& taps, const Mix& mix, const uint8_t* lines, ptrdiff_t stride,
                                uint8_t* out) {
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (kWeightBits - 1));
    __m256i low[4] = {half, half, half, half}, high[4] = {zero, zero, zero, zero};
    const uint32_t* halves = taps.halves.data() + mix.at;
    for (int tap = 0; tap < mix.count; tap += 2) {
      __m256i one = load(lines + tap * stride), other = load(lines + std::min(tap + 1, mix.count - 1) * stride);
      __m256i left = _mm256_unpacklo_epi8(one, other), right = _mm256_unpackhi_epi8(one, other);
      __m256i pairs[4] = {_mm256_unpacklo_epi8(left, zero), _mm256_unpackhi_epi8(left, zero),
                          _mm256_unpacklo_epi8(right, zero), _mm256_unpackhi_epi8(right, zero)};
      __m256i low_bits = _mm256_set1_epi32(int(halves[tap])), high_bits = _mm256_set1_epi32(int(halves[tap + 1]));
      for (int i = 0; i < 4; ++i) {
        low[i] = _mm256_add_epi32(low[i], _mm256_madd_epi16(pairs[i], low_bits));
        high[i] = _mm256_add_epi32(high[i], _mm256_madd_epi16(pairs[i], high_bits));
      }
    }
    for (int i = 0; i < 4; ++i) {
      low[i] = _mm256_srai_epi32(_mm256_add_epi32(low[i], _mm256_slli_epi32(high[i], 11)), kWeightBits);
    }
    store(out, _mm256_packus_epi16(_mm256_packs_epi32(low[0], low[1]), _mm256_packs_epi32(low[2], low[3])));
  }

  PREFETCH_AVX2 static void to_columns(const uint8_t* const* rows, size_t x, uint8_t* columns) {
    __m256i block[kBlock];
    for (int r = 0; r < kBlock; ++r) {
      __m128i upper = _mm_loadu_si128(reinterpret_cast<const __m128i*>(rows[r] + x));
      __m128i lower = _mm_loadu_si128(reinterpret_cast<const __m128i*>(rows[r + kBlock] + x));
      block[r] = _mm256_inserti128_si256(_mm256_castsi128_si256(upper), lower, 1);
    }
    transpose_halves(block);
    for (int i = 0; i < kBlock; ++i) store(columns + i * kStrip, block[i]);
  }

  PREFETCH_AVX2 static void to_rows(const uint8_t* columns, uint8_t* const* rows, size_t x) {
    __m256i block[kBlock];
    for (int i = 0; i < kBlock; ++i) block[i] = load(columns + i * kStrip);
    transpose_halves(block);
    for (int r = 0; r < kBlock; ++r) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(rows[r] + x), _mm256_castsi256_si128(block[r]));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(rows[r + kBlock] + x), _mm256_extracti128_si256(block[r], 1));
    }
  }

 private:
  PREFETCH_AVX2 static __m256i load(const uint8_t* at) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
  }

  PREFETCH_AVX2 static void store(uint8_t* at, __m256i bytes) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(at), bytes);
  }

  // The low halves of the 16 vectors are one square of bytes, and the high halves another.
  PREFETCH_AVX2 static void transpose_halves(__m256i (&block)[kBlock]) {
#pragma GCC unroll 4
    for (int round = 0; round < 4; ++round) {
      __m256i riffled[kBlock];
      for (int i = 0; i < kBlock / 2; ++i) {
        riffled[2 * i] = _mm256_unpacklo_epi8(block[i], block[i + kBlock / 2]);
        riffled[2 * i + 1] = _mm256_unpackhi_epi8(block[i], block[i + kBlock / 2]);
      }
      for (int i = 0; i < kBlock; ++i) block[i] = riffled[i];
    }
  }
};

// Everything that `work` calls is inlined here, so its plain loops become AVX2 as well.
template <class Work>
PREFETCH_AVX2 __attribute__((flatten)) void run_with_avx2(const Work& work) {
  work(Avx2{});
}

inline bool has_avx2() { return __builtin_cpu_supports("avx2"); }
#else
inline bool has_avx2() { return false; }
#endif

// Calls work(Avx2{}) or work(Plain{}).
template <class Work>
void dispatch([[maybe_unused]] bool avx2, const Work& work) {
#ifdef __x86_64__
  if (avx2) return run_with_avx2(work);
#endif
  work(Plain{});
}

// The last step overlaps the one before it, so nothing past `size` is touched.
template <class Step>
void in_steps(size_t size, size_t length, const Step& step) {
  for (size_t x = 0; x < size; x += length) step(std::min(x, size - length));
}

template <class Vectors>
void to_columns(Vectors vectors, const uint8_t* const* rows, size_t size, uint8_t* columns) {
  if (size >= kBlock) {
    return in_steps(size, kBlock, [&](size_t x) { vectors.to_columns(rows, x, columns + x * kStrip); });
  }
  for (size_t i = 0; i < size * kStrip; ++i) columns[i] = rows[i % kStrip][i / kStrip];
}

template <class Vectors>
void to_rows(Vectors vectors, const uint8_t* columns, size_t size, uint8_t* const* rows) {
  if (size >= kBlock) {
    return in_steps(size, kBlock, [&](size_t x) { vectors.to_rows(columns + x * kStrip, rows, x); });
  }
  for (size_t i = 0; i < size * kStrip; ++i) rows[i % kStrip][i / kStrip] = columns[i];
}

}  // namespace prefetch::pixels
