#pragma once

#include <algorithm>
#include <span>

#include "base/require.h"
#include "base/text.h"
#include "kvferry/c.h"
#include "kvferry/kvferry.h"

// From what a caller in C passes to what the C++ API takes. All throw std::invalid_argument.

namespace kvferry::c {

/// A node's, in its caller's order.
using GroupNames = std::shared_ptr<const std::vector<std::string>>;
using Counts = std::map<std::string, int64_t>;

template <typename Value>
Value& given(Value* pointer, const char* name) {
  KVFERRY_REQUIRE(pointer != nullptr, "{} is NULL", name);
  return *pointer;
}

inline std::string_view given_text(const char* text, const char* name) {
  return &given(text, name);
}

template <typename Value>
std::span<const Value> given_list(const Value* first, size_t count, const char* name) {
  KVFERRY_REQUIRE(first != nullptr || count == 0, "{} is NULL", name);
  return {first, count};
}

/// Where a result goes. It is empty if the call fails.
template <typename Value>
Value& cleared(Value* result, const char* name) {
  return given(result, name) = Value{};
}

/// A struct as this version knows it. One of a later version may not use its further fields.
template <typename Struct>
Struct sized(const Struct* theirs) {
  if (theirs == nullptr) return {};
  constexpr size_t kMostBytes = 4096;
  KVFERRY_REQUIRE(theirs->size >= sizeof(Struct) && theirs->size <= kMostBytes,
                  "a struct's size is {}; set it to the struct's sizeof, here {}", theirs->size,
                  sizeof(Struct));
  const auto further =
      std::span(reinterpret_cast<const char*>(theirs), theirs->size).subspan(sizeof(Struct));
  KVFERRY_REQUIRE(std::ranges::count(further, 0) == std::ssize(further),
                  "a struct sets a field that this version of kvferry lacks");
  return *theirs;
}

/// Leaves the C++ default where C has a zero.
template <typename Field, typename Value>
void take(Field& field, Value value) {
  if (value != Value{}) field = Field(value);
}

inline void take(std::string& field, const char* text) {
  if (text != nullptr && *text != '\0') field = text;
}

inline void take(std::optional<std::string>& field, kvferry_bytes bytes) {
  const auto list =
      given_list(static_cast<const char*>(bytes.data), bytes.count, "a payload's data");
  if (bytes.data != nullptr) field.emplace(list.begin(), list.end());
}

inline std::optional<Seconds> timeout_of(double seconds) {
  return seconds == KVFERRY_FOREVER ? std::nullopt : std::optional(Seconds(seconds));
}

inline Slots slots_of(const kvferry_slots& slots) {
  const Slots ids =
      slots.are_int64
          ? Slots(given_list(static_cast<const int64_t*>(slots.ids), slots.count, "ids"))
          : Slots(given_list(static_cast<const int32_t*>(slots.ids), slots.count, "ids"));
  if (slots.are_pages) return Pages(ids, slots.num_tokens, slots.first_token);
  KVFERRY_REQUIRE(slots.num_tokens == 0 && slots.first_token == 0,
                  "num_tokens and first_token of slots need are_pages");
  return ids;
}

inline SlotGroups by_name(const GroupNames& names, const kvferry_slots* slots) {
  SlotGroups groups;
  for (size_t index = 0; const kvferry_slots& list : given_list(slots, names->size(), "slots"))
    groups[(*names)[index++]] = slots_of(list);
  return groups;
}

inline std::optional<TokenCounts> by_name(const GroupNames& names, const int64_t* counts) {
  if (counts == nullptr) return std::nullopt;
  Counts groups;
  for (size_t index = 0; index < names->size(); ++index) {
    if (counts[index] >= 0) groups[(*names)[index]] = counts[index];
  }
  return groups;
}

inline void fill(int64_t* counts, const GroupNames& names, const std::optional<Counts>& known) {
  given(counts, "counts");
  for (const std::string& name : *names) *counts++ = known ? known->at(name) : -1;
}

inline Part part_of(const kvferry_part& theirs) {
  Part part{.head_bytes = theirs.head_bytes,
            .total_heads = theirs.total_heads,
            .num_pages = theirs.num_pages};
  take(part.name, theirs.name);
  take(part.dtype, theirs.dtype);
  take(part.heads, theirs.heads);
  take(part.page_size, theirs.page_size);
  for (const kvferry_plane& plane : given_list(theirs.planes, theirs.num_planes, "planes")) {
    const Plane own{plane.base, plane.page_stride, plane.token_stride, plane.head_stride};
    const bool fresh = part.planes.emplace(plane.layer, own).second;
    KVFERRY_REQUIRE(fresh, "part {} has layer {} twice", quote(part.name), plane.layer);
  }
  const std::span scales = given_list(theirs.scales, theirs.num_scales, "scales");
  part.scales.assign(scales.begin(), scales.end());
  return part;
}

inline Options options_of(const kvferry_node_options& theirs) {
  Options options{.staging_bytes = theirs.staging_bytes,
                  .max_sms = theirs.max_sms,
                  .checksum = theirs.checksum,
                  .insecure = theirs.insecure,
                  .encrypt = !theirs.unencrypted,
                  .convert = theirs.convert};
  take(options.coordinator, theirs.coordinator);
  take(options.model, theirs.model);
  take(options.instance, theirs.instance);
  take(options.transport, theirs.transport);
  take(options.listen, theirs.listen);
  take(options.advertise, theirs.advertise);
  take(options.compression, theirs.compression);
  take(options.token, theirs.token);
  take(options.token_file, theirs.token_file);
  take(options.metrics, theirs.metrics);
  take(options.lease, theirs.lease_s);
  return options;
}

/// SendOptions or PublishOptions.
template <typename Own>
Own offering(const kvferry_send_options& theirs) {
  Own options{.stream = static_cast<Stream>(theirs.stream)};
  take(options.timeout, theirs.timeout_s);
  take(options.payload, theirs.payload);
  return options;
}

/// ReceiveOptions or FetchOptions.
template <typename Own>
Own reserving(const GroupNames& names, const kvferry_receive_options& theirs) {
  Own options{.skip_tokens = by_name(names, theirs.skip_tokens).value_or(Counts()),
              .stream = static_cast<Stream>(theirs.stream)};
  take(options.timeout, theirs.timeout_s);
  return options;
}

}  // namespace kvferry::c
