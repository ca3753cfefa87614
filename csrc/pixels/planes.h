// The two forms of an image here: someone else's pixels in any layout, and our own, one plane a channel.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>

namespace prefetch::pixels {

using Colour = std::array<uint8_t, 3>;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Channel c of pixel (y, x) is at data[y * row + x * pixel + c * channel].
struct Strided {
  const uint8_t* data;
  int height, width, channels;
  ptrdiff_t row, pixel, channel;
};

// Memory that is used again from image to image, since fresh pages cost more than the arithmetic.
class Scratch {
 public:
  // What it held before is lost.
  uint8_t* reserve(size_t size) {
#ifdef __SANITIZE_ADDRESS__
    capacity_ = 0;  // Room to spare would hide an overrun.
#endif
    if (size > capacity_) {
      capacity_ = 0;
      bytes_.reset(new (kAlignment) uint8_t[size]);
      capacity_ = size;
    }
    return bytes_.get();
  }

  uint8_t* data() const { return bytes_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(uint8_t* bytes) const { operator delete[](bytes, kAlignment); }
  };
  std::unique_ptr<uint8_t[], Free> bytes_;
  size_t capacity_ = 0;
};

// A grey image has one plane, which stands for three equal ones.
class Planes {
 public:
  int channels = 0, height = 0, width = 0;

  void reset(int new_channels, int new_height, int new_width) {
    require(new_height > 0 && new_width > 0 && int64_t{new_height} * new_width <= INT32_MAX,
            "an image must have from 1 to 2^31 - 1 pixels");
    channels = 0;
    memory_.reserve(size_t(new_channels) * new_height * new_width);
    channels = new_channels, height = new_height, width = new_width;
  }

  size_t area() const { return size_t(height) * width; }
  size_t size() const { return area() * channels; }
  uint8_t* plane(int c) const { return memory_.data() + (channels == 1 ? 0 : c * area()); }
  uint8_t* row(int c, int y) const { return plane(c) + size_t(y) * width; }
  Strided strided() const { return {plane(0), height, width, channels, width, 1, ptrdiff_t(area())}; }

 private:
  Scratch memory_;
};

inline uint8_t clip8(int value) { return static_cast<uint8_t>(std::min(std::max(value, 0), 255)); }

}  // namespace prefetch::pixels
