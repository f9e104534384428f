// kvferry/c.h, over the public C++ API alone.

#include <cxxabi.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <span>

#include "base/require.h"
#include "base/text.h"
#include "engine/c_arguments.h"
#include "kvferry/c.h"
#include "kvferry/kvferry.h"

namespace {

using namespace kvferry;     // NOLINT(google-build-using-namespace)
using namespace kvferry::c;  // NOLINT(google-build-using-namespace)

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
struct kvferry_cache {
  KvCache cache;
};

struct kvferry_coordinator {
  Coordinator coordinator;
};

struct kvferry_node {
  GroupNames groups;
  std::optional<Sender> sender;
  std::optional<Receiver> receiver;
};

struct kvferry_transfer {
  GroupNames groups;
  std::optional<Outgoing> outgoing;
  std::optional<Incoming> incoming;
  mutable std::mutex mutex;
  mutable std::optional<std::string> payload;  // once it has been asked for

  const Transfer& either() const {
    return outgoing ? static_cast<const Transfer&>(*outgoing) : *incoming;
  }
};
// NOLINTEND(readability-identifier-naming)

namespace {

static_assert(KVFERRY_CANCELLED == static_cast<int>(ErrorCode::kCancelled) &&
              KVFERRY_CORRUPT == static_cast<int>(ErrorCode::kCorrupt) &&
              KVFERRY_STATE_CANCELLED == static_cast<int>(State::kCancelled) &&
              KVFERRY_LOG_ERROR == static_cast<int>(LogLevel::kError));

/// Never within a character of UTF-8.
void cut_into(std::span<char> room, std::string_view text) {
  size_t bytes = std::min(text.size(), room.size() - 1);
  while (bytes > 0 && bytes < text.size() && (text[bytes] & 0xc0) == 0x80) --bytes;
  room[text.copy(room.data(), bytes)] = '\0';
}

template <typename Call>
kvferry_status guarded(kvferry_error* error, const Call& call) {
  const auto answer = [error](kvferry_status status, const char* message) {
    if (error != nullptr) cut_into(error->message, message);
    return status;
  };
  try {
    call();
    return answer(KVFERRY_OK, "");
  } catch (const TransferError& thrown) {
    return answer(static_cast<kvferry_status>(thrown.code()), thrown.what());
  } catch (const TimeoutError& thrown) {
    return answer(KVFERRY_STILL_PENDING, thrown.what());
  } catch (const std::logic_error& thrown) {
    return answer(KVFERRY_INVALID_ARGUMENT, thrown.what());
  } catch (const std::bad_alloc&) {
    return answer(KVFERRY_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& thrown) {
    return answer(KVFERRY_RUNTIME_ERROR, thrown.what());
  } catch (const abi::__forced_unwind&) {
    throw;  // pthread_cancel, which glibc aborts on if it is stopped
  } catch (...) {
    return answer(KVFERRY_RUNTIME_ERROR, "an unknown exception");
  }
}

// ---- Handles ----

Sender& sender_of(kvferry_node* node) {
  KVFERRY_REQUIRE(given(node, "node").sender, "this node only receives");
  return *node->sender;
}

Receiver& receiver_of(kvferry_node* node) {
  KVFERRY_REQUIRE(given(node, "node").receiver, "this node only sends");
  return *node->receiver;
}

/// For the calls that both halves have.
template <typename Call>
void on_either(kvferry_node* node, const Call& call) {
  given(node, "node").sender ? call(*node->sender) : call(*node->receiver);
}

const Outgoing& outgoing_of(const kvferry_transfer* transfer) {
  KVFERRY_REQUIRE(given(transfer, "transfer").outgoing, "this transfer is an incoming one");
  return *transfer->outgoing;
}

const Incoming& incoming_of(const kvferry_transfer* transfer) {
  KVFERRY_REQUIRE(given(transfer, "transfer").incoming, "this transfer is an outgoing one");
  return *transfer->incoming;
}

std::unique_ptr<kvferry_transfer> new_handle(kvferry_node* node) {
  auto handle = std::make_unique<kvferry_transfer>();
  handle->groups = given(node, "node").groups;
  return handle;
}

/// The handle is made first, so that no transfer starts without one.
template <typename Start>
kvferry_status start(kvferry_node* node, kvferry_transfer** transfer, kvferry_error* error,
                     const Start& call) {
  return guarded(error, [&] {
    kvferry_transfer*& result = cleared(transfer, "transfer");
    std::unique_ptr<kvferry_transfer> handle = new_handle(node);
    call(*handle);
    result = handle.release();
  });
}

}  // namespace

// ---- Errors and the log ----

const char* kvferry_version() { return KVFERRY_VERSION; }

const char* kvferry_status_name(kvferry_status status) {
  if (status >= KVFERRY_CANCELLED && status <= KVFERRY_CORRUPT)
    return to_string(static_cast<ErrorCode>(status))
        .data();  // NOLINT(*-stringview-data-usage): a literal
  switch (status) {
    case KVFERRY_OK: return "ok";
    case KVFERRY_STILL_PENDING: return "still_pending";
    case KVFERRY_INVALID_ARGUMENT: return "invalid_argument";
    case KVFERRY_OUT_OF_MEMORY: return "out_of_memory";
    case KVFERRY_RUNTIME_ERROR: return "runtime_error";
    default: return "unknown";
  }
}

kvferry_status kvferry_set_log_sink(kvferry_log_sink sink, void* context, kvferry_log_level least,
                                    kvferry_error* error) {
  return guarded(error, [&] {
    if (sink == nullptr) return set_log_sink({});
    KVFERRY_REQUIRE(least <= KVFERRY_LOG_ERROR, "{} is no log level", static_cast<int>(least));
    const auto relay = [sink, context](LogLevel level, std::string_view line) {
      sink(context, static_cast<kvferry_log_level>(level), std::string(line).c_str());
    };
    set_log_sink(relay, static_cast<LogLevel>(least));
  });
}

// ---- Caches and the coordinator ----

kvferry_status kvferry_cache_create(const kvferry_layout* layout, kvferry_cache** cache,
                                    kvferry_error* error) {
  struct Owner {
    kvferry_callback release = nullptr;
    void* context = nullptr;

    ~Owner() {
      if (release != nullptr) release(context);
    }
  };
  return guarded(error, [&] {
    kvferry_cache*& result = cleared(cache, "cache");
    const kvferry_layout theirs = sized(&given(layout, "layout"));
    KVFERRY_REQUIRE(theirs.on_gpu ? theirs.cuda_index >= 0 : theirs.cuda_index == 0,
                    "cuda_index is {}; it needs on_gpu, and cannot be negative", theirs.cuda_index);
    const auto owner = std::make_shared<Owner>();
    CacheLayout own{.device = theirs.on_gpu ? Device::cuda(theirs.cuda_index) : Device::host(),
                    .tp_rank = theirs.tp_rank,
                    .total_layers = theirs.total_layers,
                    .owner = owner,
                    .cp_rank = theirs.cp_rank};
    take(own.tp_size, theirs.tp_size);
    take(own.cp_size, theirs.cp_size);
    take(own.format, theirs.format);
    for (const kvferry_part& part : given_list(theirs.parts, theirs.num_parts, "parts"))
      own.parts.push_back(part_of(part));
    result = new kvferry_cache{KvCache(std::move(own))};
    owner->release = theirs.release;
    owner->context = theirs.release_context;
  });
}

void kvferry_cache_destroy(kvferry_cache* cache) { delete cache; }

kvferry_status kvferry_coordinator_create(const kvferry_coordinator_options* options,
                                          kvferry_coordinator** coordinator, kvferry_error* error) {
  return guarded(error, [&] {
    kvferry_coordinator*& result = cleared(coordinator, "coordinator");
    const kvferry_coordinator_options theirs = sized(options);
    CoordinatorOptions own{.insecure = theirs.insecure};
    take(own.listen, theirs.listen);
    take(own.token, theirs.token);
    take(own.token_file, theirs.token_file);
    take(own.metrics, theirs.metrics);
    result = new kvferry_coordinator{Coordinator(own)};
  });
}

const char* kvferry_coordinator_address(const kvferry_coordinator* coordinator) {
  return coordinator != nullptr ? coordinator->coordinator.address().c_str() : nullptr;
}

void kvferry_coordinator_destroy(kvferry_coordinator* coordinator) { delete coordinator; }

// ---- Nodes ----

kvferry_status kvferry_node_create(kvferry_role role, const kvferry_group* groups,
                                   size_t num_groups, const kvferry_node_options* options,
                                   kvferry_node** node, kvferry_error* error) {
  return guarded(error, [&] {
    kvferry_node*& result = cleared(node, "node");
    const Options own = options_of(sized(options));
    CacheGroups caches;
    const auto names = std::make_shared<std::vector<std::string>>();
    for (const kvferry_group& group : given_list(groups, num_groups, "groups")) {
      const std::string& name = names->emplace_back(group.name != nullptr ? group.name : "kv");
      const bool fresh = caches.emplace(name, given(group.cache, "a group's cache").cache).second;
      KVFERRY_REQUIRE(fresh, "two groups are named {}", quote(name));
    }
    auto made = std::make_unique<kvferry_node>(kvferry_node{names});
    if (role == KVFERRY_BOTH) {
      const Node both(caches, own);
      made->sender.emplace(both);
      made->receiver.emplace(both);
    } else if (role == KVFERRY_SENDER) {
      made->sender.emplace(caches, own);
    } else {
      KVFERRY_REQUIRE(role == KVFERRY_RECEIVER, "{} is no role", static_cast<int>(role));
      made->receiver.emplace(caches, own);
    }
    result = made.release();
  });
}

void kvferry_node_destroy(kvferry_node* node) { delete node; }

kvferry_status kvferry_node_poll(kvferry_node* node, kvferry_transfer*** ended, size_t* count,
                                 kvferry_error* error) {
  return guarded(error, [&] {
    kvferry_transfer**& list = cleared(ended, "ended");
    size_t& length = cleared(count, "count");
    std::vector<std::unique_ptr<kvferry_transfer>> handles;
    if (given(node, "node").sender) {
      for (const Outgoing& one : node->sender->poll())
        handles.emplace_back(new_handle(node))->outgoing = one;
    }
    if (node->receiver) {
      for (const Incoming& one : node->receiver->poll())
        handles.emplace_back(new_handle(node))->incoming = one;
    }
    if (!handles.empty()) list = new kvferry_transfer*[handles.size()];
    for (std::unique_ptr<kvferry_transfer>& handle : handles) list[length++] = handle.release();
  });
}

void kvferry_free(kvferry_transfer** ended) { delete[] ended; }

kvferry_status kvferry_node_descriptor(kvferry_node* node, int* descriptor, kvferry_error* error) {
  return guarded(error, [&] {
    given(descriptor, "descriptor") = -1;
    on_either(node, [&](auto& half) { *descriptor = half.descriptor(); });
  });
}

kvferry_status kvferry_node_cancel(kvferry_node* node, const char* request_id,
                                   kvferry_error* error) {
  return guarded(error, [&] {
    on_either(node, [&](auto& half) { half.cancel(given_text(request_id, "request_id")); });
  });
}

kvferry_status kvferry_node_extend(kvferry_node* node, const char* request_id, double seconds,
                                   kvferry_error* error) {
  return guarded(error, [&] {
    on_either(node, [&](auto& half) {
      half.extend(given_text(request_id, "request_id"), Seconds(seconds));
    });
  });
}

kvferry_status kvferry_node_drain(kvferry_node* node, double timeout_s, kvferry_error* error) {
  return guarded(error, [&] {
    on_either(node, [&](auto& half) {
      if (!half.drain(timeout_of(timeout_s).value_or(Seconds::max())))
        throw TimeoutError("some transfers are still pending");
    });
  });
}

kvferry_status kvferry_node_close(kvferry_node* node, double drain_s, kvferry_error* error) {
  return guarded(error, [&] {
    on_either(node, [&](auto& half) { half.close(timeout_of(drain_s).value_or(Seconds::max())); });
  });
}

// ---- Starting a transfer ----

kvferry_status kvferry_send(kvferry_node* node, const char* request_id, const kvferry_slots* slots,
                            const kvferry_send_options* options, kvferry_transfer** transfer,
                            kvferry_error* error) {
  return start(node, transfer, error, [&](kvferry_transfer& handle) {
    handle.outgoing =
        sender_of(node).send(given_text(request_id, "request_id"), by_name(handle.groups, slots),
                             offering<SendOptions>(sized(options)));
  });
}

kvferry_status kvferry_publish(kvferry_node* node, const char* id, const kvferry_slots* slots,
                               const kvferry_send_options* options, kvferry_transfer** transfer,
                               kvferry_error* error) {
  return start(node, transfer, error, [&](kvferry_transfer& handle) {
    handle.outgoing = sender_of(node).publish(given_text(id, "id"), by_name(handle.groups, slots),
                                              offering<PublishOptions>(sized(options)));
  });
}

kvferry_status kvferry_open(kvferry_node* node, const char* request_id,
                            const kvferry_open_options* options, kvferry_transfer** transfer,
                            kvferry_error* error) {
  return start(node, transfer, error, [&](kvferry_transfer& handle) {
    const kvferry_open_options theirs = sized(options);
    OpenOptions own{.num_tokens = by_name(handle.groups, theirs.num_tokens),
                    .payload_later = theirs.payload_later};
    take(own.timeout, theirs.timeout_s);
    take(own.payload, theirs.payload);
    handle.outgoing = sender_of(node).open(given_text(request_id, "request_id"), own);
  });
}

kvferry_status kvferry_receive(kvferry_node* node, const char* request_id,
                               const kvferry_slots* slots, const kvferry_receive_options* options,
                               kvferry_transfer** transfer, kvferry_error* error) {
  return start(node, transfer, error, [&](kvferry_transfer& handle) {
    const kvferry_receive_options theirs = sized(options);
    auto own = reserving<ReceiveOptions>(handle.groups, theirs);
    take(own.sender, theirs.sender);
    own.min_tokens = by_name(handle.groups, theirs.min_tokens);
    handle.incoming = receiver_of(node).receive(given_text(request_id, "request_id"),
                                                by_name(handle.groups, slots), own);
  });
}

kvferry_status kvferry_fetch(kvferry_node* node, const char* id, const kvferry_slots* slots,
                             const kvferry_receive_options* options, kvferry_transfer** transfer,
                             kvferry_error* error) {
  return start(node, transfer, error, [&](kvferry_transfer& handle) {
    const kvferry_receive_options theirs = sized(options);
    KVFERRY_REQUIRE(
        theirs.min_tokens == nullptr && (theirs.sender == nullptr || *theirs.sender == '\0'),
        "a fetch takes neither min_tokens nor sender");
    handle.incoming = receiver_of(node).fetch(given_text(id, "id"), by_name(handle.groups, slots),
                                              reserving<FetchOptions>(handle.groups, theirs));
  });
}

// ---- Transfers ----

void kvferry_transfer_destroy(kvferry_transfer* transfer) { delete transfer; }

const char* kvferry_transfer_request_id(const kvferry_transfer* transfer) {
  return transfer != nullptr ? transfer->either().request_id().c_str() : nullptr;
}

bool kvferry_transfer_is_outgoing(const kvferry_transfer* transfer) {
  return transfer != nullptr && transfer->outgoing;
}

kvferry_status kvferry_transfer_state(const kvferry_transfer* transfer, kvferry_state* state,
                                      kvferry_error* error) {
  return guarded(error, [&] {
    given(state, "state") =
        static_cast<kvferry_state>(given(transfer, "transfer").either().state());
  });
}

kvferry_status kvferry_transfer_report(const kvferry_transfer* transfer, kvferry_report* report,
                                       kvferry_error* error) {
  return guarded(error, [&] {
    KVFERRY_REQUIRE(given(report, "report").size >= sizeof *report,
                    "the report's size is {}; set it to the struct's sizeof, here {}", report->size,
                    sizeof *report);
    const Report own = given(transfer, "transfer").either().report();
    *report = {report->size, own.payload_bytes,   own.wire_bytes,
               own.seconds,  own.waiting_seconds, own.ended};
    cut_into(report->path, own.path);
    cut_into(report->peer, own.peer);
  });
}

kvferry_status kvferry_transfer_wait(const kvferry_transfer* transfer, double timeout_s,
                                     kvferry_error* error) {
  return guarded(error, [&] { given(transfer, "transfer").either().wait(timeout_of(timeout_s)); });
}

kvferry_status kvferry_transfer_cancel(const kvferry_transfer* transfer, bool wait,
                                       kvferry_error* error) {
  return guarded(error, [&] { given(transfer, "transfer").either().cancel(wait); });
}

kvferry_status kvferry_transfer_on_end(const kvferry_transfer* transfer, kvferry_callback callback,
                                       void* context, kvferry_error* error) {
  return guarded(error, [&] {
    KVFERRY_REQUIRE(callback != nullptr, "callback is NULL");
    // A copy, since the callback may destroy the handle.
    const Transfer own = given(transfer, "transfer").either();
    own.on_end([callback, context] { callback(context); });
  });
}

kvferry_status kvferry_transfer_push(const kvferry_transfer* transfer, const kvferry_slots* slots,
                                     const kvferry_push_options* options, kvferry_error* error) {
  return guarded(error, [&] {
    const Outgoing& outgoing = outgoing_of(transfer);
    const kvferry_push_options theirs = sized(options);
    KVFERRY_REQUIRE(theirs.group < transfer->groups->size(), "group is {}, but this node has {}",
                    theirs.group, transfer->groups->size());
    PushOptions own{.first_token = theirs.first_token,
                    .group = (*transfer->groups)[theirs.group],
                    .stream = static_cast<Stream>(theirs.stream)};
    const std::span layers = given_list(theirs.layers, theirs.num_layers, "layers");
    if (theirs.layers != nullptr) own.layers.emplace(layers.begin(), layers.end());
    outgoing.push(slots_of(given(slots, "slots")), own);
  });
}

kvferry_status kvferry_transfer_finish(const kvferry_transfer* transfer,
                                       const kvferry_finish_options* options,
                                       kvferry_error* error) {
  return guarded(error, [&] {
    const Outgoing& outgoing = outgoing_of(transfer);
    const kvferry_finish_options theirs = sized(options);
    FinishOptions own{.num_tokens = by_name(transfer->groups, theirs.num_tokens)};
    take(own.payload, theirs.payload);
    outgoing.finish(own);
  });
}

kvferry_status kvferry_transfer_skip_tokens(const kvferry_transfer* transfer, int64_t* counts,
                                            kvferry_error* error) {
  return guarded(error, [&] {
    const std::optional<Counts> known = outgoing_of(transfer).skip_tokens();
    fill(counts, transfer->groups, known);
  });
}

kvferry_status kvferry_transfer_wait_layer(const kvferry_transfer* transfer, int32_t layer,
                                           double timeout_s, kvferry_error* error) {
  return guarded(error, [&] { incoming_of(transfer).wait_layer(layer, timeout_of(timeout_s)); });
}

kvferry_status kvferry_transfer_payload(const kvferry_transfer* transfer, kvferry_bytes* payload,
                                        kvferry_error* error) {
  return guarded(error, [&] {
    kvferry_bytes& result = cleared(payload, "payload");
    const Incoming& incoming = incoming_of(transfer);
    const std::lock_guard lock(transfer->mutex);
    if (!transfer->payload) transfer->payload = incoming.payload();
    if (transfer->payload) result = {transfer->payload->data(), transfer->payload->size()};
  });
}

kvferry_status kvferry_transfer_num_tokens(const kvferry_transfer* transfer, int64_t* counts,
                                           kvferry_error* error) {
  return guarded(error, [&] {
    const std::optional<Counts> known = incoming_of(transfer).num_tokens();
    fill(counts, transfer->groups, known);
  });
}
