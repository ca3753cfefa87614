// Lays out random windows of mutated JPEGs: scan_fuzz COUNT SEED FILE...
// Buffers have their exact size, for AddressSanitizer. It also checks what the kernels rely on.
#include <unistd.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>

#include "fuzz.h"
#include "scan.h"

using File = std::vector<char>;
namespace scan = prefetch::scan;

// Every lookup ends within the tables, at an entry that passes at least one bit.
void check_lookups(const std::vector<uint32_t>& words, const scan::Header& header) {
  constexpr size_t kStart = sizeof(scan::Header) / 4;
  std::vector<int16_t> entries(2 * (header.intervals_at - kStart));
  memcpy(entries.data(), &words[kStart], 2 * entries.size());
  uint32_t pairs = 0;
  for (uint32_t part = 0; part < header.blocks_per_mcu; ++part) {
    pairs = std::max(pairs, (header.table_pairs >> 2 * part & 3) + 1);
  }
  for (size_t at = 0; at < 2 * pairs * scan::kRootSize; ++at) {
    int link = entries.at(at);
    size_t first = link < 0 ? (link & 4095) * 2 : at, count = link < 0 ? 256 >> (link >> 12 & 7) : 1;
    for (size_t i = first; i < first + count; ++i) {
      assert(entries.at(i) > 0 && (entries[i] & 31) > (entries[i] >> 5 & 15));
    }
  }
}

// Lanes cover each interval, and the scan is followed by the words that a lane may read past it.
void check_intervals(const std::vector<uint32_t>& words, const scan::Header& header) {
  const uint32_t* row = &words.at(header.intervals_at);
  assert(row[0] == 0 && row[1] == 0);
  for (uint32_t i = 0; i < header.intervals; ++i, row += 2) {
    uint32_t lanes = row[2] - row[0], bits = row[3] - row[1];
    assert(lanes >= 1 && lanes * 8 * scan::kLaneBytes >= bits);
    assert(lanes == 1 || (lanes - 1) * 8 * scan::kLaneBytes < bits);
  }
  assert(row[0] == header.lanes && header.scan_at + (row[1] + 30) / 32 + 1 < words.size());
}

int main(int count, char** arguments) {
  Fuzzing<File> fuzzing(count, arguments);
  auto below = [&](size_t limit) { return fuzzing.below(limit); };
  long total = fuzzing.total, accepted = 0;
  for (long round = 0; round < total; ++round) {
    alarm(10);  // A hang ends the process.
    File mutant = fuzzing.any_file();
    for (uint32_t edits = 1 + below(3); edits > 0 && mutant.size() > 4; --edits) {
      auto at = mutant.begin() + below(mutant.size());
      size_t length = std::min<size_t>(1 + below(20), mutant.end() - at);
      switch (below(12)) {
        case 0: mutant.erase(at, mutant.end()); break;
        case 1: mutant.erase(at, at + length); break;
        case 2: mutant.insert(at, length, static_cast<char>(below(256))); break;
        case 3: *at = below(2) ? '\xFF' : '\0'; break;
        case 4: *at = static_cast<char>(below(256)); break;
        case 5: std::iter_swap(at, at + length - 1); break;
        default: *at = static_cast<char>(*at ^ 1 << below(8));
      }
    }
    const File exact(mutant);
    scan::Bytes bytes(exact.data(), exact.size());
    scan::Headers headers;
    if (!headers.read(bytes)) continue;
    scan::Window window{below(headers.height), below(headers.width), 0, 0};
    // Now and then it is empty, or passes the edge.
    window.bottom = window.top + below(headers.height - window.top + 2);
    window.right = window.left + below(headers.width - window.left + 2);
    scan::Scan laid_out;
    if (!laid_out.read(bytes, window)) continue;
    ++accepted;
    std::vector<uint32_t> words(laid_out.size() / 4);
    laid_out.write(words.data());
    check_lookups(words, laid_out.header());
    check_intervals(words, laid_out.header());
  }
  printf("%ld mutants, %ld accepted\n", total, accepted);
}
