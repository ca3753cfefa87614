// A shared mapping of part of a file, which can be page-locked for a GPU.
//
// A mapping belongs to the process that made it. Children do not inherit it (locked pages do
// not survive fork), so its destructor does nothing in a child.
#pragma once

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <string>
#include <system_error>

namespace prefetch {

// The GPU's driver, found at run time: HIP if a ROCm build of torch has loaded it, and else CUDA's.
// A refused lock must not surface later in one of torch's calls. CUDA's driver, unlike its
// runtime, keeps no "last error", and HIP's is cleared.
class Driver {
 public:
  static const Driver& get() {
    static const Driver driver;
    return driver;
  }

  // Returns why the driver refused, or "".
  std::string lock(int device, void* data, size_t size) const {
    constexpr unsigned kPortable = 1;
    int status = hip_ ? call_hip(device, "hipHostRegister", data, size, kPortable)
                      : call_cuda(device, "cuMemHostRegister_v2", data, size, kPortable);
    return status == 0 ? "" : describe(status);
  }

  void unlock(int device, void* data) const {
    hip_ ? call_hip(device, "hipHostUnregister", data)
         : call_cuda(device, "cuMemHostUnregister", data);
  }

 private:
  // Its file name differs between torch's wheels and ROCm's releases.
  static void* loaded_hip() {
    std::string path;
    dl_iterate_phdr(
        [](dl_phdr_info* library, size_t, void* found) {
          if (!strstr(library->dlpi_name, "libamdhip64")) return 0;
          *static_cast<std::string*>(found) = library->dlpi_name;
          return 1;
        },
        &path);
    return path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  }

  void* symbol(const char* name) const { return library_ ? dlsym(library_, name) : nullptr; }

  template <typename... Args>
  int call(const char* name, Args... args) const {
    auto function = reinterpret_cast<int (*)(Args...)>(symbol(name));
    return function ? function(args...) : -1;
  }

  template <typename... Args>
  int call_cuda(int ordinal, const char* name, Args... args) const {
    int device = 0;
    void* context = nullptr;
    if (int status = call("cuDeviceGet", &device, ordinal)) return status;
    if (int status = call("cuDevicePrimaryCtxRetain", &context, device)) return status;
    int status = call("cuCtxPushCurrent_v2", context);
    if (status == 0) {
      status = call(name, args...);
      call("cuCtxPopCurrent_v2", &context);
    }
    call("cuDevicePrimaryCtxRelease_v2", device);
    return status;
  }

  template <typename... Args>
  int call_hip(int device, const char* name, Args... args) const {
    int before = device;
    call("hipGetDevice", &before);
    int status = call("hipSetDevice", device);
    if (status == 0) status = call(name, args...);
    call("hipSetDevice", before);
    if (status != 0) call("hipGetLastError");
    return status;
  }

  std::string describe(int status) const {
    const char* text = nullptr;
    if (auto name_of = reinterpret_cast<const char* (*)(int)>(symbol("hipGetErrorString"))) {
      text = name_of(status);
    } else {
      call("cuGetErrorString", status, &text);
    }
    return text ? text : "no GPU driver";
  }

  void* hip_ = loaded_hip();
  void* library_ = hip_ ? hip_ : dlopen("libcuda.so.1", RTLD_LAZY);
};

class Mapping {
 public:
  Mapping(int fd, uint64_t offset, size_t size) : size_(size) {
    data_ = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, static_cast<off_t>(offset));
    if (data_ == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    madvise(data_, size, MADV_DONTFORK);
    madvise(data_, size, MADV_DONTDUMP);  // A core dump would allocate every page of a sparse file.
  }

  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  ~Mapping() {
    if (getpid() != owner_) return;
    unlock();
    munmap(data_, size_);
  }

  void* data() const { return data_; }
  size_t size() const { return size_; }

  // Returns why the driver refused, or "".
  std::string lock(int device) {
    std::string refusal = Driver::get().lock(device, data_, size_);
    if (refusal.empty()) locked_for_ = device;
    return refusal;
  }

  void unlock() {
    if (locked_for_ >= 0) Driver::get().unlock(locked_for_, data_);
    locked_for_ = -1;
  }

  // Gives the pages back to the system. They read as zeros afterwards.
  void discard() {
    unlock();
    madvise(data_, size_, MADV_REMOVE);
  }

 private:
  void* data_;
  size_t size_;
  int locked_for_ = -1;
  pid_t owner_ = getpid();
};

}  // namespace prefetch
