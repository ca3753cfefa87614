// Two loops over Python's objects that would take ten times as long in Python. Both need the GIL.
#pragma once

#include <Python.h>

namespace prefetch {

// `places` is a flat tuple: a dict or a class, a name, and the value that the name had there, or else `missing`.
inline bool are_unchanged(PyObject* places, PyObject* missing) {
  for (Py_ssize_t at = 0; at + 2 < PyTuple_GET_SIZE(places); at += 3) {
    PyObject *owner = PyTuple_GET_ITEM(places, at), *name = PyTuple_GET_ITEM(places, at + 1);
    PyObject* value = PyType_Check(owner) ? _PyType_Lookup(reinterpret_cast<PyTypeObject*>(owner), name)
                                          : PyDict_GetItem(owner, name);
    if ((value ? value : missing) != PyTuple_GET_ITEM(places, at + 2)) return false;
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
