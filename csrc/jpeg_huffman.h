// Huffman decoding for a window of a baseline JPEG, in place of libjpeg's.
//
// Every code before the window's last must be read, and that is most of a window's cost. Here the
// blocks outside it are passed several symbols at a time, whole restart intervals are not read at all,
// and a symbol inside it takes one lookup and no branch of its own.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
// jpeglib.h needs FILE and size_t first.
#include <jpeglib.h>

namespace prefetch::jpeg {

// The next bits of a scan, from the top of a word. It reads up to 16 bytes past the last that it takes.
class BitReader {
 public:
  BitReader(const uint8_t* bytes, size_t position) : next_(bytes + position / 8) {
    refill();
    take(position % 8);
  }

  uint64_t bits() const { return bits_; }
  size_t position(const uint8_t* bytes) const { return size_t(next_ - bytes) * 8 - count_; }

  // Leaves at least 56 bits.
  void refill() {
    uint64_t word;
    memcpy(&word, next_, 8);
    bits_ |= (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? word : __builtin_bswap64(word)) >> count_;
    next_ += (63 - count_) / 8;
    count_ |= 56;
  }

  // A lookup that starts from the old bits need not wait for the refill.
  uint64_t bits_then_refill() {
    uint64_t old = bits_;
    refill();
    return old;
  }

  void take(uint32_t count) { bits_ <<= count, count_ -= count; }

 private:
  const uint8_t* next_;
  uint64_t bits_ = 0;
  uint32_t count_ = 0;
};

// A coefficient, and how far it is from the one before. The end of a block is a zero that is 64 away.
struct Symbol {
  JCOEF value;
  uint32_t advance;
};

class HuffmanTable {
 public:
  // libjpeg has already checked that the codes fit their lengths.
  void build(const JHUFF_TBL& table, bool is_dc) {
    Code seen[kSize] = {};
    std::fill_n(entries_, kSize, Entry{});
    int count = 0;
    uint32_t bits = 0;  // The code, at the top of 16.
    for (int length = 1; length <= 16; ++length) {
      first_[length] = count - int(bits >> (16 - length));
      for (int left = table.bits[length]; left > 0; --left, ++count, bits += 1u << (16 - length)) {
        uint8_t size = table.huffval[count] & 15, zeros = table.huffval[count] >> 4;
        uint8_t advance = is_dc || size > 0 || zeros == 15 ? zeros + 1 : 64;
        Code code = codes_[count] = {uint8_t(length), size, advance};
        if (length <= kBits) std::fill_n(seen + (bits >> (16 - kBits)), 1 << (kBits - length), code);
        if (length < kBits && length + size <= kMostQuick) add_entries(bits, code);
      }
      ends_[length] = bits;
    }
    if (!is_dc) build_runs(seen);
  }

  // `bits` are the reader's, and may date from before its last refill. False if there is no such code.
  bool read(BitReader& reader, uint64_t bits, Symbol& symbol) const {
    const Entry& entry = entries_[bits >> (64 - kBits)];
    uint32_t total = entry.total;
    if (__builtin_expect(total == 0, 0)) return read_long(reader, symbol);
    symbol = {JCOEF((reader.bits() >> (64 - total)) + entry.bias), entry.advance};
    reader.take(total);
    return true;
  }

  // The same without the values, for as many symbols as one lookup shows. `k` is the place in the zigzag.
  bool pass(BitReader& reader, uint64_t bits, uint32_t& k) const {
    const Run& run = runs_[bits >> (64 - kBits)];
    Symbol symbol{0, run.advance};
    if (__builtin_expect(k + run.lead < 63, 1)) {
      reader.take(run.total);
    } else if (!read(reader, bits, symbol)) {
      return false;
    }
    k += symbol.advance;
    return true;
  }

 private:
  static constexpr int kBits = 10, kSize = 1 << kBits;  // Larger tables take longer to build than they save.
  // Two lookups that take this many bits leave enough of one refill for a third to start.
  static constexpr int kMostQuick = 22;

  struct Code {
    uint8_t length, size, advance;  // `size` bits of value follow the code.
  };

  struct Entry {
    uint8_t total;  // The bits of code and value together, or 0 for read_long().
    uint8_t advance;
    uint16_t bias;  // Turns those bits, as one number, into the coefficient.
  };

  struct Run {
    uint8_t total, advance;
    uint16_t lead;  // The advance before the last symbol. The run holds only if the block has not ended by then.
  };

  // A value whose first bit is 0 is negative, and the lookup sees that bit.
  void add_entries(uint32_t bits, Code code) {
    uint32_t half = 1u << (kBits - code.length - 1), above = bits >> (16 - code.length) << code.size;
    uint8_t total = code.length + code.size;
    Entry* entries = entries_ + (bits >> (16 - kBits));
    std::fill_n(entries, half, Entry{total, code.advance, uint16_t(1 - (1u << code.size) - above)});
    std::fill_n(entries + half, half, Entry{total, code.advance, uint16_t(-above)});
  }

  void build_runs(const Code* seen) {
    for (uint32_t bits = 0; bits < kSize; ++bits) {
      Run run{0, 0, 64};
      while (run.total < kBits && run.advance < 64) {
        Code next = seen[bits << run.total & (kSize - 1)];
        int shown = run.total + next.length;
        if (next.length == 0 || shown > kBits || shown + next.size > kMostQuick) break;
        run = {uint8_t(shown + next.size), uint8_t(run.advance + next.advance), run.advance};
      }
      runs_[bits] = run;
    }
  }

  bool read_long(BitReader& reader, Symbol& symbol) const {
    reader.refill();
    uint32_t bits = uint32_t(reader.bits() >> 48);
    int length = 1;
    for (int shorter = 1; shorter <= 16; ++shorter) length += bits >= ends_[shorter];
    if (length > 16) return false;
    Code code = codes_[first_[length] + int(bits >> (16 - length))];
    int value = int(reader.bits() << length >> 1 >> (63 - code.size)), most = (1 << code.size) - 1;
    symbol = {JCOEF(2 * value > most ? value : value - most), code.advance};
    reader.take(length + code.size);
    reader.refill();
    return true;
  }

  Entry entries_[kSize];
  Run runs_[kSize];
  Code codes_[256];
  uint32_t ends_[17];  // By length: the first 16 bits that no code of up to that length starts.
  int first_[17];      // By length: what to add to a code for its place in codes_.
};

// A scan's bytes without the stuffed zeros, a piece at a time and up to the next marker.
class Unstuffer {
 public:
  // Six blocks of 64 symbols of 31 bits, and what a BitReader reads ahead.
  static constexpr size_t kMostPerMcu = 1536;

  size_t position = 0;  // In bits.

  void start(const uint8_t* scan, size_t size) { next_ = scan, end_ = scan + size; }
  const uint8_t* bytes() const { return bytes_; }
  bool is_overrun() const { return position > 8 * size_; }

  // Afterwards an MCU can be read without leaving the buffer, if it was not overrun before.
  void top_up() {
    size_t done = position / 8;
    if (size_ - done >= kMostPerMcu || is_at_marker_) return;
    memmove(bytes_, bytes_ + done, size_ -= done);
    position %= 8;
    while (size_ < kPiece && !is_at_marker_) {
      size_t most = std::min(kPiece - size_, size_t(end_ - next_));
      const uint8_t* stop = find_ff(most);
      memcpy(bytes_ + size_, next_, size_t(stop - next_));
      size_ += size_t(stop - next_), next_ = stop;
      if (size_ == kPiece) break;
      is_at_marker_ = end_ - next_ < 2 || next_[1] != 0;
      if (!is_at_marker_) bytes_[size_++] = 0xFF, next_ += 2;
    }
  }

  // Goes past the next marker, and tells whether it was restart marker `number`.
  bool restart(uint32_t number) {
    position = size_ = 0, is_at_marker_ = false;
    do {
      next_ = find_ff(size_t(end_ - next_));
      if (end_ - next_ < 2) return false;
      next_ += 2;
    } while (next_[-1] == 0);
    return next_[-1] == JPEG_RST0 + number % 8;
  }

 private:
  static constexpr size_t kPiece = 8192;

  const uint8_t* find_ff(size_t most) const {
    const void* found = memchr(next_, 0xFF, most);
    return found ? static_cast<const uint8_t*>(found) : next_ + most;
  }

  const uint8_t *next_ = nullptr, *end_ = nullptr;
  size_t size_ = 0;
  bool is_at_marker_ = false;
  uint8_t bytes_[kPiece + kMostPerMcu] = {};
};

// Where each coefficient of the zigzag goes. Like libjpeg, it puts one past the block's end in the last place.
constexpr auto kNaturalOrder = [] {
  std::array<uint8_t, 128> places{};
  size_t k = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal) {
    for (int step = std::max(0, diagonal - 7); step <= std::min(diagonal, 7); ++step) {
      places[k++] = uint8_t(diagonal % 2 ? step * 8 + diagonal - step : (diagonal - step) * 8 + step);
    }
  }
  while (k < places.size()) places[k++] = 63;
  return places;
}();

class HuffmanDecoder {
 public:
  // For a decompressor that has started a single scan and read nothing of it.
  void start(const jpeg_decompress_struct& info) {
    scan_.start(info.src->next_input_byte, info.src->bytes_in_buffer);
    interval_ = info.restart_interval, count_ = info.blocks_in_MCU;
    bool is_built[2][NUM_HUFF_TBLS] = {};
    auto table = [&](bool is_dc, int number) {
      HuffmanTable& built = tables_[is_dc][number];
      if (!is_built[is_dc][number]) built.build(*(is_dc ? info.dc_huff_tbl_ptrs : info.ac_huff_tbl_ptrs)[number], is_dc);
      is_built[is_dc][number] = true;
      return &built;
    };
    for (int i = 0; i < count_; ++i) {
      const jpeg_component_info& part = *info.cur_comp_info[info.MCU_membership[i]];
      blocks_[i] = {table(true, part.dc_tbl_no), table(false, part.ac_tbl_no), info.MCU_membership[i]};
    }
  }

  // Writes MCU `number`, which comes after any earlier one, into zeroed blocks. False on damage.
  bool decode(uint32_t number, JBLOCKROW* out) {
    for (; interval_ > 0 && number / interval_ > restarts_; ++restarts_) {
      if (!scan_.restart(restarts_)) return false;
      next_ = (restarts_ + 1) * interval_;
      std::fill_n(last_dc_, MAX_COMPS_IN_SCAN, 0);
    }
    while (next_ < number) {
      if (!read_mcu<false>(nullptr)) return false;
    }
    return read_mcu<true>(out);
  }

 private:
  struct Block {
    const HuffmanTable *dc, *ac;
    int component;
  };

  template <bool kKeeps>
  __attribute__((flatten)) bool read_mcu(JBLOCKROW* out) {
    scan_.top_up();
    BitReader reader(scan_.bytes(), scan_.position);
    for (int i = 0; i < count_; ++i) {
      const HuffmanTable& ac = *blocks_[i].ac;
      Symbol symbol;
      if (!blocks_[i].dc->read(reader, reader.bits_then_refill(), symbol)) return false;
      uint32_t dc = last_dc_[blocks_[i].component] += uint32_t(symbol.value), k = 0;
      JCOEF* block = kKeeps ? *out[i] : nullptr;
      if (kKeeps) block[0] = JCOEF(dc);
      auto step = [&](uint64_t bits) {
        if (!kKeeps) return ac.pass(reader, bits, k);
        if (!ac.read(reader, bits, symbol)) return false;
        block[kNaturalOrder[k += symbol.advance]] = symbol.value;
        return true;
      };
      while (k < 63) {  // Two lookups a refill.
        if (!step(reader.bits())) return false;
        if (k < 63 && !step(reader.bits_then_refill())) return false;
      }
    }
    scan_.position = reader.position(scan_.bytes());
    ++next_;
    return !scan_.is_overrun();
  }

  Unstuffer scan_;
  HuffmanTable tables_[2][NUM_HUFF_TBLS];
  Block blocks_[D_MAX_BLOCKS_IN_MCU];
  int count_ = 0;
  uint32_t interval_ = 0, restarts_ = 0, next_ = 0, last_dc_[MAX_COMPS_IN_SCAN] = {};
};

}  // namespace prefetch::jpeg
