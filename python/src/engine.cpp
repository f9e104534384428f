#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <functional>
#include <list>
#include <optional>
#include <utility>

#include "bindings.h"
#include "kvferry/kvferry.h"
#include "slot_list.h"

// Calls that return at once keep the GIL: getting it back can take a whole switch interval.

namespace kvferry::python {
namespace {

using nb::literals::operator""_a;

/// Releases the GIL for its lifetime.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Before 3.14, an exiting interpreter unwinds a daemon thread that asks for the GIL, which
      // would abort the process from inside a destructor. Park the thread, as later versions do.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

using Blocking = nb::call_guard<WithoutGil>;

/// Calls `start` with one slot list, or with one per group if `slots` is a dict.
template <typename Start>
auto with_slots(nb::handle slots, const Start& start) {
  if (!nb::isinstance<nb::dict>(slots)) return start(SlotList(slots).slots());
  std::list<SlotList> lists;
  SlotGroups groups;
  for (const auto& [name, list] : nb::borrow<nb::dict>(slots)) {
    if (!nb::isinstance<nb::str>(name)) throw std::invalid_argument("group names must be strings");
    groups[nb::cast<std::string>(name)] = lists.emplace_back(list).slots();
  }
  return start(groups);
}

std::optional<std::string> from_bytes(const std::optional<nb::bytes>& bytes) {
  if (!bytes) return std::nullopt;
  return std::string(bytes->c_str(), bytes->size());
}

std::optional<Seconds> to_seconds(std::optional<double> seconds) {
  return seconds ? std::optional(Seconds(*seconds)) : std::nullopt;
}

/// False where `wait` ends in a TransferError, which Python makes from `error`.
template <typename Wait>
bool succeeds(const Wait& wait) {
  try {
    wait();
    return true;
  } catch (const TransferError&) {
    return false;
  }
}

void bind_transfer(nb::module_& module) {
  nb::class_<Transfer>(module, "Transfer")
      .def_prop_ro("request_id", &Transfer::request_id)
      .def_prop_ro("state", [](const Transfer& self) { return to_string(self.state()); })
      .def_prop_ro("error",
                   [](const Transfer& self) -> nb::object {
                     const std::optional<TransferError> error = self.error();
                     if (!error) return nb::none();
                     return nb::make_tuple(to_string(error->code()), error->what());
                   })
      .def_prop_ro("report",
                   [](const Transfer& self) {
                     const Report report = self.report();
                     return nb::make_tuple(report.path, report.payload_bytes, report.wire_bytes,
                                           report.seconds, report.peer, report.waiting_seconds,
                                           report.ended);
                   })
      .def(
          "wait",
          [](const Transfer& self, std::optional<double> timeout) {
            return succeeds([&] { self.wait(to_seconds(timeout)); });
          },
          "timeout"_a.none(), Blocking())
      .def("cancel", &Transfer::cancel, "wait"_a, Blocking())
      .def(
          "__eq__", [](const Transfer& a, const Transfer& b) { return a == b; }, nb::is_operator())
      .def("__hash__",
           [](const Transfer& self) { return std::hash<std::string>()(self.request_id()); });
}

void bind_outgoing(nb::module_& module) {
  nb::class_<Outgoing, Transfer>(module, "Outgoing")
      .def_prop_ro("skip_tokens", &Outgoing::skip_tokens)
      .def(
          "push",
          [](const Outgoing& self, nb::handle slots, int64_t first_token,
             std::optional<std::vector<int>> layers, std::optional<std::string> group,
             uintptr_t stream) {
            self.push(SlotList(slots).slots(), {.first_token = first_token,
                                                .layers = std::move(layers),
                                                .group = std::move(group),
                                                .stream = to_stream(stream)});
          },
          "slots"_a.none(), "first_token"_a, "layers"_a.none(), "group"_a.none(), "stream"_a)
      .def(
          "finish",
          [](const Outgoing& self, const std::optional<nb::bytes>& payload,
             std::optional<TokenCounts> num_tokens) {
            self.finish(FinishOptions{from_bytes(payload), std::move(num_tokens)});
          },
          "payload"_a.none(), "num_tokens"_a.none());
}

void bind_incoming(nb::module_& module) {
  nb::class_<Incoming, Transfer>(module, "Incoming")
      .def_prop_ro("num_tokens", &Incoming::num_tokens)
      .def_prop_ro("payload",
                   [](const Incoming& self) -> nb::object {
                     const std::optional<std::string> payload = self.payload();
                     if (!payload) return nb::none();
                     return nb::bytes(payload->data(), payload->size());
                   })
      .def(
          "wait_layer",
          [](const Incoming& self, int layer, std::optional<double> timeout) {
            return succeeds([&] { self.wait_layer(layer, to_seconds(timeout)); });
          },
          "layer"_a, "timeout"_a.none(), Blocking());
}

void make_options(Options* self, std::string coordinator, std::string model, std::string instance,
                  std::string transport, std::string listen, double lease, int64_t staging_bytes,
                  int max_sms, bool checksum, std::string compression, std::string token,
                  bool insecure, std::string metrics, std::string advertise, bool encrypt,
                  bool convert, std::string token_file) {
  new (self) Options{.coordinator = std::move(coordinator),
                     .model = std::move(model),
                     .instance = std::move(instance),
                     .transport = std::move(transport),
                     .listen = std::move(listen),
                     .lease = Seconds(lease),
                     .staging_bytes = staging_bytes,
                     .max_sms = max_sms,
                     .checksum = checksum,
                     .compression = std::move(compression),
                     .token = std::move(token),
                     .insecure = insecure,
                     .metrics = std::move(metrics),
                     .advertise = std::move(advertise),
                     .encrypt = encrypt,
                     .convert = convert,
                     .token_file = std::move(token_file)};
}

/// A Sender, a Receiver, or the two halves of a Node.
struct Halves {
  Halves(bool sends, bool receives, const CacheGroups& caches, const Options& options) {
    if (sends && receives) {
      const Node node(caches, options);
      sender.emplace(node);
      receiver.emplace(node);
    } else if (sends) {
      sender.emplace(caches, options);
    } else {
      receiver.emplace(caches, options);
    }
  }

  /// For the calls that both have.
  template <typename Call>
  auto either(const Call& call) {
    return sender ? call(*sender) : call(receiver.value());
  }

  std::optional<Sender> sender;
  std::optional<Receiver> receiver;
};

Outgoing start_send(Halves& self, std::string_view request_id, nb::handle slots, double timeout,
                    uintptr_t stream, const std::optional<nb::bytes>& payload) {
  const SendOptions options{
      .timeout = Seconds(timeout), .stream = to_stream(stream), .payload = from_bytes(payload)};
  return with_slots(
      slots, [&](const auto& s) { return self.sender.value().send(request_id, s, options); });
}

Outgoing start_publish(Halves& self, std::string_view id, nb::handle slots, double timeout,
                       uintptr_t stream, const std::optional<nb::bytes>& payload) {
  const PublishOptions options{Seconds(timeout), to_stream(stream), from_bytes(payload)};
  return with_slots(slots,
                    [&](const auto& s) { return self.sender.value().publish(id, s, options); });
}

Incoming start_fetch(Halves& self, std::string_view id, nb::handle slots, TokenCounts skip_tokens,
                     double timeout, uintptr_t stream) {
  const FetchOptions options{std::move(skip_tokens), Seconds(timeout), to_stream(stream)};
  return with_slots(slots,
                    [&](const auto& s) { return self.receiver.value().fetch(id, s, options); });
}

Outgoing start_open(Halves& self, std::string_view request_id,
                    std::optional<TokenCounts> num_tokens, double timeout,
                    const std::optional<nb::bytes>& payload, bool payload_later) {
  return self.sender.value().open(request_id, {.num_tokens = std::move(num_tokens),
                                               .timeout = Seconds(timeout),
                                               .payload = from_bytes(payload),
                                               .payload_later = payload_later});
}

Incoming start_receive(Halves& self, std::string_view request_id, nb::handle slots,
                       TokenCounts skip_tokens, double timeout, uintptr_t stream,
                       std::string sender, std::optional<TokenCounts> min_tokens) {
  const ReceiveOptions options{.skip_tokens = std::move(skip_tokens),
                               .timeout = Seconds(timeout),
                               .stream = to_stream(stream),
                               .sender = std::move(sender),
                               .min_tokens = std::move(min_tokens)};
  return with_slots(
      slots, [&](const auto& s) { return self.receiver.value().receive(request_id, s, options); });
}

void translate_timeout(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TimeoutError& error) {
    PyErr_SetString(PyExc_TimeoutError, error.what());
  }
}

}  // namespace

void bind_engine(nb::module_& module) {
  nb::register_exception_translator(&translate_timeout);
  bind_pages(module);
  bind_transfer(module);
  bind_outgoing(module);
  bind_incoming(module);

  nb::class_<Options>(module, "Options")
      .def("__init__", &make_options, "coordinator"_a, "model"_a, "instance"_a, "transport"_a,
           "listen"_a, "lease"_a, "staging_bytes"_a, "max_sms"_a, "checksum"_a, "compression"_a,
           "token"_a, "insecure"_a, "metrics"_a, "advertise"_a, "encrypt"_a, "convert"_a,
           "token_file"_a);

  nb::class_<Halves>(module, "Node")
      .def(nb::init<bool, bool, const CacheGroups&, const Options&>(), "sends"_a, "receives"_a,
           "caches"_a, "options"_a, Blocking())
      .def("send", &start_send, "request_id"_a, "slots"_a.none(), "timeout"_a, "stream"_a,
           "payload"_a.none())
      .def("open", &start_open, "request_id"_a, "num_tokens"_a.none(), "timeout"_a,
           "payload"_a.none(), "payload_later"_a)
      .def("receive", &start_receive, "request_id"_a, "slots"_a.none(), "skip_tokens"_a,
           "timeout"_a, "stream"_a, "sender"_a, "min_tokens"_a.none())
      .def("publish", &start_publish, "id"_a, "slots"_a.none(), "timeout"_a, "stream"_a,
           "payload"_a.none())
      .def("fetch", &start_fetch, "id"_a, "slots"_a.none(), "skip_tokens"_a, "timeout"_a,
           "stream"_a)
      .def("poll",
           [](Halves& self) {
             const auto outgoing = self.sender ? self.sender->poll() : std::vector<Outgoing>();
             return nb::make_tuple(outgoing,
                                   self.receiver ? self.receiver->poll() : std::vector<Incoming>());
           })
      .def(
          "cancel",
          [](Halves& self, std::string_view id) {
            self.either([&](auto& half) { half.cancel(id); });
          },
          "request_id"_a)
      .def(
          "extend",
          [](Halves& self, std::string_view id, double seconds) {
            self.either([&](auto& half) { half.extend(id, Seconds(seconds)); });
          },
          "request_id"_a, "seconds"_a)
      .def("descriptor",
           [](Halves& self) { return self.either([](auto& half) { return half.descriptor(); }); })
      .def(
          "drain",
          [](Halves& self, double timeout) {
            return self.either([&](auto& half) { return half.drain(Seconds(timeout)); });
          },
          "timeout"_a, Blocking())
      .def(
          "close", [](Halves& self) { self.either([](auto& half) { half.close(); }); }, Blocking())
      .def_prop_ro("still_lends_pools", [](const Halves& self) {
        return self.sender && self.sender->still_lends_pools();
      });

  nb::class_<Coordinator>(module, "Coordinator")
      .def(
          "__init__",
          [](Coordinator* self, std::string listen, std::string token, bool insecure,
             std::string metrics, std::string token_file) {
            new (self) Coordinator({std::move(listen), std::move(token), insecure,
                                    std::move(metrics), std::move(token_file)});
          },
          "listen"_a, "token"_a, "insecure"_a, "metrics"_a, "token_file"_a, Blocking())
      .def_prop_ro("address", &Coordinator::address)
      .def("close", &Coordinator::close, Blocking());

  module.def(
      "abandon", [](nb::handle object) { object.inc_ref(); }, "object"_a,
      "Keeps an object from ever being destroyed.");
}

}  // namespace kvferry::python
