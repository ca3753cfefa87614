// torchvision's colour arithmetic for uint8 tensors, in place. It follows the references in prefetch/images/ops
// operation for operation, since each result is cut off and not rounded.
#pragma once

#include "colour.h"

namespace prefetch::pixels {

// Version 2 fuses multiplications with additions, and multiplies by a reciprocal where version 1 divides.
template <bool kIsVersion2>
struct TensorColour {
  static float multiply_add(float one, float other, float addend) {
    return kIsVersion2 ? float(double(one) * other + addend) : one * other + addend;
  }

  static float divide(float value, int by) { return kIsVersion2 ? value * float(1.0 / by) : value / float(by); }

  static int cut_off(float level) {
    level = level > 0 ? level : 0;
    return int(level < 255 ? level : 255);
  }

  static int grey_of(int red, int green, int blue) {
    return int(multiply_add(float(blue), 0.114f, multiply_add(float(green), 0.587f, float(red) * 0.2989f)));
  }

  static int blend(float base, int value, double factor) {
    return cut_off(multiply_add(base, float(1 - factor), float(value) * float(factor)));
  }

  PREFETCH_INLINE static void blend_with(Planes& image, float base, double factor) {
    each_value(image, [=](int value) { return uint8_t(blend(base, value, factor)); });
  }

  PREFETCH_INLINE static void saturate(Planes& image, double factor) {
    each_colour(image, [=](int& red, int& green, int& blue) {
      float grey = float(grey_of(red, green, blue));
      red = blend(grey, red, factor), green = blend(grey, green, factor), blue = blend(grey, blue, factor);
    });
  }

  PREFETCH_INLINE static void make_grey(Planes& image) {
    each_colour(image, [](int& red, int& green, int& blue) { red = grey_of(red, green, blue); });
    image.channels = 1;
  }

  // The image may have one plane for three equal channels, which `is_grey` tells from one channel.
  PREFETCH_INLINE static float mean_grey(const Planes& image, bool is_grey) {
    const uint8_t *reds = image.plane(0), *greens = image.plane(1), *blues = image.plane(2);
    uint64_t total = 0;
    for (size_t i = 0, area = image.area(); i < area; ++i) {
      total += uint32_t(pick(is_grey, reds[i], grey_of(reds[i], greens[i], blues[i])));
    }
    return float(double(total) / double(image.area()));
  }

  PREFETCH_INLINE static void turn_hue(Planes& image, float turn) {
    each_colour(image, [=](int& red, int& green, int& blue) __attribute__((always_inline)) {
      int most = std::max(red, std::max(green, blue)), least = std::min(red, std::min(green, blue));
      bool is_red = red == most, is_green = green == most;
      int ahead = pick(is_red, blue, pick(is_green, red, green));
      int behind = pick(is_red, green, pick(is_green, blue, red));
      float value = divide(float(most), 255), spread = value - divide(float(least), 255);
      float saturation = spread / (value + float(most == 0)), whole = spread + float(most == least);
      float sixths = float(pick(is_red, 0, pick(is_green, 2, 4))) + (value - divide(float(ahead), 255)) / whole -
                     (value - divide(float(behind), 255)) / whole;
      float hue = divide(sixths, 6) + 1;
      hue = hue - float(int(hue)) + turn;
      float position = (hue + float(hue < 0) - float(hue >= 1)) * 6, within = position - float(int(position));
      int sector = pick(position >= 6, 0, int(position));
      float rising = kIsVersion2 ? saturation * within + (1 - saturation) : 1 - saturation * (1 - within);
      auto level = [value](float share) { return cut_off(value * share * 255.999f); };
      int middle = pick((sector & 1) != 0, level(1 - saturation * within), level(rising));
      by_sector(sector, level(1), middle, level(1 - saturation), red, green, blue);
    });
  }

  static void autocontrast(uint8_t* values, size_t size) {
    auto [low, high] = range_of(values, size);
    if (high <= low) return;
    float spread = float(high - low);
    Table table;
    for (int level = 0; level < 256; ++level) {
      float above = float(level - low);
      table[level] = uint8_t(cut_off(kIsVersion2 ? above / divide(spread, 255) : above * (1 / spread * 255)));
    }
    look_up(values, size, table);
  }
};

}  // namespace prefetch::pixels
