// prefetch._pixels: Python's view of the canvas. prefetch/_pixels.pyi has the signatures.
//
// It uses Python's own API, since that reads a View's nested tuples in one call and builds in half the time.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "pixels/canvas.h"

using namespace prefetch::pixels;

namespace {

struct PythonError {};  // One is already set.

template <class... Targets>
void parse(PyObject* arguments, const char* format, Targets*... targets) {
  if (!PyArg_ParseTuple(arguments, format, targets...)) throw PythonError{};
}

template <class Enum>
Enum member(double number, Enum last) {
  require(number >= 0 && number <= int(last), "no such kind of step");
  return Enum(int(number));
}

struct Buffer : Py_buffer {
  Buffer(PyObject* object, int flags) {
    if (PyObject_GetBuffer(object, this, flags) != 0) throw PythonError{};
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(this); }

  // In items. NumPy gives an axis of one item any stride.
  ptrdiff_t stride(int axis, ptrdiff_t if_single) const {
    return shape[axis] == 1 ? if_single : strides[axis] / itemsize;
  }
};

// Other threads run meanwhile, as they do beside Pillow. A canvas belongs to one thread.
struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

Colour colour_of(double red, double green, double blue) {
  auto level = [](double value) { return uint8_t(value > 0 ? std::min(value, 255.0) : 0); };
  return {level(red), level(green), level(blue)};
}

Axis axis_of(PyObject* tuple) {
  Axis a;
  parse(tuple, "iiiiiiiiidd", &a.start, &a.sign, &a.length, &a.resized, &a.low, &a.high, &a.origin, &a.step,
        &a.size, &a.box_start, &a.box_length);
  return a;
}

View view_of(PyObject* tuple) {
  PyObject *rows, *columns;
  int filter, down_first, padding, transposed;
  double red, green, blue;
  parse(tuple, "OOipi(ddd)p", &rows, &columns, &filter, &down_first, &padding, &red, &green, &blue, &transposed);
  return {axis_of(rows),
          axis_of(columns),
          member(filter, Filter::kBicubicTorch),
          down_first != 0,
          member(padding, Padding::kValue),
          colour_of(red, green, blue),
          transposed != 0};
}

void load(Canvas& canvas, PyObject* arguments) {
  PyObject *array, *tuple;
  int top, left;
  parse(arguments, "OiiO", &array, &top, &left, &tuple);
  Buffer in(array, PyBUF_STRIDES);
  require(in.ndim == 3 && in.itemsize == 1 && (in.shape[2] == 1 || in.shape[2] == 3) &&
              std::max(in.shape[0], in.shape[1]) <= INT32_MAX,
          "pixels must be a uint8 array of height x width x 1 or 3");
  Strided source{static_cast<const uint8_t*>(in.buf), int(in.shape[0]), int(in.shape[1]), int(in.shape[2]),
                 in.stride(0, 0), in.stride(1, 1), in.stride(2, 0)};
  View view = view_of(tuple);
  WithoutGil released;
  canvas.load(source, top, left, view);
}

void resample(Canvas& canvas, PyObject* arguments) {
  PyObject* tuple;
  parse(arguments, "O", &tuple);
  View view = view_of(tuple);
  WithoutGil released;
  canvas.resample(view);
}

void colour(Canvas& canvas, PyObject* arguments) {
  double change, amount, limit, arithmetic = int(Arithmetic::kPillow);
  parse(arguments, "ddd|d", &change, &amount, &limit, &arithmetic);
  require(!std::isnan(amount) && !std::isnan(limit), "a colour change needs numbers");
  WithoutGil released;
  canvas.colour(member(change, ColourChange::kSolarize), amount, limit, member(arithmetic, Arithmetic::kVersion2));
}

void tone(Canvas& canvas, PyObject* arguments) {
  double change, factor, arithmetic = int(Arithmetic::kPillow);
  int is_grey = 0;
  parse(arguments, "dd|dp", &change, &factor, &arithmetic, &is_grey);
  WithoutGil released;
  canvas.tone(member(change, ToneChange::kEqualize), factor, member(arithmetic, Arithmetic::kVersion2), is_grey != 0);
}

void lookup(Canvas& canvas, PyObject* arguments) {
  PyObject* array;
  parse(arguments, "O", &array);
  Buffer in(array, PyBUF_C_CONTIGUOUS);
  require(in.len == 256 || in.len == 768, "tables must be a uint8 array of 1 or 3 x 256");
  std::array<Table, 3> tables;
  for (int c = 0; c < 3; ++c) memcpy(tables[c].data(), static_cast<uint8_t*>(in.buf) + 256 * c % in.len, 256);
  WithoutGil released;
  canvas.lookup(tables);
}

void permute(Canvas& canvas, PyObject* arguments) {
  std::array<int, 3> sources;
  parse(arguments, "iii", &sources[0], &sources[1], &sources[2]);
  WithoutGil released;
  canvas.permute(sources);
}

void sharpen(Canvas& canvas, PyObject* arguments) {
  double factor;
  parse(arguments, "d", &factor);
  WithoutGil released;
  canvas.sharpen(factor);
}

void box_blur(Canvas& canvas, PyObject* arguments) {
  Box down, across;
  int passes;
  parse(arguments, "(iII)(iII)i", &down.radius, &down.inner, &down.outer, &across.radius, &across.inner,
        &across.outer, &passes);
  WithoutGil released;
  canvas.box_blur(down, across, passes);
}

void warp(Canvas& canvas, PyObject* arguments) {
  int height, width;
  double interpolation, red, green, blue;
  Matrix m;
  parse(arguments, "iid(ddd)(dddddddd)", &height, &width, &interpolation, &red, &green, &blue, &m[0], &m[1], &m[2],
        &m[3], &m[4], &m[5], &m[6], &m[7]);
  WithoutGil released;
  canvas.warp(height, width, member(interpolation, Interpolation::kBicubic), colour_of(red, green, blue), m);
}

template <class Value>
void store_as(const Canvas& canvas, const Buffer& levels, const Buffer& out) {
  canvas.store(static_cast<const Value*>(levels.buf),
               {static_cast<Value*>(out.buf), int(out.shape[0]), out.stride(0, 0), out.stride(1, 0), out.stride(2, 1)});
}

void store(Canvas& canvas, PyObject* arguments) {
  PyObject *table, *array;
  parse(arguments, "OO", &table, &array);
  Buffer levels(table, PyBUF_C_CONTIGUOUS), out(array, PyBUF_STRIDES | PyBUF_WRITABLE);
  require(out.ndim == 3 && (out.shape[0] == 1 || out.shape[0] == 3) && out.shape[1] == canvas.image().height &&
              out.shape[2] == canvas.image().width,
          "out must be an array of 1 or 3 x the image's height x its width");
  require(levels.len == 256 * out.shape[0] * out.itemsize, "levels must have 256 of out's values a channel");
  WithoutGil released;
  switch (out.itemsize) {
    case 1: return store_as<uint8_t>(canvas, levels, out);
    case 2: return store_as<uint16_t>(canvas, levels, out);
    case 4: return store_as<uint32_t>(canvas, levels, out);
    case 8: return store_as<uint64_t>(canvas, levels, out);
    default: require(false, "out's values must have 1, 2, 4 or 8 bytes");
  }
}

struct CanvasObject {
  PyObject_HEAD
  Canvas canvas;
};

template <void (*kMethod)(Canvas&, PyObject*)>
PyObject* method(PyObject* self, PyObject* arguments) {
  try {
    kMethod(reinterpret_cast<CanvasObject*>(self)->canvas, arguments);
    Py_RETURN_NONE;
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception&) {
    PyErr_NoMemory();
  }
  return nullptr;
}

PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject*) {
  int vectors = 1;
  if (!PyArg_ParseTuple(arguments, "|p", &vectors)) return nullptr;
  PyObject* self = type->tp_alloc(type, 0);
  if (self) new (&reinterpret_cast<CanvasObject*>(self)->canvas) Canvas(vectors != 0);
  return self;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  reinterpret_cast<CanvasObject*>(self)->canvas.~Canvas();
  type->tp_free(self);
  Py_DECREF(type);
}

#define METHOD(name) {#name, method<name>, METH_VARARGS, nullptr}
PyMethodDef methods[] = {METHOD(load),    METHOD(resample), METHOD(colour),   METHOD(tone), METHOD(lookup),
                         METHOD(permute), METHOD(sharpen),  METHOD(box_blur), METHOD(warp), METHOD(store),
                         {}};
PyType_Slot type_slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                            {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                            {Py_tp_methods, methods},
                            {}};
PyType_Spec type_spec = {"prefetch._pixels.Canvas", sizeof(CanvasObject), 0, Py_TPFLAGS_DEFAULT, type_slots};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_pixels", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__pixels() {
  PyObject* module = PyModule_Create(&definition);
  PyObject* type = module ? PyType_FromSpec(&type_spec) : nullptr;
  bool is_whole = type && PyModule_AddObjectRef(module, "Canvas", type) == 0 &&
                  PyModule_AddStringConstant(module, "VECTORS", has_avx2() ? "AVX2" : "plain") == 0;
  Py_XDECREF(type);
  if (!is_whole) Py_CLEAR(module);
  return module;
}
