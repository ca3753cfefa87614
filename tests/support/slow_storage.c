// Preloaded, it makes the files under one folder as slow as those of a network mount. slow_storage.py has the rest.
//
// The first stat of a file takes the delay, and so does its first open, which also brings its status. After that they
// are in the "page cache", for every process. One who comes while a file is on its way waits for the rest.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { kFiles = 1 << 17 };

static struct State {
  _Atomic int64_t delay, forgets;  // Nanoseconds, and whether nothing is ever kept.
  _Atomic int64_t calls[2][2];     // By whether a thread of ours made it, and whether it was an open.
  _Atomic int64_t cold;            // The opens and stats for which a dataset had to wait the whole delay.
  struct {
    _Atomic int64_t name, arrives[2];
  } files[kFiles];
}* state;
static const char* root;

__attribute__((constructor)) static void start(void) {
  int fd = syscall(SYS_openat, AT_FDCWD, getenv("SLOW_STORAGE_STATE"), O_RDWR);
  state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  root = state == MAP_FAILED ? NULL : getenv("SLOW_STORAGE_ROOT");
}

static void wait_for(const char* path, int is_open) {
  if (!root || !path || strncmp(path, root, strlen(root)) != 0 || !strchr(strrchr(path, '/'), '.')) return;
  char thread[16];
  pthread_getname_np(pthread_self(), thread, sizeof thread);
  int is_ours = strcmp(thread, "prefetch-files") == 0;
  ++state->calls[is_ours][is_open];
  if (!state->delay) return;
  uint64_t name = 14695981039346656037u;
  for (const char* at = path; *at; ++at) name = (name ^ (unsigned char)*at) * 1099511628211u;
  size_t slot = name % kFiles;
  for (int64_t found = 0; !atomic_compare_exchange_strong(&state->files[slot].name, &found, name); found = 0) {
    if ((uint64_t)found == name) break;
    slot = (slot + 1) % kFiles;
  }
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  int64_t now = time.tv_sec * 1000000000L + time.tv_nsec, arrives = now + state->delay, earlier = 0, none = 0;
  if (!state->forgets && !atomic_compare_exchange_strong(&state->files[slot].arrives[is_open], &earlier, arrives)) {
    arrives = earlier;
  } else {
    state->cold += !is_ours;
    atomic_compare_exchange_strong(&state->files[slot].arrives[0], &none, arrives);
  }
  time = (struct timespec){arrives / 1000000000, arrives % 1000000000};
  while (arrives > now && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL) == EINTR) continue;
}

// Every argument that follows fits a register, and passing one that was not given does no harm.
#define SLOW(function, is_open, path)                                                                     \
  void* slow_##function(void* a, void* b, void* c, void* d, void* e) __asm__(#function);                  \
  void* slow_##function(void* a, void* b, void* c, void* d, void* e) {                                    \
    static void* (*real)(void*, void*, void*, void*, void*);                                              \
    if (!real) real = dlsym(RTLD_NEXT, #function);                                                        \
    wait_for(path, is_open);                                                                              \
    return real(a, b, c, d, e);                                                                           \
  }

SLOW(open, 1, a)
SLOW(open64, 1, a)
SLOW(fopen, 1, a)
SLOW(fopen64, 1, a)
SLOW(stat, 0, a)
SLOW(stat64, 0, a)
SLOW(__xstat, 0, b)
SLOW(__xstat64, 0, b)
