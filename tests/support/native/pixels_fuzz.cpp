// Takes random images through random steps on two canvases, with and without AVX2: pixels_fuzz COUNT SEED
// Buffers are allocated at their exact size, so AddressSanitizer sees any access past them. Some
// steps are nonsense, which both canvases must refuse.
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <limits>
#include <random>

#include "pixels/canvas.h"

using namespace prefetch::pixels;

namespace {

std::mt19937 draws;

int between(int low, int high) { return low + int(draws() % uint32_t(high - low + 1)); }
bool one_in(int count) { return draws() % count == 0; }
double real(double low, double high) { return low + (high - low) * double(draws()) / draws.max(); }
int side() { return between(1, std::array{3, 20, 40, 100}[draws() % 4]); }
Colour colour() { return one_in(2) ? Colour{7, 7, 7} : Colour{uint8_t(draws()), uint8_t(draws()), 255}; }

double number(double low, double high) {
  constexpr double kHuge = 1e300, kInfinity = std::numeric_limits<double>::infinity();
  return one_in(40) ? std::array{0.0, 1.0, -1.0, kHuge, -kHuge, kInfinity}[draws() % 6] : real(low, high);
}

Axis axis(int shift, int extent, bool resizes, bool pads) {
  Axis a{};
  a.length = between(1, extent);
  a.sign = one_in(2) ? 1 : -1;
  a.start = shift + between(0, extent - a.length) + (a.sign < 0 ? a.length - 1 : 0);
  a.resized = resizes && !one_in(5) ? side() : a.length;
  a.low = between(0, a.resized - 1), a.high = between(a.low + 1, a.resized);
  if (one_in(2)) a.low = 0, a.high = a.resized;
  int before = pads ? between(0, 9) : 0, after = pads ? between(0, 9) : 0;
  a.size = before + a.high - a.low + after;
  a.step = one_in(2) ? 1 : -1;
  a.origin = a.step > 0 ? a.low - before : a.high - 1 + before;
  if (resizes && one_in(4)) a.box_start = real(0, a.length), a.box_length = real(0, a.length - a.box_start);
  if (one_in(30)) {
    int* fields[] = {&a.start, &a.sign, &a.length, &a.resized, &a.low, &a.high, &a.origin, &a.step, &a.size};
    *fields[draws() % 9] += between(-20, 20);
  }
  return a;
}

View view(int top, int left, int height, int width) {
  View v{{}, {}, Filter(between(0, 10)), one_in(2), Padding(between(0, 5)), colour(), one_in(4)};
  v.rows = axis(top, height, v.filter != Filter::kCopy, v.padding != Padding::kNone);
  v.columns = axis(left, width, v.filter != Filter::kCopy, v.padding != Padding::kNone);
  if (v.transposed) std::swap(v.rows, v.columns);
  return v;
}

Box box() {
  double radius = one_in(4) ? 0 : real(0, one_in(4) ? 200 : 4);
  auto inner = uint32_t((1 << 24) / (2 * radius + 1));
  return {int(radius), inner, ((1 << 24) - (2 * int(radius) + 1) * inner) / 2};
}

using Step = std::function<void(Canvas&)>;

Step step(const Planes& image) {
  double amount = number(0, one_in(2) ? 2 : 255), limit = number(0, 256);
  auto arithmetic = Arithmetic(between(0, 2));
  switch (between(0, 7)) {
    case 0: return [v = view(0, 0, image.height, image.width)](Canvas& c) { c.resample(v); };
    case 1:
      return [=, kind = ColourChange(between(0, 5)), turn = between(-50, 50) / 100.0](Canvas& c) {
        bool is_turn = kind == ColourChange::kHue && arithmetic != Arithmetic::kPillow;
        c.colour(kind, is_turn ? turn : amount, limit, arithmetic);
      };
    case 2: return [=, kind = ToneChange(between(0, 2))](Canvas& c) { c.tone(kind, amount, arithmetic); };
    case 3: return [=](Canvas& c) { c.sharpen(amount); };
    case 4: return [down = box(), across = box(), n = between(1, 3)](Canvas& c) { c.box_blur(down, across, n); };
    case 5: return [order = std::array{between(0, 2), between(0, 2), between(0, 3)}](Canvas& c) { c.permute(order); };
    case 6: {
      std::array<Table, 3> tables;
      for (Table& table : tables) std::generate(table.begin(), table.end(), std::ref(draws));
      return [=](Canvas& c) { c.lookup(tables); };
    }
  }
  Matrix m{number(-2, 2), 0, number(-9, 30), 0, number(-2, 2), number(-9, 30), 0, 0};
  if (!one_in(4)) m[1] = number(-1, 1), m[3] = number(-1, 1);
  if (one_in(3)) m[6] = number(-0.05, 0.05), m[7] = number(-0.05, 0.05);
  return [=, height = side(), width = side(), how = Interpolation(between(0, 2)), fill = colour()](Canvas& c) {
    c.warp(height, width, how, fill, m);
  };
}

// The image as channels-last 16-bit values, or nothing if the step was refused.
std::vector<uint16_t> result(Canvas& canvas, const Step& next) {
  try {
    next(canvas);
  } catch (const std::invalid_argument&) {
    return {};
  }
  std::vector<uint16_t> levels(3 * 256), out(3 * canvas.image().area());
  std::iota(levels.begin(), levels.end(), 0);
  canvas.store<uint16_t>(levels.data(), {out.data(), 3, 1, 3 * canvas.image().width, 3});
  return out;
}

}  // namespace

int main(int, char** arguments) {
  draws.seed(atoi(arguments[2]));
  Canvas plain(false), quick(true);
  long total = atol(arguments[1]), done = 0, refused = 0;
  uint32_t checksum = 0;  // For comparing one kind of processor with another.
  for (long round = 0; round < total; ++round) {
    int height = side(), width = side(), channels = one_in(3) ? 1 : 3, top = between(0, 5), left = between(0, 5);
    int pixel = one_in(3) ? 1 : channels + one_in(4), row = width * pixel + between(0, 3);
    int channel = pixel == 1 ? row * height : 1;
    std::vector<uint8_t> bytes((height - 1) * row + (width - 1) * pixel + (channels - 1) * channel + 1);
    for (uint8_t& byte : bytes) byte = uint8_t(round % 2 ? draws() : draws() % 2 * 255);
    Strided source{bytes.data(), height, width, channels, row, pixel, channel};
    if (one_in(5)) source.data += (height - 1) * row, source.row = -row;
    Step next = [=, v = view(top, left, height, width)](Canvas& c) { c.load(source, top, left, v); };
    for (int steps = between(1, 5); steps > 0; --steps, next = step(plain.image())) {
      std::vector<uint16_t> want = result(plain, next);
      if (result(quick, next) != want) return fprintf(stderr, "the canvases differ in round %ld\n", round);
      ++(want.empty() ? refused : done);
      if (want.empty()) break;
      for (uint16_t value : want) checksum = checksum * 31 + value;
    }
  }
  printf("%ld steps done, %ld refused, checksum 0x%x\n", done, refused, checksum);
}
