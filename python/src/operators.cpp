// The operators over torch's tensors, without torch's headers or libraries: DLPack's exchange API
// describes a tensor and names the current stream, each in one C call.

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <stdexcept>

#include "bindings.h"
#include "gpu/keep_alive.h"
#include "ops/operator.h"

namespace kvferry::python {
namespace {

/// DLPackExchangeAPI, of DLPack 1.x.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeApi* older;
  void* unused[3];
  int (*describe)(void* tensor, nb::dlpack::dltensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** out);
};

/// Both objects belong to a module, and so outlive every call.
struct BoundOperator {
  const ops::Operator* entry;
  PyTypeObject* tensor_type;
  const ExchangeApi* api;
};

/// What one call keeps alive.
struct Held {
  /// A list's tensors, whatever another thread does to the list.
  std::vector<nb::object> lists;
  std::vector<gpu::OwnedMemory> on_host;
};

PyObject* argument_error = nullptr;

[[noreturn]] void refuse_type(const char* name, const char* wanted, nb::handle object) {
  PyErr_Clear();
  PyErr_Format(PyExc_TypeError, "%s must be %s, not %s", name, wanted,
               nb::inst_name(object).c_str());
  throw nb::python_error();
}

ops::Tensor read_tensor(const BoundOperator& op, const char* name, nb::handle object, Held& held) {
  if (PyObject_TypeCheck(object.ptr(), op.tensor_type) == 0) refuse_type(name, "a tensor", object);
  nb::dlpack::dltensor tensor;
  const bool described = op.api->describe(object.ptr(), &tensor) == 0;
  const int32_t kind = tensor.device.device_type;
  if (!described || (kind != nb::device::cpu::value && kind != nb::device::cuda::value)) {
    PyErr_Clear();
    throw std::invalid_argument(std::string(name) +
                                " must be a strided tensor on the CPU or on a CUDA GPU");
  }
  auto* data = static_cast<std::byte*>(tensor.data);
  if (data != nullptr) data += tensor.byte_offset;
  if (kind == nb::device::cpu::value) {
    held.on_host.push_back({data, std::make_shared<nb::object>(nb::borrow(object))});
  }
  return ops::Tensor::of(
      name, data,
      kind == nb::device::cuda::value ? Device::cuda(tensor.device.device_id) : Device::host(),
      {tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes}, tensor.ndim, tensor.shape,
      tensor.strides);
}

int64_t read_integer(const char* name, nb::handle object) {
  int overflow = 0;
  const int64_t value = PyLong_AsLongAndOverflow(object.ptr(), &overflow);
  if (overflow != 0) throw std::invalid_argument(std::string(name) + " exceeds 64 bits");
  if (value == -1 && PyErr_Occurred() != nullptr) refuse_type(name, "an integer", object);
  return value;
}

ops::Argument read_argument(const BoundOperator& op, const ops::Parameter& parameter,
                            nb::handle object, Held& held) {
  const char* const name = parameter.name.c_str();
  switch (parameter.kind) {
    case ops::Kind::kTensor: return read_tensor(op, name, object, held);
    case ops::Kind::kInteger: return read_integer(name, object);
    case ops::Kind::kBool: return read_integer(name, object) != 0;
    case ops::Kind::kFloat: {
      const double value = PyFloat_AsDouble(object.ptr());
      if (PyErr_Occurred() != nullptr) refuse_type(name, "a number", object);
      return value;
    }
    case ops::Kind::kString: {
      Py_ssize_t size = 0;
      const char* const text = PyUnicode_AsUTF8AndSize(object.ptr(), &size);
      if (text == nullptr) refuse_type(name, "a str", object);
      return std::string_view(text, size);
    }
    case ops::Kind::kTensorList: break;
  }
  if (!PyList_Check(object.ptr()) && !PyTuple_Check(object.ptr())) {
    refuse_type(name, "a list of tensors", object);
  }
  ops::TensorList tensors;
  for (const nb::handle item : held.lists.emplace_back(nb::tuple(object))) {
    tensors.push_back(read_tensor(op, name, item, held));
  }
  return tensors;
}

Device first_gpu(std::span<const ops::Argument> arguments) {
  for (const ops::Argument& argument : arguments) {
    const auto* tensor = std::get_if<ops::Tensor>(&argument);
    if (tensor != nullptr && tensor->device.is_cuda()) return tensor->device;
  }
  return Device::host();
}

/// Needs the GIL.
Stream stream_of(const BoundOperator& op, Device device) {
  void* stream = nullptr;
  if (op.api->current_stream(nb::device::cuda::value, device.cuda_index, &stream) != 0) {
    throw nb::python_error();
  }
  return static_cast<Stream>(stream);
}

void run(const BoundOperator& op, const nb::args& objects) {
  const std::span<const ops::Parameter> parameters = op.entry->parameters();
  if (objects.size() != parameters.size()) {
    throw nb::type_error(("the arguments must be those of " + op.entry->schema()).c_str());
  }
  Held held;
  std::vector<ops::Argument> arguments;
  arguments.reserve(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    arguments.push_back(read_argument(op, parameters[i], objects[i], held));
  }

  // Asked for ahead, so that the usual call waits for the GIL only once.
  const Device likely = first_gpu(arguments);
  Stream likely_stream = likely.is_cuda() ? stream_of(op, likely) : nullptr;
  const auto current_stream = [&](Device device) {
    if (device == likely) return likely_stream;
    const nb::gil_scoped_acquire acquired;
    return stream_of(op, device);
  };
  const std::vector<gpu::Executor> streams = [&] {
    const nb::gil_scoped_release released;
    return (*op.entry)(std::cref(current_stream), arguments);
  }();
  for (const gpu::Executor& used : streams) gpu::keep_until_passed(used, held.on_host);
}

void call(const BoundOperator& op, const nb::args& objects) {
  try {
    run(op, objects);
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(argument_error, error.what());
    throw nb::python_error();
  }
}

nb::list operators_for(const nb::type_object& tensor_type) {
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  const ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    api = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  while (api != nullptr && api->major_version != 1) api = api->older;
  if (api == nullptr || api->describe == nullptr) {
    throw nb::import_error("kvferry.ops needs torch 2.10 or later");
  }
  nb::list bound;
  for (const ops::Operator& entry : ops::operators()) {
    bound.append(BoundOperator{&entry, reinterpret_cast<PyTypeObject*>(tensor_type.ptr()), api});
  }
  return bound;
}

}  // namespace

void bind_operators(nb::module_& module) {
  const nb::tuple bases =
      nb::make_tuple(nb::handle(PyExc_ValueError), nb::handle(PyExc_RuntimeError));
  argument_error = PyErr_NewExceptionWithDoc(
      "kvferry.ops.ArgumentError",
      "A bad argument: a ValueError as elsewhere in kvferry, and a RuntimeError as upstream.",
      bases.ptr(), nullptr);
  if (argument_error == nullptr) throw nb::python_error();
  module.attr("ArgumentError") = nb::handle(argument_error);

  using Bound = const BoundOperator&;
  nb::class_<BoundOperator>(module, "Operator")
      .def("__call__", &call)
      .def_prop_ro("name", [](Bound op) { return op.entry->name(); })
      .def_prop_ro("schema", [](Bound op) { return op.entry->schema(); })
      .def_prop_ro("can_be_captured", [](Bound op) { return op.entry->can_be_captured(); });
  module.def("operators", &operators_for, nb::arg("tensor_type"));
}

}  // namespace kvferry::python
