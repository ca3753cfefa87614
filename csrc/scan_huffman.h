// Builds the tables in which the GPU looks Huffman codes up.
//
// A root of 256 entries takes the next 8 bits. A longer code takes a second look, in a table no
// larger than the longest code with that prefix needs. A photo's tables come to about 3 KB.
//
//   entry >= 0: bits 0-4 are the bits to pass, code and value together; bits 5-8 are the value's
//               bits; bits 9-14 are the zeros before the coefficient, or kEndOfBlock or kNoCode.
//   entry <  0: bits 0-11 are half the second table's position; bits 12-14 are 8 less its bits.
#pragma once

#include <algorithm>
#include <vector>

#include "scan_headers.h"

namespace prefetch::scan {

constexpr uint32_t kRootSize = 256;
constexpr uint32_t kEndOfBlock = 63, kNoCode = 62;

constexpr uint16_t entry_of(uint32_t length, uint32_t zeros, uint32_t size) {
  return static_cast<uint16_t>((length + size) | size << 5 | zeros << 9);
}

// Fills the root at `root`, and appends the second tables. False for codes that libjpeg refuses.
inline bool add_lookup(Bytes codes, bool is_dc, size_t root, std::vector<uint16_t>& entries) {
  struct Code {
    uint32_t bits, length;  // The bits are at the top of 16.
    uint16_t entry;
  };
  Code all[256];
  uint8_t longest[kRootSize] = {};
  uint32_t count = 0, next = 0;
  for (uint32_t length = 1; length <= 16; ++length) {
    for (uint32_t left = byte_at(codes, length - 1); left > 0; --left, ++count) {
      uint32_t symbol = byte_at(codes, 16 + count), zeros = symbol >> 4, size = symbol & 15;
      if (is_dc && zeros != 0) return false;
      if (!is_dc && size == 0 && zeros != 15) zeros = kEndOfBlock;
      all[count] = {next, length, entry_of(length, zeros, size)};
      longest[next >> 8] = static_cast<uint8_t>(length);
      next += 1u << (16 - length);
      if (next >= 1u << 16) return false;  // No code may be all ones.
    }
  }
  constexpr uint16_t kMissing = entry_of(16, kNoCode, 0);
  std::fill_n(&entries[root], kRootSize, kMissing);
  size_t second = 0;
  for (uint32_t i = 0; i < count; ++i) {
    const Code& code = all[i];
    uint32_t prefix = code.bits >> 8;
    if (code.length <= 8) {
      std::fill_n(&entries[root + prefix], 1u << (8 - code.length), code.entry);
      continue;
    }
    uint32_t unused = 16 - longest[prefix];
    if (entries[root + prefix] == kMissing) {
      second = entries.size();
      if (second / 2 >= 1u << 12) return false;
      entries.resize(second + (256u >> unused), kMissing);
      entries[root + prefix] = static_cast<uint16_t>(0x8000 | unused << 12 | second / 2);
    }
    std::fill_n(&entries[second + ((code.bits & 255) >> unused)],
                1u << (longest[prefix] - code.length), code.entry);
  }
  return true;
}

}  // namespace prefetch::scan
