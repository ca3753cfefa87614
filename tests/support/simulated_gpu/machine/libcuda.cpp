// Takes the place of NVIDIA's libcuda.so.1, as far as Triton's own C code uses it. ../driver.py gets the launches.
#include <cstdint>

extern "C" {

void (*on_launch)(const void* configuration, uintptr_t function, void** parameters);

int cuLaunchKernelEx(const void* configuration, uintptr_t function, void** parameters, void**) {
  on_launch(configuration, function, parameters);
  return 0;
}

// Older Tritons launch by this.
int cuLaunchKernel(uintptr_t function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
                   unsigned shared_bytes, void* stream, void** parameters, void**) {
  struct {
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
  } configuration{{x, y, z}, {threads, 1, 1}, shared_bytes, stream};
  return cuLaunchKernelEx(&configuration, function, parameters, nullptr);
}

int cuModuleGetFunction(uintptr_t* function, void*, const char*) {
  static uintptr_t loaded = 0;
  *function = ++loaded;
  return 0;
}

#define ANSWERS(name, type, answer, ...) \
  int name(type* result, ##__VA_ARGS__) { \
    *result = answer;                     \
    return 0;                             \
  }

constexpr int kMostThreads = 1024, kSharedBytes = 227 << 10;  // An H100's.

ANSWERS(cuCtxGetCurrent, uintptr_t, 1)
ANSWERS(cuModuleLoadData, uintptr_t, 1, const void*)
ANSWERS(cuDeviceGet, int, ordinal, int ordinal)
ANSWERS(cuDeviceGetAttribute, int, kSharedBytes, int, int)  // Of the attributes, Triton uses only this one.
ANSWERS(cuFuncGetAttribute, int, attribute == 0 ? kMostThreads : 0, int attribute, void*)
ANSWERS(cuPointerGetAttribute, uintptr_t, pointer, int, uintptr_t pointer)

int cuStreamIsCapturing(void*, int* status) { return *status = 0; }

int cuModuleUnload() { return 0; }

// Triton's modules link to these, but have no cause to call them here.
#define REFUSES(name) \
  int name() { return 801; /* CUDA_ERROR_NOT_SUPPORTED */ }

REFUSES(cuCtxGetDevice)
REFUSES(cuCtxGetLimit)
REFUSES(cuCtxSetCurrent)
REFUSES(cuCtxSetLimit)
REFUSES(cuDevicePrimaryCtxRetain)
REFUSES(cuDriverGetVersion)
REFUSES(cuFuncSetAttribute)
REFUSES(cuFuncSetCacheConfig)

int cuGetErrorString(int, const char** text) {
  *text = "the simulated GPU's driver does not have this call";
  return 0;
}
}
