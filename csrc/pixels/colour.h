// Pillow's colour arithmetic, in place. The loops are free of branches so that they vectorise.
#pragma once

#include <cmath>
#include <numeric>

#include "planes.h"

// A loop that is not inlined into run_with_avx2() stays without AVX2.
#define PREFETCH_INLINE __attribute__((always_inline)) inline

namespace prefetch::pixels {

inline int grey_of(int red, int green, int blue) {
  return (red * 19595 + green * 38470 + blue * 7471 + 32768) >> 16;
}

// Image.blend: in float32, and cut off rather than rounded.
inline uint8_t blend(int base, int value, float factor) {
  float blended = float(base) + factor * float(value - base);
  blended = blended > 0 ? blended : 0;
  return uint8_t(int(blended < 255 ? blended : 255));
}

template <class Change>
PREFETCH_INLINE void each_value(Planes& image, Change change) {
  uint8_t* values = image.plane(0);
  for (size_t i = 0, size = image.size(); i < size; ++i) values[i] = change(values[i]);
}

// Leaves a grey image alone.
template <class Change>
PREFETCH_INLINE void each_colour(Planes& image, Change change) {
  if (image.channels == 1) return;
  uint8_t *reds = image.plane(0), *greens = image.plane(1), *blues = image.plane(2);
  size_t area = image.area();
#pragma GCC ivdep
  for (size_t i = 0; i < area; ++i) {
    int red = reds[i], green = greens[i], blue = blues[i];
    change(red, green, blue);
    reds[i] = uint8_t(red), greens[i] = uint8_t(green), blues[i] = uint8_t(blue);
  }
}

inline void blend_with(Planes& image, int base, float factor) {
  each_value(image, [=](int value) { return blend(base, value, factor); });
}

inline void saturate(Planes& image, float factor) {
  each_colour(image, [=](int& red, int& green, int& blue) {
    int grey = grey_of(red, green, blue);
    red = blend(grey, red, factor), green = blend(grey, green, factor), blue = blend(grey, blue, factor);
  });
}

inline void make_grey(Planes& image) {
  each_colour(image, [](int& red, int& green, int& blue) { red = grey_of(red, green, blue); });
  image.channels = 1;
}

// Compilers turn nested conditions back into branches.
inline int pick(bool first, int one, int other) { return other ^ ((one ^ other) & -int(first)); }

// A channel is greatest in two sectors of the circle of hues, and in between in the one on either side.
PREFETCH_INLINE void by_sector(int sector, int most, int middle, int least, int& red, int& green, int& blue) {
  auto channel = [&](int first) {
    int since = sector - first + 6;
    since -= pick(since >= 6, 6, 0);
    return pick(since < 2, most, pick((since == 2) | (since == 5), middle, least));
  };
  red = channel(5), green = channel(1), blue = channel(3);
}

// Through 8-bit HSV. One step of hue is six levels, so the width of every float matters.
PREFETCH_INLINE void turn_hue(Planes& image, int turn) {
  each_colour(image, [](int& red, int& green, int& blue) {
    int value = std::max(red, std::max(green, blue)), spread = value - std::min(red, std::min(green, blue));
    bool is_red = red == value, is_green = green == value;
    int ahead = pick(is_red, blue, pick(is_green, red, green)), behind = pick(is_red, green, pick(is_green, blue, red));
    int sector = pick(is_red, 0, pick(is_green, 2, 4));
    float divisor = float(spread + (spread == 0));
    float sixths = float(double(sector) + float(value - ahead) / divisor - float(value - behind) / divisor);
    double turns = sixths * (1.0 / 6) + 1;
    red = int(double(float(turns - int(turns))) * 255);
    green = int(double(float(spread) / float(value + (value == 0))) * 255);
    blue = value;
  });
  each_colour(image, [=](int& red, int& green, int& blue) {
    int position = ((red + turn) & 255) * 6, sector = int(float(position) / 255), value = blue;
    float within = float(position - sector * 255) / 255.0f, saturation = float(green) / 255;
    auto less = [value](double share) { return int(value * (1 - share) + 0.5); };
    int least = less(saturation), falling = less(saturation * within), rising = less(saturation * (1.0 - within));
    by_sector(sector, value, pick((sector & 1) != 0, falling, rising), least, red, green, blue);
  });
}

inline int mean_grey(const Planes& image) {
  const uint8_t *reds = image.plane(0), *greens = image.plane(1), *blues = image.plane(2);
  uint64_t total = 0;
  for (size_t i = 0; i < image.area(); ++i) total += uint32_t(grey_of(reds[i], greens[i], blues[i]));
  return int(double(total) / double(image.area()) + 0.5);
}

using Table = std::array<uint8_t, 256>;

inline void look_up(uint8_t* values, size_t size, const Table& table) {
  for (size_t i = 0; i < size; ++i) values[i] = table[values[i]];
}

inline std::pair<int, int> range_of(const uint8_t* values, size_t size) {
  uint8_t low = 255, high = 0;
  for (size_t i = 0; i < size; ++i) low = std::min(low, values[i]), high = std::max(high, values[i]);
  return {low, high};
}

inline void autocontrast(uint8_t* values, size_t size) {
  auto [low, high] = range_of(values, size);
  if (high <= low) return;
  double scale = 255.0 / (high - low);
  Table table;
  for (int level = 0; level < 256; ++level) table[level] = clip8(int(level * scale - low * scale));
  look_up(values, size, table);
}

inline void equalize(uint8_t* values, size_t size) {
  // Neighbours are often equal, and one counter would wait for itself.
  uint32_t parts[4][256] = {};
  for (size_t i = 0; i < size; ++i) ++parts[i % 4][values[i]];
  auto count = [&](int level) { return size_t{parts[0][level]} + parts[1][level] + parts[2][level] + parts[3][level]; };
  int high = 255;
  while (count(high) == 0) --high;
  size_t step = (size - count(high)) / 255, below = step / 2;
  if (step == 0) return;
  Table table;
  for (int level = 0; level < 256; below += count(level++)) table[level] = uint8_t(std::min<size_t>(below / step, 255));
  look_up(values, size, table);
}

}  // namespace prefetch::pixels
