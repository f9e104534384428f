// How news gets from the engine's threads to Python's, without the former ever taking the GIL.

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <limits>
#include <memory>
#include <mutex>
#include <system_error>
#include <utility>

#include "bindings.h"
#include "kvferry/log.h"
#include "kvferry/transfer.h"

namespace kvferry::python {
namespace {

using nb::literals::operator""_a;

/// A queue whose descriptor becomes readable when it stops being empty. Its reader reads the
/// descriptor first, and then takes. Safe to use from any thread.
template <typename Item>
class Inbox {
 public:
  explicit Inbox(size_t capacity = std::numeric_limits<size_t>::max())
      : capacity_(capacity), descriptor_(eventfd(0, EFD_CLOEXEC)) {
    if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  ~Inbox() { close(descriptor_); }
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;

  int descriptor() const { return descriptor_; }

  void put(Item item) {
    const std::lock_guard lock(mutex_);
    if (items_.size() == capacity_) {
      ++dropped_;
      return;
    }
    items_.push_back(std::move(item));
    // It could fail only by overflowing a 64-bit count.
    if (items_.size() == 1) static_cast<void>(eventfd_write(descriptor_, 1));
  }

  /// The items, and how many more found no room.
  std::tuple<std::vector<Item>, size_t> take() {
    const std::lock_guard lock(mutex_);
    return {std::exchange(items_, {}), std::exchange(dropped_, 0)};
  }

 private:
  const size_t capacity_;
  const int descriptor_;
  std::mutex mutex_;
  std::vector<Item> items_;
  size_t dropped_ = 0;
};

/// The keys of watched transfers that have ended. Those transfers share the inbox, so that none
/// writes to a descriptor that has been closed.
struct Ends {
  std::shared_ptr<Inbox<uint64_t>> inbox = std::make_shared<Inbox<uint64_t>>();
};

/// The level, the Unix time in seconds, and the text.
using Line = std::tuple<int, double, std::string>;
constexpr size_t kMaxWaitingLines = 10'000;

/// Never freed: engine threads may log while the process exits.
std::atomic<Inbox<Line>*> log_inbox = nullptr;

void put_line(LogLevel level, std::string_view text) {
  const Seconds now = std::chrono::system_clock::now().time_since_epoch();
  log_inbox.load()->put({static_cast<int>(level), now.count(), std::string(text)});
}

}  // namespace

void bind_inboxes(nb::module_& module) {
  nb::class_<Ends>(module, "Ends")
      .def(nb::init<>())
      .def("fileno", [](const Ends& self) { return self.inbox->descriptor(); })
      .def("take", [](const Ends& self) { return std::get<0>(self.inbox->take()); })
      .def(
          "watch",
          [](const Ends& self, const Transfer& transfer, uint64_t key) {
            transfer.on_end([inbox = self.inbox, key] { inbox->put(key); });
          },
          "transfer"_a, "key"_a);

  module.def(
      "open_log",
      [] {
        log_inbox = new Inbox<Line>(kMaxWaitingLines);
        return log_inbox.load()->descriptor();
      },
      "Makes this process's inbox for the log. It comes before the next two.");
  module.def(
      "redirect_log", [](int least) { set_log_sink(put_line, static_cast<LogLevel>(least)); },
      "least"_a);
  module.def("take_log", [] { return log_inbox.load()->take(); });
}

}  // namespace kvferry::python
