// prefetch._scan: Python's view of scan.h.
#include <pybind11/pybind11.h>

#include "scan.h"

namespace py = pybind11;
namespace scan = prefetch::scan;

namespace {

// Holds the file's buffer, which the scan points into.
struct HeldScan {
  py::buffer_info file;
  scan::Scan scan;
};

py::buffer_info bytes_of(const py::buffer& buffer, bool writable) {
  py::buffer_info view = buffer.request(writable);
  if (view.itemsize != 1 || !PyBuffer_IsContiguous(view.view(), 'C')) {
    throw py::value_error("expected contiguous bytes");
  }
  return view;
}

py::object read_scan(const py::buffer& file, uint32_t top, uint32_t left, uint32_t bottom, uint32_t right) {
  auto held = std::make_unique<HeldScan>();
  held->file = bytes_of(file, false);
  scan::Bytes bytes(static_cast<const char*>(held->file.ptr), static_cast<size_t>(held->file.size));
  if (!held->scan.read(bytes, {top, left, bottom, right})) return py::none();
  return py::cast(std::move(held));
}

void write_scan(const HeldScan& held, const py::buffer& out) {
  py::buffer_info view = bytes_of(out, true);
  if (static_cast<size_t>(view.size) != held.scan.size() || reinterpret_cast<uintptr_t>(view.ptr) % 4) {
    throw py::value_error("out must have the scan's size, and be aligned to four bytes");
  }
  held.scan.write(static_cast<uint32_t*>(view.ptr));
}

}  // namespace

PYBIND11_MODULE(_scan, module) {
  py::class_<HeldScan>(module, "Scan")
      .def_property_readonly("size", [](const HeldScan& held) { return held.scan.size(); })
      .def_property_readonly("lanes", [](const HeldScan& held) { return held.scan.lanes(); })
      .def_property_readonly("blocks", [](const HeldScan& held) { return held.scan.blocks(); })
      .def("repeats_for", [](const HeldScan& held, uint32_t lanes) { return held.scan.repeats_for(lanes); })
      .def("write", &write_scan);
  module.def("read", &read_scan);
}
