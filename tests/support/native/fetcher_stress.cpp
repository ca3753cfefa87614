// Asks for files, moves on and drops fetchers in mid-work, for the sanitizers to watch. It prints the files fetched.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "fetcher.h"

int main(int, char** arguments) {
  std::mt19937 draws(0);
  uint64_t files = 0;
  for (int round = 0; round < 20; ++round) {
    prefetch::Fetcher fetcher(4, 500'000, 200'000);
    for (uint64_t sample = 1; sample < 400; ++sample) {
      std::string path = std::string(sample, '/') + arguments[0];  // This program, by a new name.
      fetcher.ask(sample + draws() % 20, {{path, draws() % 4 > 0}, {"/no/such/file", true}});
      if (draws() % 3 == 0) fetcher.reach(sample);
      if (draws() % 16 == 0) usleep(200);
    }
    files += fetcher.counts().files;
  }
  printf("%llu\n", static_cast<unsigned long long>(files));
}
