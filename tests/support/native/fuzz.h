// The command line that the file fuzzers share: PROGRAM COUNT SEED FILE...
#pragma once

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <random>
#include <vector>

template <class File>
struct Fuzzing {
  long total;
  std::mt19937 draws;
  std::vector<File> originals;

  Fuzzing(int count, char** arguments) : total(atol(arguments[1])), draws(atoi(arguments[2])) {
    for (int i = 3; i < count; ++i) {
      std::ifstream in(arguments[i], std::ios::binary);
      originals.emplace_back(std::istreambuf_iterator<char>(in), std::istreambuf_iterator<char>());
    }
  }

  uint32_t below(size_t limit) { return static_cast<uint32_t>(draws() % limit); }
  File any_file() { return originals[below(originals.size())]; }
};
