// Crop, resize, flip and pad in two passes, each of which rounds to 8 bits as Pillow's do.
#pragma once

#include "vectors.h"

namespace prefetch::pixels {

class Resampler {
 public:
  explicit Resampler(bool avx2) : avx2_(avx2) {}

  // `source` is the window at (top, left) of the image that the view refers to. `transposed` is ignored.
  void run(Strided source, int top, int left, const View& view, Planes& out) {
    rows_.compute(view.rows, view.filter, view.padding, top, source.height);
    columns_.compute(view.columns, view.filter, view.padding, left, source.width);
    bool is_interleaved = source.channel >= 0 && source.channel * (source.channels - 1) < source.pixel;
    require(source.pixel > 0, "the pixels of a row must lie in order");
    out.reset(source.channels, view.rows.size, view.columns.size);
    source.data += rows_.lowest * source.row + columns_.lowest * source.pixel;
    source.height = rows_.highest - rows_.lowest + 1;
    source.width = columns_.highest - columns_.lowest + 1;
    int planes = is_interleaved ? 1 : source.channels;
    if (!is_interleaved) source.channels = 1;
    for (int c = 0; c < planes; ++c) {
      Strided part = source;
      part.data += c * source.channel;
      view.down_first ? down_then_across(part, out.plane(c)) : across_then_down(part, out.plane(c));
    }
  }

  // Paints the padding of the last run, if it is of one colour.
  void paint(Colour fill, Planes& out) const {
    for (int c = 0; c < out.channels; ++c) {
      for (int y = 0; y < out.height; ++y) {
        uint8_t* row = out.row(c, y);
        bool all = rows_.mixes[y].is_fill;
        int x = 0;
        for (; x < out.width && (all || columns_.mixes[x].is_fill); ++x) row[x] = fill[c];
        for (int back = out.width - 1; back > x && columns_.mixes[back].is_fill; --back) row[back] = fill[c];
      }
    }
  }

 private:
  static size_t row_bytes(const Strided& image) {
    return (image.width - 1) * image.pixel + (image.channels - 1) * image.channel + 1;
  }

  void down_then_across(Strided image, uint8_t* out) {
    size_t bytes = row_bytes(image);
    uint8_t* between = between_.reserve(bytes * rows_.mixes.size());
    down(image.data, image.row, bytes, between);
    image.data = between, image.row = ptrdiff_t(bytes), image.height = int(rows_.mixes.size());
    across(image, out);
  }

  void across_then_down(const Strided& image, uint8_t* out) {
    size_t width = columns_.mixes.size(), area = width * image.height;
    uint8_t* between = between_.reserve(area * image.channels);
    across(image, between);
    for (int c = 0; c < image.channels; ++c) {
      down(between + c * area, ptrdiff_t(width), width, out + c * width * rows_.mixes.size());
    }
  }

  void down(const uint8_t* in, ptrdiff_t stride, size_t bytes, uint8_t* out) const {
    dispatch(avx2_, [&](auto vectors) {
      uint8_t* row = out;
      for (const Mix mix : rows_.mixes) {
        const uint8_t* lines = in + (mix.first - rows_.lowest) * stride;
        if (rows_.is_copy(mix)) {
          memcpy(row, lines, bytes);
        } else if (bytes < kStrip) {
          Plain::mix(rows_, mix, lines, stride, row, int(bytes));
        } else {
          in_steps(bytes, kStrip, [&](size_t x) { vectors.mix(rows_, mix, lines + x, stride, row + x); });
        }
        row += bytes;
      }
    });
  }

  // Writes one dense plane for each channel.
  void across(const Strided& image, uint8_t* out) {
    size_t bytes = row_bytes(image), width = columns_.mixes.size();
    uint8_t* before = before_.reserve(bytes * kStrip);
    uint8_t* after = after_.reserve(width * kStrip);
    dispatch(avx2_, [&](auto vectors) {
      for (int top = 0; top < image.height; top += kStrip) {
        // A strip that reaches past the bottom repeats the last row.
        auto y = [&](int r) { return std::min(top + r, image.height - 1); };
        const uint8_t* sources[kStrip];
        for (int r = 0; r < kStrip; ++r) sources[r] = image.data + y(r) * image.row;
        to_columns(vectors, sources, bytes, before);
        for (int c = 0; c < image.channels; ++c) {
          mix_columns(vectors, before + c * image.channel * kStrip, image.pixel * kStrip, after);
          uint8_t* targets[kStrip];
          for (int r = 0; r < kStrip; ++r) targets[r] = out + (size_t(c) * image.height + y(r)) * width;
          to_rows(vectors, after, width, targets);
        }
      }
    });
  }

  template <class Vectors>
  void mix_columns(Vectors vectors, const uint8_t* in, ptrdiff_t stride, uint8_t* out) const {
    for (const Mix mix : columns_.mixes) {
      const uint8_t* lines = in + (mix.first - columns_.lowest) * stride;
      if (columns_.is_copy(mix)) {
        memcpy(out, lines, kStrip);
      } else {
        vectors.mix(columns_, mix, lines, stride, out);
      }
      out += kStrip;
    }
  }

  bool avx2_;
  Taps rows_, columns_;
  Scratch between_, before_, after_;
};

}  // namespace prefetch::pixels
