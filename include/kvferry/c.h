#ifndef KVFERRY_C_H
#define KVFERRY_C_H

/// The API in C99, for C and for the foreign-function interfaces of other languages. Each call does
/// what its namesake in the C++ headers does, which say more.
///
/// - A call that can fail returns a status, and fills `error` unless that is NULL. It keeps nothing
///   per thread, and no exception leaves it.
/// - Calls copy their arguments. Strings end in NUL; in a struct, NULL stands for an empty one.
/// - In options, zero is every field's default, and NULL stands for all defaults. A struct that
///   begins with `size` needs its own `sizeof` there, so that it can gain fields.
/// - Any thread may use a handle. Destroy each once, in any order; NULL is ignored.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kvferry/export.h"

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size): this is C.

typedef struct kvferry_cache kvferry_cache;
typedef struct kvferry_coordinator kvferry_coordinator;
typedef struct kvferry_node kvferry_node;
typedef struct kvferry_transfer kvferry_transfer;

// ---- Errors and the log ----

typedef enum kvferry_status {
  KVFERRY_OK = 0,

  // How a transfer has ended, as in error.h.
  KVFERRY_CANCELLED = 1,
  KVFERRY_TIMEOUT = 2,
  KVFERRY_MISMATCH = 3,
  KVFERRY_MISSING = 4,
  KVFERRY_DUPLICATE = 5,
  KVFERRY_PEER_LOST = 6,
  KVFERRY_UNREACHABLE = 7,
  KVFERRY_REFUSED = 8,
  KVFERRY_TRANSPORT = 9,
  KVFERRY_PROTOCOL = 10,
  KVFERRY_CORRUPT = 11,

  /// A wait has run out of time. The transfer goes on, and its slots are still claimed.
  KVFERRY_STILL_PENDING = 100,
  /// Misuse. Nothing has changed.
  KVFERRY_INVALID_ARGUMENT = 101,
  KVFERRY_OUT_OF_MEMORY = 102,
  /// The machine has refused something, such as a port or a transport.
  KVFERRY_RUNTIME_ERROR = 103
} kvferry_status;

typedef struct kvferry_error {
  /// The cause, in UTF-8, cut to fit.
  char message[1024];
} kvferry_error;

/// Such as "0.2.0".
KVFERRY_API const char* kvferry_version(void);
/// Such as "peer_lost".
KVFERRY_API const char* kvferry_status_name(kvferry_status status);

typedef enum kvferry_log_level {
  KVFERRY_LOG_DEBUG,
  KVFERRY_LOG_INFO,
  KVFERRY_LOG_WARN,
  KVFERRY_LOG_ERROR
} kvferry_log_level;

/// It must neither wait nor call kvferry. `line` lasts until it returns.
typedef void (*kvferry_log_sink)(void* context, kvferry_log_level level, const char* line);

/// With a NULL sink, lines go to standard error again. The sink before is no longer running.
KVFERRY_API kvferry_status kvferry_set_log_sink(kvferry_log_sink sink, void* context,
                                                kvferry_log_level least, kvferry_error* error);

// ---- Caches ----

typedef void (*kvferry_callback)(void* context);

/// One part of one layer. Strides are in bytes.
typedef struct kvferry_plane {
  /// Its global number.
  int32_t layer;
  void* base;
  int64_t page_stride;
  int64_t token_stride;
  int64_t head_stride;
} kvferry_plane;

typedef struct kvferry_part {
  const char* name;
  const char* dtype;
  int64_t head_bytes;
  int32_t heads;
  int32_t total_heads;
  int64_t page_size;
  int64_t num_pages;
  const kvferry_plane* planes;
  size_t num_planes;
  /// None, one for all planes, or one for each in the order of their layers.
  const float* scales;
  size_t num_scales;
} kvferry_part;

typedef struct kvferry_layout {
  size_t size;
  const kvferry_part* parts;
  size_t num_parts;
  bool on_gpu;
  int32_t cuda_index;
  int32_t tp_rank;
  int32_t tp_size;
  int32_t cp_rank;
  int32_t cp_size;
  int32_t total_layers;
  const char* format;
  /// Called once, on any thread, when nothing can touch the pool any more: the cache and its nodes
  /// and transfers are all destroyed. Not if the cache could not be made, and never for a GPU pool
  /// that a frozen receiver still maps.
  kvferry_callback release;
  void* release_context;
} kvferry_layout;

KVFERRY_API kvferry_status kvferry_cache_create(const kvferry_layout* layout, kvferry_cache** cache,
                                                kvferry_error* error);
KVFERRY_API void kvferry_cache_destroy(kvferry_cache* cache);

// ---- The coordinator ----

typedef struct kvferry_coordinator_options {
  size_t size;
  const char* listen;
  const char* token;
  const char* token_file;
  const char* metrics;
  bool insecure;
} kvferry_coordinator_options;

KVFERRY_API kvferry_status kvferry_coordinator_create(const kvferry_coordinator_options* options,
                                                      kvferry_coordinator** coordinator,
                                                      kvferry_error* error);
/// It lasts as long as the coordinator.
KVFERRY_API const char* kvferry_coordinator_address(const kvferry_coordinator* coordinator);
KVFERRY_API void kvferry_coordinator_destroy(kvferry_coordinator* coordinator);

// ---- Nodes ----

typedef enum kvferry_role {
  KVFERRY_SENDER = 1,
  KVFERRY_RECEIVER = 2,
  KVFERRY_BOTH = 3
} kvferry_role;

/// Every array "by group" below has one entry for each of a node's groups, in the order in which
/// they were given to it.
typedef struct kvferry_group {
  /// NULL is "kv", the name of a lone cache.
  const char* name;
  const kvferry_cache* cache;
} kvferry_group;

typedef struct kvferry_node_options {
  size_t size;
  const char* coordinator;
  const char* model;
  const char* instance;
  const char* transport;
  const char* listen;
  const char* advertise;
  const char* compression;
  const char* token;
  const char* token_file;
  const char* metrics;
  double lease_s;
  int64_t staging_bytes;
  int32_t max_sms;
  bool checksum;
  bool convert;
  bool insecure;
  /// The opposite of `encrypt`.
  bool unencrypted;
} kvferry_node_options;

KVFERRY_API kvferry_status kvferry_node_create(kvferry_role role, const kvferry_group* groups,
                                               size_t num_groups,
                                               const kvferry_node_options* options,
                                               kvferry_node** node, kvferry_error* error);
/// The node closes once its transfers have been destroyed too.
KVFERRY_API void kvferry_node_destroy(kvferry_node* node);

/// Gives new handles to the transfers that have ended, and that no wait or poll has reported.
/// Destroy each, and give the array, which is NULL if there are none, to `kvferry_free`.
KVFERRY_API kvferry_status kvferry_node_poll(kvferry_node* node, kvferry_transfer*** ended,
                                             size_t* count, kvferry_error* error);
KVFERRY_API void kvferry_free(kvferry_transfer** ended);
/// It is readable while a poll has something to give. Neither read nor close it.
KVFERRY_API kvferry_status kvferry_node_descriptor(kvferry_node* node, int* descriptor,
                                                   kvferry_error* error);

KVFERRY_API kvferry_status kvferry_node_cancel(kvferry_node* node, const char* request_id,
                                               kvferry_error* error);
KVFERRY_API kvferry_status kvferry_node_extend(kvferry_node* node, const char* request_id,
                                               double seconds, kvferry_error* error);
/// KVFERRY_STILL_PENDING if some transfer outlasts the timeout.
KVFERRY_API kvferry_status kvferry_node_drain(kvferry_node* node, double timeout_s,
                                              kvferry_error* error);
KVFERRY_API kvferry_status kvferry_node_close(kvferry_node* node, double drain_s,
                                              kvferry_error* error);

// ---- Starting a transfer ----

typedef struct kvferry_slots {
  /// A slot for each token, or with `are_pages` a block table.
  const void* ids;
  size_t count;
  /// If not, they are int32.
  bool are_int64;
  bool are_pages;
  /// With `are_pages`: so many tokens from `first_token` on, of a sequence that fills those pages.
  int64_t num_tokens;
  int64_t first_token;
} kvferry_slots;

typedef struct kvferry_bytes {
  /// NULL is no payload, which differs from an empty one.
  const void* data;
  size_t count;
} kvferry_bytes;

/// For send and publish.
typedef struct kvferry_send_options {
  size_t size;
  double timeout_s;
  /// A cudaStream_t.
  void* stream;
  kvferry_bytes payload;
} kvferry_send_options;

typedef struct kvferry_open_options {
  size_t size;
  double timeout_s;
  /// By group. A negative count, as in every such array, leaves its group out.
  const int64_t* num_tokens;
  kvferry_bytes payload;
  bool payload_later;
} kvferry_open_options;

/// For receive and fetch. A fetch takes neither of the last two.
typedef struct kvferry_receive_options {
  size_t size;
  double timeout_s;
  void* stream;
  /// By group.
  const int64_t* skip_tokens;
  const int64_t* min_tokens;
  const char* sender;
} kvferry_receive_options;

// `slots` is by group.
KVFERRY_API kvferry_status kvferry_send(kvferry_node* node, const char* request_id,
                                        const kvferry_slots* slots,
                                        const kvferry_send_options* options,
                                        kvferry_transfer** transfer, kvferry_error* error);
KVFERRY_API kvferry_status kvferry_publish(kvferry_node* node, const char* id,
                                           const kvferry_slots* slots,
                                           const kvferry_send_options* options,
                                           kvferry_transfer** transfer, kvferry_error* error);
KVFERRY_API kvferry_status kvferry_open(kvferry_node* node, const char* request_id,
                                        const kvferry_open_options* options,
                                        kvferry_transfer** transfer, kvferry_error* error);
KVFERRY_API kvferry_status kvferry_receive(kvferry_node* node, const char* request_id,
                                           const kvferry_slots* slots,
                                           const kvferry_receive_options* options,
                                           kvferry_transfer** transfer, kvferry_error* error);
KVFERRY_API kvferry_status kvferry_fetch(kvferry_node* node, const char* id,
                                         const kvferry_slots* slots,
                                         const kvferry_receive_options* options,
                                         kvferry_transfer** transfer, kvferry_error* error);

// ---- Transfers ----

typedef enum kvferry_state {
  KVFERRY_STATE_PENDING,
  KVFERRY_STATE_DONE,
  KVFERRY_STATE_FAILED,
  KVFERRY_STATE_CANCELLED
} kvferry_state;

typedef struct kvferry_report {
  size_t size;
  int64_t payload_bytes;
  int64_t wire_bytes;
  double seconds;
  double waiting_seconds;
  bool ended;
  /// Cut to fit.
  char path[256];
  char peer[1025];
} kvferry_report;

/// As the timeout of a wait or a drain.
#define KVFERRY_FOREVER (-1.0)

/// Cancels nothing.
KVFERRY_API void kvferry_transfer_destroy(kvferry_transfer* transfer);
/// It lasts as long as the handle.
KVFERRY_API const char* kvferry_transfer_request_id(const kvferry_transfer* transfer);
KVFERRY_API bool kvferry_transfer_is_outgoing(const kvferry_transfer* transfer);
KVFERRY_API kvferry_status kvferry_transfer_state(const kvferry_transfer* transfer,
                                                  kvferry_state* state, kvferry_error* error);
/// The caller sets the report's `size`.
KVFERRY_API kvferry_status kvferry_transfer_report(const kvferry_transfer* transfer,
                                                   kvferry_report* report, kvferry_error* error);

/// KVFERRY_OK if it is done, KVFERRY_STILL_PENDING, or else how it has ended. With a timeout of 0,
/// this is how to read a transfer's error.
KVFERRY_API kvferry_status kvferry_transfer_wait(const kvferry_transfer* transfer, double timeout_s,
                                                 kvferry_error* error);
KVFERRY_API kvferry_status kvferry_transfer_cancel(const kvferry_transfer* transfer, bool wait,
                                                   kvferry_error* error);
/// Calls back once when it has ended: before returning if it has already, and otherwise on the
/// node's thread, where a call that would wait is refused. The handle need not last until then,
/// but `context` must: a wait on another thread may return before the callback has run.
KVFERRY_API kvferry_status kvferry_transfer_on_end(const kvferry_transfer* transfer,
                                                   kvferry_callback callback, void* context,
                                                   kvferry_error* error);

// ---- Outgoing transfers ----

typedef struct kvferry_push_options {
  size_t size;
  /// The position in the request of the first token.
  int64_t first_token;
  /// NULL is all of the group's.
  const int32_t* layers;
  size_t num_layers;
  /// Its position among the node's.
  size_t group;
  void* stream;
} kvferry_push_options;

typedef struct kvferry_finish_options {
  size_t size;
  kvferry_bytes payload;
  /// By group.
  const int64_t* num_tokens;
} kvferry_finish_options;

KVFERRY_API kvferry_status kvferry_transfer_push(const kvferry_transfer* transfer,
                                                 const kvferry_slots* slots,
                                                 const kvferry_push_options* options,
                                                 kvferry_error* error);
KVFERRY_API kvferry_status kvferry_transfer_finish(const kvferry_transfer* transfer,
                                                   const kvferry_finish_options* options,
                                                   kvferry_error* error);
/// Fills `counts`, by group. They are -1 until all receivers have reserved.
KVFERRY_API kvferry_status kvferry_transfer_skip_tokens(const kvferry_transfer* transfer,
                                                        int64_t* counts, kvferry_error* error);

// ---- Incoming transfers ----

/// Returns as `kvferry_transfer_wait` does.
KVFERRY_API kvferry_status kvferry_transfer_wait_layer(const kvferry_transfer* transfer,
                                                       int32_t layer, double timeout_s,
                                                       kvferry_error* error);
/// None until it is done. The bytes last as long as the handle.
KVFERRY_API kvferry_status kvferry_transfer_payload(const kvferry_transfer* transfer,
                                                    kvferry_bytes* payload, kvferry_error* error);
/// Fills `counts`, by group. They are -1 unless it is done.
KVFERRY_API kvferry_status kvferry_transfer_num_tokens(const kvferry_transfer* transfer,
                                                       int64_t* counts, kvferry_error* error);

// NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size)

#ifdef __cplusplus
}
#endif

#endif
