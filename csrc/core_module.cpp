// prefetch._core: Python's view of the headers below, and the workers' watchdog.
#include <linux/memfd.h>
#include <pybind11/pybind11.h>
#include <sys/syscall.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <thread>

#include "fetcher.h"
#include "gil.h"
#include "objects.h"
#include "opens.h"
#include "permutation.h"
#include "ring.h"
#include "seal.h"

namespace py = pybind11;
using prefetch::Fetcher;
using prefetch::Mapping;
using prefetch::Ring;

namespace {

// kill(pid, 0) alone would take a dead process that nobody has reaped for a live one.
bool is_running(pid_t pid) {
  if (kill(pid, 0) != 0 && errno == ESRCH) return false;
  char text[128] = {};
  snprintf(text, sizeof text, "/proc/%d/stat", pid);
  FILE* file = fopen(text, "re");
  if (!file) return true;
  text[fread(text, 1, sizeof text - 1, file)] = '\0';
  fclose(file);
  const char* name_end = strrchr(text, ')');
  return !name_end || name_end[1] == '\0' || name_end[2] != 'Z';
}

// A native thread needs no GIL, so it also ends a worker that is stuck in C code.
// PR_SET_PDEATHSIG would fire when the parent's thread ends, and never under a fork server.
void exit_with(pid_t owner) {
  std::thread([owner] {
    while (is_running(owner)) std::this_thread::sleep_for(std::chrono::milliseconds(250));
    _exit(1);
  }).detach();
}

// Conda's Python and compilers are built for a C library too old to have memfd_create.
int memory_file(const char* name) {
  long fd = syscall(SYS_memfd_create, name, MFD_CLOEXEC);
  if (fd < 0) throw std::system_error(errno, std::generic_category(), "memfd_create");
  return static_cast<int>(fd);
}

void permute(const py::buffer& positions, uint64_t size, uint64_t key) {
  py::buffer_info view = positions.request(true);
  if (view.ndim != 1 || view.itemsize != 8 || (view.size > 1 && view.strides[0] != 8)) {
    throw py::value_error("positions must be a contiguous int64 array");
  }
  auto* values = static_cast<int64_t*>(view.ptr);
  for (py::ssize_t i = 0; i < view.size; ++i) {
    if (static_cast<uint64_t>(values[i]) >= size) throw py::index_error("position out of range");
  }
  prefetch::Permutation(size, key).apply(values, static_cast<size_t>(view.size));
}

// A contiguous buffer, as rows of one size. pybind11's own view would cost more than a record's checksum.
struct Rows : Py_buffer {
  Rows(py::handle owner, size_t count) {
    if (count == 0) throw py::value_error("there must be a row");
    if (PyObject_GetBuffer(owner.ptr(), this, PyBUF_SIMPLE) != 0) throw py::error_already_set();
    data = static_cast<const uint8_t*>(buf);
    size = static_cast<size_t>(len) / count;
    is_even = size * count == static_cast<size_t>(len);
  }
  Rows(const Rows&) = delete;
  ~Rows() { PyBuffer_Release(this); }

  const uint8_t* data;
  size_t size;
  bool is_even;
};

py::bytes sealed(py::handle buffer, size_t count, int64_t seed) {
  Rows rows(buffer, count);
  if (!rows.is_even) throw py::value_error("the rows must be of one size");
  py::bytes out(nullptr, count * (rows.size + prefetch::kSealBytes));
  prefetch::seal(rows.data, count, rows.size, seed, reinterpret_cast<uint8_t*>(PyBytes_AS_STRING(out.ptr())));
  return out;
}

bool is_sealed(py::handle buffer, size_t count, int64_t seed) {
  Rows rows(buffer, count);
  return rows.is_even && rows.size >= prefetch::kSealBytes &&
         prefetch::are_sealed(rows.data, count, rows.size - prefetch::kSealBytes, seed);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  using WithoutGil = py::call_guard<prefetch::WithoutGil>;

  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const std::system_error& cause) {
      PyErr_SetObject(PyExc_OSError, py::make_tuple(cause.code().value(), cause.what()).ptr());
    }
  });

  py::class_<Mapping>(module, "Mapping", py::buffer_protocol())
      .def(py::init<int, uint64_t, size_t>())
      .def("lock", &Mapping::lock, WithoutGil())
      .def("unlock", &Mapping::unlock, WithoutGil())
      .def("discard", &Mapping::discard, WithoutGil())
      .def("__len__", &Mapping::size)
      .def_buffer([](Mapping& self) {
        return py::buffer_info(static_cast<uint8_t*>(self.data()),
                               static_cast<py::ssize_t>(self.size()));
      });

  py::class_<Ring>(module, "Ring")
      .def(py::init<int, uint32_t>())
      .def("claim", &Ring::claim, WithoutGil())
      .def("publish", &Ring::publish)
      .def("abandon", &Ring::abandon)
      .def("set_progress", &Ring::set_progress)
      .def("progress", &Ring::progress)
      .def("holds", &Ring::holds)
      .def("take", &Ring::take)
      .def("release", &Ring::release)
      .def("raise_floor", &Ring::raise_floor)
      .def("floor", &Ring::floor)
      .def("published", &Ring::published)
      .def("wait", &Ring::wait, WithoutGil());

  py::class_<Fetcher>(module, "Fetcher")
      .def(py::init<int, uint64_t, uint64_t>())
      .def("ask",
           [](Fetcher& self, uint64_t sample, const py::list& pairs) {
             std::vector<Fetcher::File> files;
             for (py::handle pair : pairs) {
               auto [path, is_read] = pair.cast<std::pair<std::string, bool>>();
               files.push_back({std::move(path), is_read});
             }
             self.ask(sample, std::move(files));
           })
      .def("reach", &Fetcher::reach)
      .def("counts", [](const Fetcher& self) {
        Fetcher::Counts counts = self.counts();
        return py::make_tuple(counts.files, counts.bytes, counts.waited);
      });

  module.def("note_opens_in",
             [](py::handle list) { prefetch::opens::note_in(PyList_Check(list.ptr()) ? list.ptr() : nullptr); });
  module.def("note_open", [](py::handle path) { prefetch::opens::note(path.ptr()); });
  module.def("are_unchanged", [](const py::tuple& places, const py::bytearray& versions, py::handle missing) {
    if (versions.size() < 4 * places.size()) throw py::value_error("versions must have 8 bytes for each owner");
    auto* numbers = reinterpret_cast<uint64_t*>(PyByteArray_AS_STRING(versions.ptr()));
    return prefetch::are_unchanged(places.ptr(), numbers, missing.ptr());
  });
  module.def("is_plain_data", [](py::handle value) { return prefetch::is_plain_data(value.ptr()); });
  module.def("exit_with", &exit_with);
  module.def("memory_file", &memory_file);
  module.def("permute", &permute);
  module.def("sealed", &sealed);
  module.def("is_sealed", &is_sealed);
}
