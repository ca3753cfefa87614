// Lays a JPEG out for the kernels in prefetch/images/sources/gpu_jpeg, whose layout.py has the format.
//
// The kernels trust all that is written here except the bits of the scan, so every size and
// position comes from our own counting, and none from a field that was not checked.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "scan_headers.h"
#include "scan_huffman.h"

namespace prefetch::scan {

constexpr uint32_t kLaneBytes = 128;
// An MCU of one colour takes fewer bits than this, and eight of them fill whole bytes.
constexpr uint32_t kLongestPeriod = 80;
// The kernels count a scan's bits and blocks in 32 bits.
constexpr size_t kMostScanBytes = size_t{64} << 20;
// A lane's last symbol may pass the end by 30 bits, and the lane holds the word after that.
constexpr uint32_t kPaddingWords = 3;

struct Window {
  uint32_t top, left, bottom, right;
};

// Positions are in words from the header's start.
struct Header {
  uint32_t top, left, height, width;
  uint32_t mcu_top, mcu_left, mcu_rows, mcu_columns, mcus_across;
  uint32_t blocks_per_mcu, period, table_pairs;
  uint32_t h_shift, v_shift, chroma_height, chroma_width;
  uint32_t interval_mcus, first_interval, intervals, lanes;
  uint32_t intervals_at, markers_at, marker_bytes, scan_at;
  uint16_t quantisers[3][64];
};

class Scan {
 public:
  // False if the CPU has to decode the file. `file` must outlive write().
  bool read(Bytes file, Window window) {
    Headers& jpeg = headers_;
    if (!jpeg.read(file)) return false;
    if (window.top >= window.bottom || window.bottom > jpeg.height) return false;
    if (window.left >= window.right || window.right > jpeg.width) return false;
    locate(window);
    if (!build_tables() || !find_intervals(file.substr(jpeg.scan_start))) return false;
    header_.marker_bytes = static_cast<uint32_t>(jpeg.markers.size());
    header_.intervals_at = words_of(sizeof(Header) + 2 * entries_.size());
    header_.markers_at = header_.intervals_at + 2 * (header_.intervals + 1);
    header_.scan_at = header_.markers_at + words_of(header_.marker_bytes);
    return jpeg.markers.size() <= kMostScanBytes;
  }

  size_t size() const { return 4 * size_t{header_.scan_at + words_of(scan_bytes_) + kPaddingWords}; }
  uint32_t lanes() const { return header_.lanes; }
  uint32_t blocks() const { return header_.mcu_rows * header_.mcu_columns * header_.blocks_per_mcu; }
  const Header& header() const { return header_; }

  // Whether some interval repeats a few bytes again and again, through more than this many lanes.
  bool repeats_for(uint32_t lanes) const {
    size_t length = size_t{std::max(lanes, 2u)} * kLaneBytes;
    return std::any_of(intervals_.begin(), intervals_.end(), [&](const Interval& interval) {
      // Any run that long covers one of these places, and has half of its length left after it.
      for (size_t at = 0; at + length / 2 <= interval.stuffed.size(); at += length / 2) {
        if (run_around(interval.stuffed, at) > length) return true;
      }
      return false;
    });
  }

  // Writes size() bytes.
  void write(uint32_t* out) const {
    memcpy(out, &header_, sizeof(Header));
    memcpy(out + sizeof(Header) / 4, entries_.data(), 2 * entries_.size());
    memcpy(out + header_.markers_at, headers_.markers.data(), header_.marker_bytes);
    uint32_t* row = out + header_.intervals_at;
    uint32_t* words = out + header_.scan_at;
    char* bytes = reinterpret_cast<char*>(words);
    uint32_t lane = 0, done = 0;
    for (const Interval& interval : intervals_) {
      *row++ = lane;
      *row++ = 8 * done;
      copy_unstuffed(interval, bytes + done);
      lane += lanes_of(interval);
      done += interval.size;
    }
    *row++ = lane;
    *row++ = 8 * done;
    memset(bytes + done, 0, 4 * (words_of(done) + kPaddingWords) - done);
    // The first bit of the scan becomes the top bit of a word.
    for (uint32_t i = 0, count = words_of(done); i < count; ++i) words[i] = __builtin_bswap32(words[i]);
  }

 private:
  struct Interval {
    Bytes stuffed;
    uint32_t size;  // Without the stuffed bytes.
  };

  static uint32_t words_of(size_t bytes) { return static_cast<uint32_t>((bytes + 3) / 4); }
  static uint32_t lanes_of(const Interval& interval) {
    return std::max(1u, (interval.size + kLaneBytes - 1) / kLaneBytes);
  }

  // The length of the repeating stretch that holds the lane's worth of bytes from `at`, or 0.
  static size_t run_around(Bytes bytes, size_t at) {
    Bytes lane = bytes.substr(at, kLaneBytes);
    size_t period = lane.substr(1).find(lane.substr(0, kLaneBytes - kLongestPeriod));
    if (period++ == Bytes::npos) return 0;
    size_t first = at, end = at + period;
    while (first > 0 && bytes[first - 1] == bytes[first - 1 + period]) --first;
    while (end < bytes.size() && bytes[end] == bytes[end - period]) ++end;
    return end - first;
  }

  // It stays within both buffers even if another thread has changed the file since read().
  static void copy_unstuffed(const Interval& interval, char* out) {
    Bytes rest = interval.stuffed;
    for (size_t room = interval.size; room > 0 && !rest.empty();) {
      size_t count = std::min(std::min(rest.find('\xFF'), rest.size() - 1) + 1, room);
      memcpy(out, rest.data(), count);
      out += count;
      room -= count;
      rest.remove_prefix(std::min(count + 1, rest.size()));
    }
  }

  void locate(Window window) {
    const Headers& jpeg = headers_;
    Header& h = header_;
    h.top = window.top;
    h.left = window.left;
    h.height = window.bottom - window.top;
    h.width = window.right - window.left;
    h.h_shift = jpeg.h_shift;
    h.v_shift = jpeg.v_shift;
    h.chroma_height = (jpeg.height + h.v_shift) >> h.v_shift;
    h.chroma_width = (jpeg.width + h.h_shift) >> h.h_shift;
    h.blocks_per_mcu = (1u << (h.h_shift + h.v_shift)) + jpeg.count - 1;
    // Upsampling mixes in the chroma of the pixel next door.
    uint32_t down = 3 + h.v_shift, across = 3 + h.h_shift;
    h.mcu_top = (window.top - std::min(window.top, h.v_shift)) >> down;
    h.mcu_left = (window.left - std::min(window.left, h.h_shift)) >> across;
    h.mcu_rows = ((std::min(window.bottom + h.v_shift, jpeg.height) - 1) >> down) + 1 - h.mcu_top;
    h.mcu_columns = ((std::min(window.right + h.h_shift, jpeg.width) - 1) >> across) + 1 - h.mcu_left;
    h.mcus_across = ((jpeg.width - 1) >> across) + 1;
    // A restart interval decodes on its own, so only those that meet the window are sent.
    uint32_t first = h.mcu_top * h.mcus_across + h.mcu_left;
    uint32_t last = first + (h.mcu_rows - 1) * h.mcus_across + h.mcu_columns - 1;
    h.interval_mcus = jpeg.restart_interval ? jpeg.restart_interval : last + 1;
    h.first_interval = first / h.interval_mcus;
    h.intervals = last / h.interval_mcus + 1 - h.first_interval;
  }

  bool build_tables() {
    const Component* parts = headers_.components;
    std::vector<const Component*> distinct;
    uint32_t luma_blocks = header_.blocks_per_mcu + 1 - headers_.count;
    for (uint32_t i = 0; i < headers_.count; ++i) {
      Bytes values = parts[i].quantiser;
      for (size_t k = 0; k < 64; ++k) {
        header_.quantisers[i][k] =
            static_cast<uint16_t>(values.size() == 64 ? byte_at(values, k) : short_at(values, 2 * k));
      }
      auto same = std::find_if(distinct.begin(), distinct.end(), [&](const Component* other) {
        return other->dc == parts[i].dc && other->ac == parts[i].ac;
      });
      uint32_t pair = static_cast<uint32_t>(same - distinct.begin());
      if (same == distinct.end()) distinct.push_back(&parts[i]);
      header_.table_pairs |= pair << 2 * (luma_blocks - 1 + i);
    }
    // With one pair of tables, nothing in the bits tells the blocks of an MCU apart. Lanes would
    // never agree on which block they are in, so they do not count them.
    header_.period = distinct.size() == 1 ? 1 : header_.blocks_per_mcu;
    entries_.reserve(8 * kRootSize);
    entries_.resize(2 * distinct.size() * kRootSize);
    for (size_t pair = 0; pair < distinct.size(); ++pair) {
      if (!add_lookup(distinct[pair]->dc, true, 2 * pair * kRootSize, entries_)) return false;
      if (!add_lookup(distinct[pair]->ac, false, (2 * pair + 1) * kRootSize, entries_)) return false;
    }
    return true;
  }

  bool find_intervals(Bytes scan) {
    size_t start = 0;
    for (uint32_t number = 0, end = header_.first_interval + header_.intervals; number < end; ++number) {
      size_t at = start, stuffed = 0;
      for (;; at += 2, ++stuffed) {
        at = scan.find('\xFF', at);
        if (at == Bytes::npos || at + 1 == scan.size()) return false;
        if (scan[at + 1] != 0) break;
      }
      size_t code = scan.find_first_not_of('\xFF', at);  // Any marker may follow fill bytes.
      if (code == Bytes::npos) return false;
      uint32_t marker = byte_at(scan, code);
      if (marker != 0xD0 + number % 8 && !(marker == 0xD9 && number + 1 == end)) return false;
      if (number >= header_.first_interval) {
        size_t size = at - start - stuffed;
        scan_bytes_ += size;
        if (scan_bytes_ > kMostScanBytes) return false;
        intervals_.push_back({scan.substr(start, at - start), static_cast<uint32_t>(size)});
        header_.lanes += lanes_of(intervals_.back());
      }
      start = code + 1;
    }
    return true;
  }

  Headers headers_;
  Header header_{};
  std::vector<uint16_t> entries_;
  std::vector<Interval> intervals_;
  size_t scan_bytes_ = 0;
};

}  // namespace prefetch::scan
