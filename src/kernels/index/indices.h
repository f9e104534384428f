#pragma once

#include <cstdint>
#include <optional>

#include "gpu/device.h"
#include "kernels/index/routes.h"

// Work on indices alone.

namespace kvferry::kernels {

/// The first token whose route is out of range. The routes' arrays are on the host.
std::optional<int32_t> first_out_of_range(const Routes& routes, int64_t tokens);

/// Expands a page table: position `q < lengths[r]` of request `r` gets
/// `pages[page_starts[r] + q / page_size] * page_stride + q % page_size * token_stride`, wrapped to
/// the output's width, at `output_starts[r] + q`.
struct Expansion {
  Indices pages;
  Indices page_starts;
  Indices output_starts;
  Indices lengths;
  int64_t requests = 0;
  /// The length of `pages`.
  int64_t num_entries = 0;
  Divisor page_size;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  /// Contiguous.
  void* output = nullptr;
  int64_t output_size = 0;
  bool output_is_int64 = false;

  /// One request's share of the arrays.
  struct Request {
    int64_t first_entry;
    int64_t first_output;
    int64_t length;
  };

  KVFERRY_HOST_DEVICE Request operator[](int64_t request) const {
    return {page_starts[request], output_starts[request], lengths[request]};
  }

  KVFERRY_HOST_DEVICE bool out_of_range(const Request& request) const {
    if (request.length <= 0) return false;
    if (request.length > kMaxSlots || request.first_entry < 0 || request.first_output < 0) {
      return true;
    }
    const int64_t last_page = static_cast<uint32_t>(request.length - 1) / page_size;
    return request.first_entry >= num_entries - last_page ||
           request.first_output > output_size - request.length;
  }

  KVFERRY_HOST_DEVICE void write(const Request& request, uint32_t position) const {
    const auto page = static_cast<uint64_t>(pages[request.first_entry + position / page_size]);
    const uint64_t offset = page * static_cast<uint64_t>(page_stride) +
                            position % page_size * static_cast<uint64_t>(token_stride);
    const int64_t at = request.first_output + position;
    if (output_is_int64) {
      static_cast<uint64_t*>(output)[at] = offset;
    } else {
      static_cast<uint32_t*>(output)[at] = static_cast<uint32_t>(offset);
    }
  }
};

/// Leaves out each request that is out of range.
void run(const Expansion& expansion, const gpu::Executor& executor);

}  // namespace kvferry::kernels
