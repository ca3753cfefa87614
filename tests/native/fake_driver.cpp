// Stands in for libcuda.so.1. Like the real driver, it refuses a range that overlaps a locked one,
// and does not notice that a range was unmapped.
#include <cstddef>
#include <map>

namespace {
std::map<char*, size_t> locked;
int locks = 0, refusals = 0, devices = 0;
}  // namespace

extern "C" {
int cuDeviceGet(int* device, int ordinal) {
  devices |= 1 << ordinal;
  *device = ordinal;
  return 0;
}
int cuDevicePrimaryCtxRetain(void**, int) { return 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }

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
