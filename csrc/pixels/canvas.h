// One image on its way through its recorded steps, small enough to stay in the processor's cache.
// Each method is the op of the same name in prefetch/images/ops, with the library's arithmetic.
#pragma once

#include "filters.h"
#include "resample.h"
#include "tensor_colour.h"
#include "warp.h"

namespace prefetch::pixels {

enum class ColourChange { kBrightness, kSaturation, kHue, kGrey, kPosterize, kSolarize };
enum class ToneChange { kContrast, kAutocontrast, kEqualize };
enum class Arithmetic { kVersion1, kPillow, kVersion2 };
enum class Interpolation { kNearest, kBilinear, kBicubic };

// Channel c of pixel (y, x) goes to data[c * channel + y * row + x * pixel].
template <class Value>
struct Target {
  Value* data;
  int channels;
  ptrdiff_t channel, row, pixel;
};

class Canvas {
 public:
  explicit Canvas(bool vectors) : avx2_(vectors && has_avx2()), resampler_(avx2_) {}

  const Planes& image() const {
    require(image_.channels > 0, "no image is loaded");
    return image_;
  }

  // `source` is the window at (top, left) of the image that the view refers to.
  void load(const Strided& source, int top, int left, View view) {
    if (view.transposed) std::swap(view.rows, view.columns), view.down_first = !view.down_first;
    resampler_.run(source, top, left, view, spare_);
    std::swap(image_, spare_);
    if (view.padding == Padding::kConstant) {
      make_room_for(view.fill);
      resampler_.paint(view.fill, image_);
    }
    if (view.transposed) transpose_image();
  }

  void resample(const View& view) { load(image().strided(), 0, 0, view); }

  void colour(ColourChange change, double amount, double limit, Arithmetic arithmetic = Arithmetic::kPillow) {
    if (arithmetic != Arithmetic::kPillow && change < ColourChange::kPosterize) {
      return arithmetic == Arithmetic::kVersion2 ? colour_of_tensor<TensorColour<true>>(change, amount)
                                                 : colour_of_tensor<TensorColour<false>>(change, amount);
    }
    float factor = float(amount);
    int whole = int(std::clamp(amount, 0.0, 255.0)), below = int(std::ceil(std::clamp(limit, 0.0, 256.0)));
    in_place([=](Planes& image) {
      switch (change) {
        case ColourChange::kBrightness: return blend_with(image, 0, factor);
        case ColourChange::kSaturation: return saturate(image, factor);
        case ColourChange::kHue: return turn_hue(image, whole);
        case ColourChange::kGrey: return make_grey(image);
        case ColourChange::kPosterize: return each_value(image, [=](int v) { return uint8_t(v & whole); });
        case ColourChange::kSolarize: return each_value(image, [=](int v) { return uint8_t(v < below ? v : ~v); });
      }
    });
  }

  void tone(ToneChange change, double factor, Arithmetic arithmetic = Arithmetic::kPillow, bool is_grey = false) {
    if (arithmetic != Arithmetic::kPillow && change != ToneChange::kEqualize) {
      return arithmetic == Arithmetic::kVersion2 ? tone_of_tensor<TensorColour<true>>(change, factor, is_grey)
                                                 : tone_of_tensor<TensorColour<false>>(change, factor, is_grey);
    }
    in_place([=](Planes& image) {
      if (change == ToneChange::kContrast) return blend_with(image, mean_grey(image), float(factor));
      for (int c = 0; c < image.channels; ++c) {
        change == ToneChange::kEqualize ? equalize(image.plane(c), image.area())
                                        : autocontrast(image.plane(c), image.area());
      }
    });
  }

  void lookup(const std::array<Table, 3>& tables) {
    if (tables[0] != tables[1] || tables[0] != tables[2]) spread();
    for (int c = 0; c < image().channels; ++c) look_up(image_.plane(c), image_.area(), tables[c]);
  }

  void permute(std::array<int, 3> sources) {
    for (int source : sources) require(0 <= source && source < 3, "there are three channels");
    spare_.reset(image().channels, image_.height, image_.width);
    for (int c = 0; c < image_.channels; ++c) memcpy(spare_.plane(c), image_.plane(sources[c]), image_.area());
    std::swap(image_, spare_);
  }

  void sharpen(double factor) {
    into_spare(image_.height, image_.width, [&](auto) { pixels::sharpen(image_, float(factor), spare_); });
  }

  void box_blur(Box down, Box across, int passes) {
    for (Box box : {across, down}) {
      require(0 <= box.radius && box.radius < 1 << 24, "a blur's radius must be from 0 to 2^24");
      transpose_image();
      for (int pass = 0; pass < passes && box.inner < 1 << 24; ++pass) {
        into_spare(image_.height, image_.width, [&](auto) { blur_down(image_, box, spare_); });
      }
    }
  }

  void warp(int height, int width, Interpolation interpolation, Colour fill, const Matrix& matrix) {
    make_room_for(fill);
    into_spare(height, width, [&](auto) {
      Warp warp(image_, matrix, fill, spare_);
      if (interpolation == Interpolation::kNearest) return warp.run<1>();
      interpolation == Interpolation::kBilinear ? warp.run<2>() : warp.run<4>();
    });
  }

  // `levels` has 256 values for each of the target's channels.
  template <class Value>
  void store(const Value* levels, const Target<Value>& target) const {
    const Planes& planes = image();
    for (int y = 0; y < planes.height; ++y) {
      for (int c = 0; c < target.channels; ++c) {
        const uint8_t* __restrict in = planes.row(c, y);
        const Value* __restrict table = levels + 256 * c;
        Value* __restrict out = target.data + c * target.channel + y * target.row;
        ptrdiff_t pixel = target.pixel;
#pragma GCC unroll 8
        for (int x = 0, width = planes.width; x < width; ++x) out[x * pixel] = table[in[x]];
      }
    }
  }

 private:
  template <class Tensor>
  void colour_of_tensor(ColourChange change, double amount) {
    require(change != ColourChange::kHue || std::abs(amount) <= 0.5, "a hue turns by half at most");
    if (change != ColourChange::kBrightness) spread();  // The weights of the channels do not add up to one.
    in_place([=](Planes& image) {
      if (change == ColourChange::kBrightness) return Tensor::blend_with(image, 0, amount);
      if (change == ColourChange::kSaturation) return Tensor::saturate(image, amount);
      change == ColourChange::kHue ? Tensor::turn_hue(image, float(amount)) : Tensor::make_grey(image);
    });
  }

  template <class Tensor>
  void tone_of_tensor(ToneChange change, double factor, bool is_grey) {
    in_place([=](Planes& image) {
      if (change == ToneChange::kContrast) return Tensor::blend_with(image, Tensor::mean_grey(image, is_grey), factor);
      for (int c = 0; c < image.channels; ++c) Tensor::autocontrast(image.plane(c), image.area());
    });
  }

  template <class Work>
  void in_place(const Work& work) {
    image();
    dispatch(avx2_, [&](auto) { work(image_); });
  }

  template <class Work>
  void into_spare(int height, int width, const Work& work) {
    spare_.reset(image().channels, height, width);
    dispatch(avx2_, work);
    std::swap(image_, spare_);
  }

  void transpose_image() {
    into_spare(image_.width, image_.height, [&](auto vectors) { transpose(vectors, image_, strip_, spare_); });
  }

  void make_room_for(Colour colour) {
    if (colour[0] != colour[1] || colour[0] != colour[2]) spread();
  }

  // Gives a grey image three planes.
  void spread() {
    if (image().channels == 3) return;
    spare_.reset(3, image_.height, image_.width);
    for (int c = 0; c < 3; ++c) memcpy(spare_.plane(c), image_.plane(0), image_.area());
    std::swap(image_, spare_);
  }

  bool avx2_;
  Resampler resampler_;
  Planes image_, spare_;
  Scratch strip_;
};

}  // namespace prefetch::pixels
