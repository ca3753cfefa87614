// Which input pixels each output pixel of a resize mixes, and with what weights, exactly as in Pillow.
// prefetch/images/model/view.py describes Axis and View.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "planes.h"

namespace prefetch::pixels {

enum class Filter {
  kCopy, kBilinear, kBicubic, kNearest, kNearestTorch, kNearestExact, kLanczos, kBox, kHamming,
  kBilinearTorch, kBicubicTorch
};
enum class Padding { kNone, kConstant, kEdge, kReflect, kSymmetric, kValue };

struct Axis {
  int start, sign, length, resized, low, high, origin, step, size;
  double box_start, box_length;
};

struct View {
  Axis rows, columns;
  Filter filter;
  bool down_first;
  Padding padding;
  Colour fill;
  bool transposed;
};

constexpr int kWeightBits = 22;

inline double support_of(Filter filter) {
  if (filter == Filter::kBox) return 0.5;
  return filter == Filter::kLanczos ? 3 : filter == Filter::kBicubic || filter == Filter::kBicubicTorch ? 2 : 1;
}

inline double sinc(double x) { return x == 0 ? 1 : std::sin(x * M_PI) / (x * M_PI); }

inline double weight_at(Filter filter, double x) {
  double far = std::abs(x);
  switch (filter) {
    case Filter::kBox: return x > -0.5 && x <= 0.5;
    case Filter::kHamming:  // Pillow's constants are floats.
      return far == 0 ? 1 : far < 1 ? sinc(far) * (0.54f + 0.46f * std::cos(far * M_PI)) : 0;
    case Filter::kBicubic:
    case Filter::kBicubicTorch:
      if (far < 1) return (1.5 * far - 2.5) * far * far + 1;
      return far < 2 ? (((far - 5) * far + 8) * far - 4) * -0.5 : 0;
    case Filter::kLanczos: return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0;
    default: return std::max(1 - far, 0.0);
  }
}

// One output position: `count` input positions from `first` up, whose weights start at `at`.
struct Mix {
  int first, count;
  size_t at;
  bool is_fill;
};

class Taps {
 public:
  std::vector<Mix> mixes;
  std::vector<int32_t> weights;
  // The weights again, two at a time, for instructions that multiply 16-bit numbers: entry 2n has the
  // low 11 bits of weights 2n and 2n + 1, and entry 2n + 1 the rest. Each Mix starts at an even place.
  std::vector<uint32_t> halves;
  int lowest = 0, highest = 0;  // Of all input positions.

  // Input positions count from `shift`, where the window of `extent` pixels starts.
  void compute(const Axis& axis, Filter filter, Padding padding, int shift, int extent) {
    require(axis.length > 0 && axis.resized > 0 && axis.size > 0 && std::abs(axis.sign) == 1 &&
                std::abs(axis.step) == 1 && 0 <= axis.low && axis.low < axis.high &&
                axis.high <= axis.resized && axis.box_start >= 0 && axis.box_length >= 0 &&
                axis.box_start + axis.box_length <= axis.length + 1.0,
            "the view contradicts itself");
    double span = axis.box_length > 0 ? axis.box_length : axis.length, scale = span / axis.resized;
    if (axis.length == axis.resized && axis.box_start == 0 && span == axis.length) filter = Filter::kCopy;
    if (filter == Filter::kNearest) add_up_positions(axis, scale);
    bits_ = filter >= Filter::kBilinearTorch ? torchs_bits(axis, filter, scale) : kWeightBits;
    mixes.resize(axis.size);
    weights.clear();
    lowest = INT32_MAX, highest = 0;
    for (int x = 0; x < axis.size; ++x) {
      Mix& mix = mixes[x];
      mix.at = weights.size();
      int u = unpadded(axis, padding, x, mix.is_fill);
      int64_t first = append(axis, filter, scale, u);
      mix.count = int(weights.size() - mix.at);
      if (axis.sign < 0) {
        std::reverse(weights.begin() + mix.at, weights.end());
        first = -(first + mix.count - 1);
      }
      first += int64_t{axis.start} - shift;
      require(first >= 0 && first + mix.count <= extent, "the view reads outside the window");
      mix.first = int(first);
      lowest = std::min(lowest, mix.first), highest = std::max(highest, mix.first + mix.count - 1);
      if (mix.count % 2) weights.push_back(0);
    }
    halves.resize(weights.size());
    for (size_t i = 0; i < weights.size(); i += 2) {
      halves[i] = (weights[i] & 2047) | (weights[i + 1] & 2047) << 16;
      halves[i + 1] = (uint32_t(weights[i] >> 11) & 0xFFFF) | uint32_t(weights[i + 1] >> 11) << 16;
    }
  }

  bool is_copy(const Mix& mix) const { return mix.count == 1 && weights[mix.at] == 1 << kWeightBits; }

 private:
  // The position in the resized image that output position x shows.
  static int unpadded(const Axis& axis, Padding padding, int x, bool& is_fill) {
    int64_t count = axis.high - axis.low, u = axis.origin + int64_t{axis.step} * x - axis.low;
    bool outside = u < 0 || u >= count;
    is_fill = outside && padding == Padding::kConstant;
    if (outside && (padding == Padding::kReflect || padding == Padding::kSymmetric)) {
      int repeated = padding == Padding::kSymmetric;
      u = u < 0 ? -u - repeated : 2 * count - 2 + repeated - u;
    }
    return axis.low + int(std::clamp<int64_t>(u, 0, count - 1));
  }

  // Pillow adds the scale up, and the rounding errors decide ties.
  void add_up_positions(const Axis& axis, double scale) {
    real_.resize(axis.high);
    double position = axis.box_start + scale * 0.5;
    for (double& entry : real_) entry = position, position += scale;
  }

  // Appends the weights of position u that are not zero, and returns the input position of the first.
  int append(const Axis& axis, Filter filter, double scale, int u) {
    double position;
    switch (filter) {
      case Filter::kCopy: position = u; break;
      case Filter::kNearest: position = real_[u]; break;
      case Filter::kNearestTorch: position = float(u) * float(scale); break;
      case Filter::kNearestExact: position = float(u + 0.5) * float(scale); break;
      default: return weigh(axis, filter, scale, u);
    }
    weights.push_back(1 << kWeightBits);
    return int(std::min(position, axis.length - 1.0));
  }

  struct Stretch {
    int first, count;
    double total;
  };

  // Leaves position u's weights in `real_`, before they are divided by their total.
  Stretch filter_at(const Axis& axis, Filter filter, double scale, int u) {
    double stretch = std::max(scale, 1.0), reach = support_of(filter) * stretch, shrink = 1 / stretch;
    double centre = axis.box_start + (u + 0.5) * scale, total = 0;
    int first = int(std::clamp(centre - reach + 0.5, 0.0, axis.length - 1.0));
    int count = std::max(int(std::min<double>(centre + reach + 0.5, axis.length)) - first, 1);
    if (real_.size() < size_t(count)) real_.resize(count);
    for (int i = 0; i < count; ++i) total += real_[i] = weight_at(filter, (first + i - centre + 0.5) * shrink);
    return {first, count, total == 0 ? 1 : total};
  }

  // torch keeps as many bits as let every weight of the axis fit an int16.
  int torchs_bits(const Axis& axis, Filter filter, double scale) {
    double largest = 0;
    for (int u = 0; u < axis.resized; ++u) {
      Stretch at = filter_at(axis, filter, scale, u);
      largest = std::max(largest, *std::max_element(real_.begin(), real_.begin() + at.count) / at.total);
    }
    int bits = kWeightBits;
    while (bits > 0 && largest * (1 << bits) + 0.5 >= 1 << 15) --bits;
    return bits;
  }

  int weigh(const Axis& axis, Filter filter, double scale, int u) {
    auto [first, count, total] = filter_at(axis, filter, scale, u);
    int skipped = 0;
    while (count > 1 && real_[count - 1] == 0) --count;
    while (skipped < count - 1 && real_[skipped] == 0) ++skipped;
    for (int i = skipped; i < count; ++i) {
      double weight = real_[i] / total * (1 << bits_);
      weights.push_back(int32_t(weight + std::copysign(0.5, weight)) * (1 << (kWeightBits - bits_)));
    }
    return first + skipped;
  }

  std::vector<double> real_;
  int bits_ = kWeightBits;
};

}  // namespace prefetch::pixels
