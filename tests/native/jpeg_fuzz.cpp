// Decodes random windows of mutated JPEGs: jpeg_fuzz COUNT SEED FILE...
// Buffers are allocated at their exact size, so AddressSanitizer sees any access past them.
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iterator>
#include <random>
#include <vector>

#include "jpeg.h"

using File = std::vector<uint8_t>;
namespace jpeg = prefetch::jpeg;

int main(int count, char** arguments) {
  std::vector<File> originals;
  for (int i = 3; i < count; ++i) {
    std::ifstream in(arguments[i], std::ios::binary);
    originals.emplace_back(std::istreambuf_iterator<char>(in), std::istreambuf_iterator<char>());
  }
  std::mt19937 draws(atoi(arguments[2]));
  auto below = [&](size_t limit) { return static_cast<uint32_t>(draws() % limit); };
  long total = atol(arguments[1]), accepted = 0, decoded = 0;
  for (long round = 0; round < total; ++round) {
    alarm(10);  // A hang ends the process.
    File mutant = originals[below(originals.size())];
    for (uint32_t edits = 1 + below(4); edits > 0 && mutant.size() > 4; --edits) {
      // Half of the edits fall in the header, which is small and decides the most.
      size_t at = below(below(2) ? mutant.size() : std::min<size_t>(mutant.size(), 700));
      size_t length = std::min<size_t>(1 + below(40), mutant.size() - at);
      switch (below(8)) {
        case 0: mutant.resize(at); break;
        case 1: mutant.erase(mutant.begin() + at, mutant.begin() + at + length); break;
        case 2: mutant.insert(mutant.begin() + at, length, static_cast<uint8_t>(draws())); break;
        case 3: mutant[at] = below(2) ? 0xFF : 0; break;
        case 4: mutant[at] = static_cast<uint8_t>(draws()); break;
        default: mutant[at] ^= 1 << below(8);
      }
    }
    const File exact(mutant);
    jpeg::Bytes bytes{exact.data(), exact.size()};
    jpeg::Decoder header;
    if (!header.probe(bytes)) continue;
    ++accepted;
    jpeg::Window window{below(header.height()), below(header.width()), 0, 0};
    window.height = 1 + below(std::min(header.height() - window.top, 300u));
    window.width = 1 + below(std::min(header.width() - window.left, 300u));
    File out(size_t{window.height} * window.width * 3);
    decoded += jpeg::Decoder().decode(bytes, window, out.data());
  }
  printf("%ld mutants, %ld accepted, %ld decoded\n", total, accepted, decoded);
}
