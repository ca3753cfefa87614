// Pillow's filters, which look at a pixel's neighbours.
#pragma once

#include <vector>

#include "colour.h"
#include "vectors.h"

namespace prefetch::pixels {

// A blend with the image smoothed by [1 1 1; 1 5 1; 1 1 1] / 13. The border stays.
inline void sharpen(const Planes& image, float factor, Planes& out) {
  memcpy(out.plane(0), image.plane(0), image.size());
  for (int c = 0, width = image.width; c < image.channels; ++c) {
    for (int y = 1; y < image.height - 1; ++y) {
      const uint8_t *above = image.row(c, y - 1), *row = above + width, *below = row + width;
      uint8_t* target = out.row(c, y);
#pragma GCC ivdep
      for (int x = 1; x < width - 1; ++x) {
        auto three = [&](const uint8_t* line) { return line[x - 1] + line[x] + line[x + 1]; };
        uint16_t total = uint16_t(three(above) + three(row) + three(below) + 4 * row[x] + 6);
        target[x] = blend(total / 13, row[x], factor);
      }
    }
  }
}

template <class Vectors>
void transpose(Vectors vectors, const Planes& image, Scratch& strip, Planes& out) {
  uint8_t* columns = strip.reserve(size_t(image.width) * kStrip);
  for (int c = 0; c < image.channels; ++c) {
    for (int next = 0; next < image.height; next += kStrip) {
      int top = std::max(std::min(next, image.height - kStrip), 0);
      const uint8_t* rows[kStrip];
      for (int r = 0; r < kStrip; ++r) rows[r] = image.row(c, std::min(top + r, image.height - 1));
      to_columns(vectors, rows, image.width, columns);
      for (int x = 0; x < image.width; ++x) {
        uint8_t *to = out.row(c, x) + top, *from = columns + size_t(x) * kStrip;
        image.height >= kStrip ? memcpy(to, from, kStrip) : memcpy(to, from, image.height);
      }
    }
  }
}

// One pass of a box blur. In 24-bit weights, the pixels within `radius` count `inner` each, and the next
// one on either side `outer`. The border repeats.
struct Box {
  int radius;
  uint32_t inner, outer;
};

inline void blur_down(const Planes& image, Box box, Planes& out) {
  int width = image.width, last = image.height - 1;
  std::vector<uint32_t> memory(width);
  uint32_t* sums = memory.data();
  for (int c = 0; c < image.channels; ++c) {
    auto row = [&](int y) { return image.row(c, std::clamp(y, 0, last)); };
    std::fill_n(sums, width, 0);
    for (int y = 0; y <= std::min(box.radius, last); ++y) {  // The box around row -1.
      uint32_t times = (y == 0 ? box.radius + 1 : 0) + (y == last ? box.radius - y : y < box.radius);
      const uint8_t* line = row(y);
      for (int x = 0; x < width; ++x) sums[x] += times * line[x];
    }
    for (int y = 0; y <= last; ++y) {
      const uint8_t *leaving = row(y - box.radius - 1), *entering = row(y + box.radius);
      const uint8_t* beyond = row(y + box.radius + 1);
      uint8_t* target = out.row(c, y);
#pragma GCC ivdep
      for (int x = 0; x < width; ++x) {
        sums[x] += entering[x] - leaving[x];
        target[x] = uint8_t((sums[x] * box.inner + (leaving[x] + beyond[x]) * box.outer + (1 << 23)) >> 24);
      }
    }
  }
}

}  // namespace prefetch::pixels
