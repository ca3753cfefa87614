// Decodes a window of a JPEG to the RGB pixels that Pillow would give.
//
// Only plain files are accepted: 8 bits, one Huffman scan, grey or YCbCr, with every marker in
// order up to the end marker. Such a file cannot make Pillow raise, so decoding it later, or only
// in part, hides no error. Everything else is Pillow's to decode or refuse.
#pragma once

#include <algorithm>
#include <csetjmp>
#include <cstdint>
#include <cstdio>
#include <cstring>
// jpeglib.h needs FILE and size_t first.
#include <jpeglib.h>

#ifndef LIBJPEG_TURBO_VERSION
#error "window decoding needs libjpeg-turbo"
#endif

#include "jpeg_huffman.h"

namespace prefetch::jpeg {

struct Bytes {
  const uint8_t* data;
  size_t size;

  bool starts_with(const char* text) const {
    return size >= strlen(text) && memcmp(data, text, strlen(text)) == 0;
  }
};

struct Window {
  uint32_t top, left, height, width;
};

// Pillow reads fixed fields of these segments and refuses the file if they are cut short.
inline bool is_whole_segment(uint8_t marker, Bytes body) {
  if (marker == 0xE0 && body.starts_with("JFIF")) return body.size >= 14;
  if (marker == 0xE2 && body.starts_with("ICC_PROFILE")) return body.size >= 14;
  if (marker == 0xEE && body.starts_with("Adobe")) return body.size >= 12;
  if (marker == 0xDB) return body.size % 65 == 0 || body.size % 129 == 0;
  return marker == 0xC0 || marker == 0xC1 || marker == 0xC4 || marker == 0xDA || marker == 0xDD ||
         marker == 0xFE || (marker >= 0xE0 && marker <= 0xEF);
}

inline bool has_plain_markers(Bytes file) {
  if (!file.starts_with("\xFF\xD8")) return false;
  size_t at = 2;
  for (uint8_t marker = 0; marker != 0xDA;) {
    if (at + 4 > file.size || file.data[at] != 0xFF) return false;
    marker = file.data[at + 1];
    size_t length = size_t{file.data[at + 2]} << 8 | file.data[at + 3];
    if (length < 2 || at + 2 + length > file.size) return false;
    if (!is_whole_segment(marker, {file.data + at + 4, length - 2})) return false;
    at += 2 + length;
  }
  // In the scan, 0xFF comes only before 0x00, the next restart marker or the end marker. Some
  // encoders pad the scan with more of them, which the standard calls fill bytes.
  for (int restart = 0; at + 1 < file.size; at += 2) {
    const void* found = memchr(file.data + at, 0xFF, file.size - at - 1);
    if (!found) return false;
    at = static_cast<size_t>(static_cast<const uint8_t*>(found) - file.data);
    size_t filled = at + 1;
    while (filled + 1 < file.size && file.data[filled] == 0xFF) ++filled;
    if (file.data[filled] == 0xD9) return true;
    uint8_t next = file.data[at + 1];
    if (next != 0 && next != 0xD0 + restart++ % 8) return false;
  }
  return false;
}

class Decoder {
 public:
  Decoder() {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    // The default handler exits the process, and treats damaged data as a mere warning.
    errors_.error_exit = [](j_common_ptr info) {
      longjmp(static_cast<Decoder*>(info->client_data)->escape_, 1);
    };
    errors_.emit_message = [](j_common_ptr info, int level) {
      if (level < 0) info->err->error_exit(info);
    };
  }

  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder() { jpeg_destroy_decompress(&info_); }

  // Use a decoder for one call of probe() or decode().
  bool probe(Bytes file) {
    if (!has_plain_markers(file)) return false;
    if (setjmp(escape_)) return false;
    return start(file);
  }

  uint32_t height() const { return info_.image_height; }
  uint32_t width() const { return info_.image_width; }

  // Writes window.height * window.width * 3 bytes. False on any damage.
  bool decode(Bytes file, Window window, uint8_t* out, bool blue_first = false) {
    if (setjmp(escape_)) return false;
    return start(file, blue_first) && read(window, out);
  }

 private:
  bool start(Bytes file, bool blue_first = false) {
    jpeg_create_decompress(&info_);
    jpeg_mem_src(&info_, file.data, file.size);
    jpeg_read_header(&info_, TRUE);
    if (info_.data_precision != 8 || info_.arith_code || jpeg_has_multiple_scans(&info_)) {
      return false;
    }
    if (info_.jpeg_color_space != JCS_YCbCr && info_.jpeg_color_space != JCS_GRAYSCALE) {
      return false;
    }
    for (int i = 0; i < info_.num_components; ++i) {
      int most = i == 0 ? 2 : 1;
      const jpeg_component_info& part = info_.comp_info[i];
      if (part.h_samp_factor > most || part.v_samp_factor > most) return false;
    }
    info_.out_color_space = blue_first ? JCS_EXT_BGR : JCS_RGB;
    return jpeg_start_decompress(&info_);
  }

  bool read(Window window, uint8_t* out) {
    if (window.height == 0 || window.width == 0 ||
        uint64_t{window.top} + window.height > height() ||
        uint64_t{window.left} + window.width > width()) {
      return false;
    }
    // Chroma upsampling treats a strip's edge as the image's, and takes another method on a
    // strip of under 5 pixels. The margin keeps both effects out of the window.
    constexpr uint32_t kMargin = 4;
    JDIMENSION first = window.left - std::min(window.left, kMargin);
    JDIMENSION columns = std::min(width(), window.left + window.width + kMargin) - first;
    if (columns < width()) jpeg_crop_scanline(&info_, &first, &columns);
    replace_entropy_decoder(first, columns);
    if (window.top > 0) jpeg_skip_scanlines(&info_, window.top);

    constexpr uint32_t kRows = 16;
    JSAMPARRAY rows = info_.mem->alloc_sarray(reinterpret_cast<j_common_ptr>(&info_), JPOOL_IMAGE,
                                              info_.output_width * 3, kRows);
    size_t row_bytes = size_t{window.width} * 3;
    for (uint32_t done = 0; done < window.height;) {
      uint32_t count = jpeg_read_scanlines(&info_, rows, std::min(kRows, window.height - done));
      if (count == 0) return false;
      for (uint32_t i = 0; i < count; ++i, ++done) {
        memcpy(out + done * row_bytes, rows[i] + size_t{window.left - first} * 3, row_bytes);
      }
    }
    return true;
  }

  // libjpeg calls its entropy decoder through this. The rest of that private struct varies, but
  // these two members have come first in every release.
  struct EntropyMethods {
    void (*start_pass)(j_decompress_ptr);
    boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW*);
  };

  // `first` and `columns` are the pixels of each row that libjpeg will put out.
  void replace_entropy_decoder(uint32_t first, uint32_t columns) {
    uint32_t mcu_width = DCTSIZE * (info_.num_components == 1 ? 1 : info_.max_h_samp_factor);
    first_used_ = first / mcu_width, last_used_ = (first + columns - 1) / mcu_width;
    huffman_.start(info_);
    reinterpret_cast<EntropyMethods*>(info_.entropy)->decode_mcu = decode_mcu;
  }

  // libjpeg asks for every MCU in turn: with no blocks above the window, and with unused ones beside it.
  static boolean decode_mcu(j_decompress_ptr info, JBLOCKROW* blocks) {
    Decoder& self = *static_cast<Decoder*>(info->client_data);
    uint32_t number = self.mcus_++, column = self.column_;
    self.column_ = column + 1 == info->MCUs_per_row ? 0 : column + 1;
    bool is_used = blocks && column >= self.first_used_ && column <= self.last_used_;
    if (is_used && !self.huffman_.decode(number, blocks)) longjmp(self.escape_, 1);
    return TRUE;
  }

  HuffmanDecoder huffman_;
  uint32_t mcus_ = 0, column_ = 0, first_used_ = 0, last_used_ = 0;
  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jmp_buf escape_;
};

}  // namespace prefetch::jpeg
