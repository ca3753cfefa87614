// Stands in for libcuda.so.1. Like the real driver, it refuses a range that overlaps a locked one,
// and does not notice that a range was unmapped.
#include <cstddef>
#include <map>
#include <utility>

namespace {
std::map<char*, size_t> locked;
int locks = 0, refusals = 0, devices = 0;
}  // namespace

extern "C" {
#ifndef HIP
int cuDeviceGet(int* device, int ordinal) {
  if (ordinal > 7) return 101;
  devices |= 1 << ordinal;
  *device = ordinal;
  return 0;
}
int cuDevicePrimaryCtxRetain(void**, int) { return 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }
int cuGetErrorString(int, const char** text) { return *text = "invalid device ordinal", 0; }
#endif

int cuMemHostRegister_v2(char* data, size_t size, unsigned) {
  for (auto [start, length] : locked) {
    if (data < start + length && start < data + size) return ++refusals;
  }
  locked[data] = size;
  ++locks;
  return 0;
}
int cuMemHostUnregister(char* data) { return locked.erase(data) ? 0 : ++refusals; }

int count_locks() { return locks; }
int count_refusals() { return refusals; }
int count_still_locked() { return static_cast<int>(locked.size()); }
int mask_of_devices() { return devices; }
}

// With -DHIP it stands in for libamdhip64, which keeps a current device and a last error.
#ifdef HIP
namespace {
int current = 0, last_error = 0;
}

extern "C" {
int hipGetDevice(int* device) { return *device = current, 0; }
int hipSetDevice(int device) { return device > 7 ? last_error = 101 : (current = device, 0); }
int hipGetLastError() { return std::exchange(last_error, 0); }
const char* hipGetErrorString(int) { return "invalid device ordinal"; }
int hipHostRegister(char* data, size_t size, unsigned flags) {
  devices |= 1 << current;
  return cuMemHostRegister_v2(data, size, flags);
}
int hipHostUnregister(char* data) { return cuMemHostUnregister(data); }
}
#endif
