// Pillow's affine and perspective transforms. The centre (x, y) of an output pixel reads the input at
//
//     ((a x + b y + c) / (g x + h y + 1), (d x + e y + f) / (g x + h y + 1))
//
// A row is done in runs: positions and arithmetic in loops that vectorise, and the reads between them.
#pragma once

#include <cmath>

#include "planes.h"

namespace prefetch::pixels {

using Matrix = std::array<double, 8>;

class Warp {
 public:
  Warp(const Planes& image, const Matrix& matrix, Colour fill, Planes& out)
      : image_(image), matrix_(matrix), fill_(fill), out_(out) {}

  // kTaps is 1 for nearest, 2 for bilinear and 4 for bicubic.
  template <int kTaps>
  void run() {
    auto [a, b, c, d, e, f, g, h] = matrix_;
    // Where nearest only scales and moves, Pillow adds the steps up, and the errors decide ties.
    bool adds_up = kTaps == 1 && b == 0 && d == 0 && g == 0 && h == 0;
    double added_x = c + a * 0.5;
    for (int left = 0; left < out_.width; left += kRun) {
      int size = std::min(kRun, out_.width - left);
      for (int i = 0; adds_up && i < kRun; ++i) xs_[i] = added_x, added_x += a;
      double added_y = f + e * 0.5;
      for (int y = 0; y < out_.height; ++y, added_y += e) {
        adds_up ? (void)std::fill_n(ys_, kRun, added_y) : project(left, y + 0.5);
        locate<kTaps>();
        for (int channel = 0; channel < out_.channels; ++channel) {
          sample<kTaps>(image_.plane(channel), fill_[channel]);
          memcpy(out_.row(channel, y) + left, values_, size);
        }
      }
    }
  }

 private:
  static constexpr int kRun = 32;

  void project(int left, double y) {
    auto [a, b, c, d, e, f, g, h] = matrix_;
    for (int i = 0; i < kRun; ++i) {
      double x = left + 0.5 + i;
      xs_[i] = a * x + b * y + c, ys_[i] = d * x + e * y + f;
    }
    if (g == 0 && h == 0) return;
    for (int i = 0; i < kRun; ++i) {
      double divisor = g * (left + 0.5 + i) + h * y + 1;
      xs_[i] /= divisor, ys_[i] /= divisor;
    }
  }

  // Finds each position's first tap, and how far the position is past the centre of a pixel.
  template <int kTaps>
  void locate() {
    double width = image_.width, height = image_.height;
    for (int i = 0; i < kRun; ++i) {
      bool inside = (xs_[i] >= 0) & (xs_[i] < width) & (ys_[i] >= 0) & (ys_[i] < height);
      double x = inside ? xs_[i] : 0, y = inside ? ys_[i] : 0;
      outside_[i] = inside ? 0 : 255;
      if constexpr (kTaps == 1) {
        columns_[i] = int(x), rows_[i] = int(y);
      } else {
        x -= 0.5, y -= 0.5;
        int column = x < 0 ? -1 : int(x), row = y < 0 ? -1 : int(y);
        past_x_[i] = x - column, past_y_[i] = y - row;
        columns_[i] = column - (kTaps / 2 - 1), rows_[i] = row - (kTaps / 2 - 1);
      }
    }
  }

  template <int kTaps>
  void sample(const uint8_t* plane, uint8_t fill) {
    if constexpr (kTaps == 1) {
      for (int i = 0, width = image_.width; i < kRun; ++i) values_[i] = plane[rows_[i] * width + columns_[i]];
    } else {
      uint32_t lines[kTaps][kRun];
      gather<kTaps>(plane, lines);
      for (int i = 0; i < kRun; ++i) {
        double across[kTaps];
#pragma GCC unroll 4
        for (int j = 0; j < kTaps; ++j) {
          int taps[kTaps];
          for (int k = 0; k < kTaps; ++k) taps[k] = lines[j][i] >> 8 * k & 255;
          across[j] = interpolate(taps, past_x_[i]);
        }
        values_[i] = clip8(int(interpolate(across, past_y_[i])));
      }
    }
    for (int i = 0; i < kRun; ++i) values_[i] = outside_[i] ? fill : values_[i];
  }

  // Each entry gets the taps of one line, the leftmost in its lowest byte. The border repeats.
  template <int kTaps>
  void gather(const uint8_t* plane, uint32_t (&lines)[kTaps][kRun]) const {
    int width = image_.width, height = image_.height;
    for (int i = 0; i < kRun; ++i) {
      int x = columns_[i], y = rows_[i];
      if (x >= 0 && y >= 0 && x <= width - 4 && y <= height - kTaps) {
        for (int j = 0; j < kTaps; ++j) {
          const uint8_t* at = plane + (y + j) * width + x;
          lines[j][i] = at[0] | at[1] << 8 | at[2] << 16 | uint32_t{at[3]} << 24;
        }
        continue;
      }
      for (int j = 0; j < kTaps; ++j) {
        const uint8_t* row = plane + std::clamp(y + j, 0, height - 1) * width;
        lines[j][i] = 0;
        for (int k = 0; k < kTaps && !outside_[i]; ++k) {
          lines[j][i] |= uint32_t{row[std::clamp(x + k, 0, width - 1)]} << 8 * k;
        }
      }
    }
  }

  template <class Number>
  static double interpolate(const Number (&v)[2], double t) {
    return v[0] + (v[1] - v[0]) * t;
  }

  template <class Number>
  static double interpolate(const Number (&v)[4], double t) {
    return v[1] + t * ((v[2] - v[0]) + t * ((2 * (v[0] - v[1]) + v[2] - v[3]) + t * (v[1] - v[0] - v[2] + v[3])));
  }

  const Planes& image_;
  const Matrix matrix_;
  const Colour fill_;
  Planes& out_;
  double xs_[kRun], ys_[kRun], past_x_[kRun], past_y_[kRun];
  int columns_[kRun], rows_[kRun];
  uint8_t outside_[kRun], values_[kRun];
};

}  // namespace prefetch::pixels
