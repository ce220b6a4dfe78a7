// Each part of the C ABI adds its functions to the module.
#pragma once

#include <nanobind/nanobind.h>

namespace trueattn::python {

void bind_attention(nanobind::module_& module);
void bind_shortcut(nanobind::module_& module);
void bind_layers(nanobind::module_& module);

}  // namespace trueattn::python
