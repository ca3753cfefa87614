// Reads what the GPU decoder needs from the marker segments before a JPEG's scan.
//
// It accepts no more than libjpeg reads as 8-bit grey or YCbCr in one sequential Huffman scan,
// with chroma at full or half size. It trusts nothing in the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace prefetch::scan {

using Bytes = std::string_view;

inline uint32_t byte_at(Bytes bytes, size_t at) { return static_cast<uint8_t>(bytes[at]); }
inline uint32_t short_at(Bytes bytes, size_t at) {
  return byte_at(bytes, at) << 8 | byte_at(bytes, at + 1);
}

struct Component {
  uint32_t id, sampling, quantiser_number;
  Bytes quantiser;  // 64 values of one or two bytes, in zigzag order.
  Bytes dc, ac;     // The number of codes of each of 16 lengths, then their symbols.
};

class Headers {
 public:
  uint32_t height = 0, width = 0;
  uint32_t restart_interval = 0;    // In MCUs, or 0.
  uint32_t h_shift = 0, v_shift = 0;  // 1 where chroma has half the size.
  uint32_t count = 0;
  Component components[3] = {};
  size_t scan_start = 0;
  // The segments that decide the pixels. With the scan, they make a file that decodes the same.
  std::string markers;

  bool read(Bytes file) {
    if (file.substr(0, 2) != "\xFF\xD8") return false;
    for (size_t at = 2; at + 4 <= file.size() && byte_at(file, at) == 0xFF;) {
      uint32_t marker = byte_at(file, at + 1);
      size_t length = short_at(file, at + 2);
      if (length < 2 || at + 2 + length > file.size()) return false;
      Bytes body = file.substr(at + 4, length - 2);
      if (marker == 0xFE || (marker >= 0xE0 && marker <= 0xEF)) {
        read_application(marker, body);
      } else {
        if (!read_segment(marker, body)) return false;
        markers += file.substr(at, 2 + length);
      }
      at += 2 + length;
      if (marker == 0xDA) {
        scan_start = at;
        return count == 1 || is_ycbcr();
      }
    }
    return false;
  }

 private:
  void read_application(uint32_t marker, Bytes body) {
    if (marker == 0xE0 && body.size() >= 14 && body.substr(0, 5) == Bytes("JFIF\0", 5)) jfif_ = true;
    if (marker == 0xEE && body.size() >= 12 && body.substr(0, 5) == "Adobe") {
      adobe_transform_ = static_cast<int>(byte_at(body, 11));
    }
  }

  bool is_ycbcr() const {
    if (jfif_) return true;
    if (adobe_transform_ >= 0) return adobe_transform_ == 1;
    return components[0].id != 'R' || components[1].id != 'G' || components[2].id != 'B';
  }

  bool read_segment(uint32_t marker, Bytes body) {
    switch (marker) {
      case 0xC0:
      case 0xC1: return read_frame(body);
      case 0xC4: return read_codes(body);
      case 0xDA: return read_scan(body);
      case 0xDB: return read_quantisers(body);
      case 0xDD:
        if (body.size() != 2) return false;
        restart_interval = short_at(body, 0);
        return true;
      default: return false;
    }
  }

  bool read_frame(Bytes body) {
    if (count != 0 || body.size() < 6 || byte_at(body, 0) != 8) return false;
    height = short_at(body, 1);
    width = short_at(body, 3);
    count = byte_at(body, 5);
    if (!height || !width || (count != 1 && count != 3) || body.size() != 6 + 3 * count) return false;
    for (uint32_t i = 0; i < count; ++i) {
      Component& part = components[i];
      part.id = byte_at(body, 6 + 3 * i);
      part.sampling = byte_at(body, 7 + 3 * i);
      part.quantiser_number = byte_at(body, 8 + 3 * i);
      if (part.quantiser_number > 3 || (i > 0 && part.sampling != 0x11)) return false;
      for (uint32_t other = 0; other < i; ++other) {
        if (components[other].id == part.id) return false;
      }
    }
    uint32_t across = components[0].sampling >> 4, down = components[0].sampling & 15;
    if (across < 1 || across > 2 || down < 1 || down > 2) return false;
    // A scan of one component has one block an MCU, whatever its sampling factors say.
    h_shift = count == 3 ? across - 1 : 0;
    v_shift = count == 3 ? down - 1 : 0;
    return true;
  }

  bool read_quantisers(Bytes body) {
    while (!body.empty()) {
      uint32_t wide = byte_at(body, 0) >> 4, number = byte_at(body, 0) & 15;
      size_t size = wide ? 128 : 64;
      if (wide > 1 || number > 3 || body.size() < 1 + size) return false;
      quantisers_[number] = body.substr(1, size);
      body.remove_prefix(1 + size);
    }
    return true;
  }

  bool read_codes(Bytes body) {
    while (!body.empty()) {
      uint32_t is_ac = byte_at(body, 0) >> 4, number = byte_at(body, 0) & 15;
      if (is_ac > 1 || number > 3 || body.size() < 17) return false;
      size_t symbols = 0;
      for (size_t length = 1; length <= 16; ++length) symbols += byte_at(body, length);
      if (symbols > 256 || body.size() < 17 + symbols) return false;
      codes_[is_ac][number] = body.substr(1, 16 + symbols);
      body.remove_prefix(17 + symbols);
    }
    return true;
  }

  bool read_scan(Bytes body) {
    if (count == 0 || body.size() != 4 + 2 * count || byte_at(body, 0) != count) return false;
    for (uint32_t i = 0; i < count; ++i) {
      Component& part = components[i];
      uint32_t dc = byte_at(body, 2 + 2 * i) >> 4, ac = byte_at(body, 2 + 2 * i) & 15;
      if (byte_at(body, 1 + 2 * i) != part.id || dc > 3 || ac > 3) return false;
      part.quantiser = quantisers_[part.quantiser_number];
      part.dc = codes_[0][dc];
      part.ac = codes_[1][ac];
      if (part.quantiser.empty() || part.dc.empty() || part.ac.empty()) return false;
    }
    return body.substr(1 + 2 * count) == Bytes("\0\x3F\0", 3);
  }

  Bytes quantisers_[4], codes_[2][4];
  bool jfif_ = false;
  int adobe_transform_ = -1;
};

}  // namespace prefetch::scan
