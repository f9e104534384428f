#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "kvferry/device.h"

// `kvferry._native` mirrors the C++ API, and no engine thread touches a Python object. Defaults,
// conversions and lifetimes are the business of the Python classes around it.

namespace kvferry::python {

namespace nb = nanobind;

void bind_cache(nb::module_& module);
void bind_copy(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_inboxes(nb::module_& module);
void bind_operators(nb::module_& module);

/// The stream behind a handle from Python.
inline Stream to_stream(uintptr_t handle) {
  return reinterpret_cast<Stream>(handle);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace kvferry::python
