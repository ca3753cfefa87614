// Which files a thread opens through Python, from the interpreter's audit events.
//
// A hook written in Python would slow every audited call, id() among them, and torch.compile would
// try to trace it. Python never lets go of a hook, so this one is put in only when it is first needed.
#pragma once

#include <Python.h>
#include <fcntl.h>

#include <cstring>

namespace prefetch::opens {

inline thread_local PyObject* noted = nullptr;  // A list, in a thread that wants to know.

inline void note(PyObject* path) {
  if (noted && PyList_Append(noted, path) != 0) PyErr_Clear();
}

// The arguments of "open" are the path, the mode and the flags.
inline int on_event(const char* event, PyObject* arguments, void*) {
  if (noted && strcmp(event, "open") == 0 && PyTuple_Check(arguments) && PyTuple_GET_SIZE(arguments) == 3) {
    PyObject* flags = PyTuple_GET_ITEM(arguments, 2);
    if (PyLong_Check(flags) && (PyLong_AsUnsignedLongMask(flags) & (O_ACCMODE | O_DIRECTORY)) == O_RDONLY) {
      note(PyTuple_GET_ITEM(arguments, 0));
    }
  }
  return 0;
}

// From now on this thread's paths go into the list, or with nullptr nowhere. The caller holds the GIL.
inline void note_in(PyObject* list) {
  static bool is_hooked = false;
  if (list && !is_hooked) {
    is_hooked = true;
    if (PySys_AddAuditHook(on_event, nullptr) != 0) PyErr_Clear();
  }
  Py_XINCREF(list);
  Py_XSETREF(noted, list);
}

}  // namespace prefetch::opens
