// Decodes random windows of mutated JPEGs: jpeg_fuzz COUNT SEED FILE...
// Buffers are allocated at their exact size, so AddressSanitizer sees any access past them.
// Whatever is decoded must equal what libjpeg makes of the whole file by itself, as it does for Pillow.
#include <unistd.h>

#include <cstdlib>
#include <vector>

#include "fuzz.h"
#include "jpeg.h"

using File = std::vector<uint8_t>;
namespace jpeg = prefetch::jpeg;

// Empty if libjpeg gives up. Like Pillow, it goes on after warnings.
File decode_plainly(jpeg::Bytes file, jpeg::Window window) {
  static jmp_buf escape;
  static File out, row;
  jpeg_decompress_struct info{};
  jpeg_error_mgr errors;
  info.err = jpeg_std_error(&errors);
  errors.error_exit = [](j_common_ptr) { longjmp(escape, 1); };
  errors.emit_message = [](j_common_ptr, int) {};
  out.clear();
  if (setjmp(escape) == 0) {
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, file.data, file.size);
    jpeg_read_header(&info, TRUE);
    info.out_color_space = JCS_RGB;
    jpeg_start_decompress(&info);
    row.resize(size_t{info.output_width} * 3);
    for (uint32_t y = 0; y < window.top + window.height; ++y) {
      JSAMPROW rows = row.data();
      jpeg_read_scanlines(&info, &rows, 1);
      if (y >= window.top) out.insert(out.end(), rows + window.left * 3, rows + (window.left + window.width) * 3);
    }
  }
  jpeg_destroy_decompress(&info);
  return out;
}

int main(int count, char** arguments) {
  Fuzzing<File> fuzzing(count, arguments);
  auto below = [&](size_t limit) { return fuzzing.below(limit); };
  long total = fuzzing.total, accepted = 0, decoded = 0;
  for (long round = 0; round < total; ++round) {
    alarm(10);  // A hang ends the process.
    File mutant = fuzzing.any_file();
    for (uint32_t edits = 1 + below(4); edits > 0 && mutant.size() > 4; --edits) {
      // Half of the edits fall in the header, which is small and decides the most.
      size_t at = below(below(2) ? mutant.size() : std::min<size_t>(mutant.size(), 700));
      size_t length = std::min<size_t>(1 + below(40), mutant.size() - at);
      switch (below(8)) {
        case 0: mutant.resize(at); break;
        case 1: mutant.erase(mutant.begin() + at, mutant.begin() + at + length); break;
        case 2: mutant.insert(mutant.begin() + at, length, static_cast<uint8_t>(below(256))); break;
        case 3: mutant[at] = below(2) ? 0xFF : 0; break;
        case 4: mutant[at] = static_cast<uint8_t>(below(256)); break;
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
    if (!jpeg::Decoder().decode(bytes, window, out.data())) continue;
    ++decoded;
    if (out != decode_plainly(bytes, window)) return fprintf(stderr, "libjpeg differs in round %ld\n", round);
  }
  printf("%ld mutants, %ld accepted, %ld decoded\n", total, accepted, decoded);
}
