// trueattn._native. python/trueattn/_native.pyi documents its functions.
#include <dlfcn.h>
#include <nanobind/nanobind.h>

#include "bindings.h"
#include "call.h"

namespace trueattn::python {
namespace {

const char* describe_device(int32_t type, int32_t id) {
  const char* description = nullptr;
  raise_on_failure(trueattn_describe_device({type, id}, &description));
  return description;
}

nb::list cpu_instruction_sets() {
  nb::list names;
  for (int32_t index = 0; trueattn_cpu_instruction_set(index) != nullptr; ++index) {
    names.append(trueattn_cpu_instruction_set(index));
  }
  return names;
}

nb::dict call_counts() {
  nb::dict counts;
  uint64_t calls = 0;
  for (int32_t index = 0; const char* family = trueattn_call_count(index, &calls); ++index) {
    counts[family] = calls;
  }
  return counts;
}

void select_cpu_instruction_set(nb::handle name) {
  raise_on_failure(
      trueattn_select_cpu_instruction_set(name.is_none() ? nullptr : nb::str(name).c_str()));
}

nb::object library_path() {
  Dl_info library{};
  if (dladdr(reinterpret_cast<const void*>(&trueattn_version), &library) == 0) {
    nb::raise("the loader does not know the path of libtrueattn");
  }
  return nb::steal(PyUnicode_DecodeFSDefault(library.dli_fname));
}

void bind_base(nb::module_& module) {
  module.def("version", trueattn_version);
  module.def("library_path", library_path);
  module.def("describe_device", describe_device);
  module.def("call_counts", call_counts);
  module.def("cpu_instruction_sets", cpu_instruction_sets);
  module.def("select_cpu_instruction_set", select_cpu_instruction_set, nb::arg("name").none());
}

}  // namespace
}  // namespace trueattn::python

NB_MODULE(_native, module) {
  trueattn::python::bind_base(module);
  trueattn::python::bind_attention(module);
  trueattn::python::bind_shortcut(module);
  trueattn::python::bind_layers(module);
}
