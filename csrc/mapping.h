// A shared mapping of part of a file, which can be page-locked for a GPU.
//
// A mapping belongs to the process that made it. Children do not inherit it (locked pages do
// not survive fork), so its destructor does nothing in a child.
#pragma once

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <string>
#include <system_error>

namespace prefetch {

// The CUDA driver, found at run time. Unlike the runtime API it keeps no "last error", so a
// refused lock cannot surface later in one of torch's calls.
struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);

  template <typename... Args>
  int call(const char* name, Args... args) const {
    auto function = reinterpret_cast<int (*)(Args...)>(library ? dlsym(library, name) : nullptr);
    return function ? function(args...) : -1;
  }

  template <typename... Args>
  int call_on(int ordinal, const char* name, Args... args) const {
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

  std::string describe(int status) const {
    const char* text = nullptr;
    call("cuGetErrorString", status, &text);
    return text ? text : "no CUDA driver";
  }

  static const Driver& get() {
    static const Driver driver;
    return driver;
  }
};

class Mapping {
 public:
  Mapping(int fd, uint64_t offset, size_t size) : size_(size) {
    data_ = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, static_cast<off_t>(offset));
    if (data_ == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    madvise(data_, size, MADV_DONTFORK);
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
    constexpr unsigned kPortable = 1;
    int status = Driver::get().call_on(device, "cuMemHostRegister_v2", data_, size_, kPortable);
    if (status != 0) return Driver::get().describe(status);
    locked_for_ = device;
    return "";
  }

  void unlock() {
    if (locked_for_ >= 0) Driver::get().call_on(locked_for_, "cuMemHostUnregister", data_);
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
