// prefetch._jpeg: Python's view of the window decoder.
#include <pybind11/pybind11.h>

#include <string_view>

#include "gil.h"
#include "jpeg.h"

namespace py = pybind11;
namespace jpeg = prefetch::jpeg;

namespace {

jpeg::Bytes bytes_of(std::string_view file) {
  return {reinterpret_cast<const uint8_t*>(file.data()), file.size()};
}

py::object probe(std::string_view file) {
  jpeg::Decoder decoder;
  if (!decoder.probe(bytes_of(file))) return py::none();
  return py::make_tuple(decoder.height(), decoder.width());
}

bool decode(std::string_view file, uint32_t top, uint32_t left, const py::buffer& out, bool blue_first) {
  py::buffer_info view = out.request(true);
  if (view.ndim != 3 || view.itemsize != 1 || view.shape[2] != 3 ||
      !PyBuffer_IsContiguous(view.view(), 'C')) {
    throw py::value_error("out must be a contiguous uint8 array of height x width x 3");
  }
  jpeg::Window window{top, left, static_cast<uint32_t>(view.shape[0]),
                      static_cast<uint32_t>(view.shape[1])};
  prefetch::WithoutGil released;
  return jpeg::Decoder().decode(bytes_of(file), window, static_cast<uint8_t*>(view.ptr), blue_first);
}

}  // namespace

PYBIND11_MODULE(_jpeg, module) {
  module.def("probe", &probe);
  module.def("decode", &decode, py::arg(), py::arg(), py::arg(), py::arg(), py::arg("blue_first") = false);
}
