// Two loops over Python's objects that would take ten times as long in Python. Both need the GIL.
#pragma once

#include <Python.h>

#include <cstdint>

namespace prefetch {

// Python gives a class a new number whenever it or a base changes, and before 3.14 a dict too. Zero means unknown.
inline uint64_t version_of(PyObject* owner) {
  if (PyType_Check(owner)) return reinterpret_cast<PyTypeObject*>(owner)->tp_version_tag;
#if PY_VERSION_HEX < 0x030E0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(owner)->ma_version_tag;
#pragma GCC diagnostic pop
#else
  return 0;
#endif
}

// `places` is a flat tuple. Each dict or class in it is followed by a flat tuple of names, each with the value that it
// had there, or else `missing`. `versions` has a number for each owner, at which it was last found unchanged.
inline bool are_unchanged(PyObject* places, uint64_t* versions, PyObject* missing) {
  for (Py_ssize_t place = 0; 2 * place + 1 < PyTuple_GET_SIZE(places); ++place) {
    PyObject *owner = PyTuple_GET_ITEM(places, 2 * place), *names = PyTuple_GET_ITEM(places, 2 * place + 1);
    if (versions[place] != 0 && versions[place] == version_of(owner)) continue;
    for (Py_ssize_t at = 0; at + 1 < PyTuple_GET_SIZE(names); at += 2) {
      PyObject* name = PyTuple_GET_ITEM(names, at);
      PyObject* value = PyType_Check(owner) ? _PyType_Lookup(reinterpret_cast<PyTypeObject*>(owner), name)
                                            : PyDict_GetItem(owner, name);
      if ((value ? value : missing) != PyTuple_GET_ITEM(names, at + 1)) return false;
    }
    versions[place] = version_of(owner);
  }
  return true;
}

constexpr int kDeepest = 64;  // Anything deeper, such as a cycle, is left to Python.

inline bool is_atom(PyObject* value) {
  return PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyUnicode_CheckExact(value) || value == Py_None ||
         PyBool_Check(value) || PyBytes_CheckExact(value);
}

// Whether it is numbers and text, in nothing but lists, tuples and dicts.
inline bool is_plain_data(PyObject* value, int depth = 0) {
  if (is_atom(value)) return true;
  if (depth == kDeepest) return false;
  if (PyDict_CheckExact(value)) {
    PyObject *key, *item;
    for (Py_ssize_t at = 0; PyDict_Next(value, &at, &key, &item);) {
      if (!is_atom(key) || !is_plain_data(item, depth + 1)) return false;
    }
    return true;
  }
  if (!PyList_CheckExact(value) && !PyTuple_CheckExact(value)) return false;
  for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(value); ++at) {
    if (!is_plain_data(PySequence_Fast_GET_ITEM(value, at), depth + 1)) return false;
  }
  return true;
}

}  // namespace prefetch
