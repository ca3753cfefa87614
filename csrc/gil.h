// Lets go of the GIL for a scope.
#pragma once

#include <Python.h>

namespace prefetch {

// Once Python is shutting down, it ends a daemon thread that asks for the GIL by unwinding its stack. Out of
// pybind11's own guard, whose destructor is noexcept, that would abort the process.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

}  // namespace prefetch
