#include "bindings.h"

NB_MODULE(_native, module) {
  // Objects that a daemon thread or a forked child still holds at exit are no fault.
  nanobind::set_leak_warnings(false);
  module.attr("__version__") = KVFERRY_VERSION;
  kvferry::python::bind_cache(module);
  kvferry::python::bind_copy(module);
  kvferry::python::bind_engine(module);
  kvferry::python::bind_inboxes(module);
  kvferry::python::bind_operators(module);
}
