// One hand-over through the C API, as a host with an event loop of its own would run it: it polls
// each node's descriptor, and has the log come to itself.

#include <kvferry/c.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LAYERS = 4, PAGES = 8, PAGE_SIZE = 16, HEAD_SIZE = 576, TOKENS = 40 };

typedef float Pool[LAYERS][PAGES][PAGE_SIZE][HEAD_SIZE];
static Pool prefill_pool;
static Pool decode_pool;
static kvferry_error error;

static void check(kvferry_status status) {
  if (status == KVFERRY_OK) return;
  fprintf(stderr, "hand_over: %s: %s\n", kvferry_status_name(status), error.message);
  exit(1);
}

static void print_line(void* stream, kvferry_log_level level, const char* line) {
  fprintf(stream, "[%s] %s\n", level >= KVFERRY_LOG_WARN ? "warning" : "info", line);
}

static kvferry_node* start(kvferry_role role, const char* instance, Pool pool,
                           const char* coordinator) {
  kvferry_plane planes[LAYERS];
  for (int layer = 0; layer < LAYERS; ++layer) {
    planes[layer] = (kvferry_plane){.layer = layer,
                                    .base = pool[layer],
                                    .page_stride = sizeof pool[layer][0],
                                    .token_stride = sizeof pool[layer][0][0]};
  }
  const kvferry_part latent = {.name = "latent",
                               .dtype = "float32",
                               .head_bytes = HEAD_SIZE * sizeof(float),
                               .page_size = PAGE_SIZE,
                               .num_pages = PAGES,
                               .planes = planes,
                               .num_planes = LAYERS};
  const kvferry_layout layout = {.size = sizeof layout, .parts = &latent, .num_parts = 1};
  kvferry_cache* cache = NULL;
  check(kvferry_cache_create(&layout, &cache, &error));

  const kvferry_group group = {.cache = cache};
  const kvferry_node_options options = {
      .size = sizeof options, .coordinator = coordinator, .model = "example", .instance = instance};
  kvferry_node* node = NULL;
  check(kvferry_node_create(role, &group, 1, &options, &node, &error));
  kvferry_cache_destroy(cache);  // the node keeps what it needs
  return node;
}

/// Reports the node's transfers that have ended, and returns how many they were.
static size_t report_ends(kvferry_node* node) {
  kvferry_transfer** ended = NULL;
  size_t count = 0;
  check(kvferry_node_poll(node, &ended, &count, &error));
  for (size_t index = 0; index < count; ++index) {
    kvferry_report report = {.size = sizeof report};
    check(kvferry_transfer_wait(ended[index], 0, &error));
    check(kvferry_transfer_report(ended[index], &report, &error));
    printf("%s: %lld bytes %s %s over %s\n", kvferry_transfer_request_id(ended[index]),
           (long long)report.payload_bytes,
           kvferry_transfer_is_outgoing(ended[index]) ? "to" : "from", report.peer, report.path);
    kvferry_transfer_destroy(ended[index]);
  }
  kvferry_free(ended);
  return count;
}

int main(void) {
  check(kvferry_set_log_sink(print_line, stderr, KVFERRY_LOG_INFO, &error));
  kvferry_coordinator* coordinator = NULL;
  check(kvferry_coordinator_create(NULL, &coordinator, &error));
  const char* const address = kvferry_coordinator_address(coordinator);
  kvferry_node* const nodes[] = {start(KVFERRY_SENDER, "prefill-0", prefill_pool, address),
                                 start(KVFERRY_RECEIVER, "decode-0", decode_pool, address)};
  struct pollfd watched[] = {{.events = POLLIN}, {.events = POLLIN}};
  for (int side = 0; side < 2; ++side)
    check(kvferry_node_descriptor(nodes[side], &watched[side].fd, &error));

  // In place of a prefill.
  const int32_t from[] = {5, 2, 7};
  const int32_t to[] = {0, 6, 3};
  for (int layer = 0; layer < LAYERS; ++layer) {
    for (int token = 0; token < TOKENS; ++token) {
      float* const row = prefill_pool[layer][from[token / PAGE_SIZE]][token % PAGE_SIZE];
      for (int dim = 0; dim < HEAD_SIZE; ++dim)
        row[dim] = (float)((token * LAYERS + layer) * HEAD_SIZE + dim + 1);
    }
  }

  const kvferry_slots source = {.ids = from, .count = 3, .are_pages = true, .num_tokens = TOKENS};
  const kvferry_slots target = {.ids = to, .count = 3, .are_pages = true, .num_tokens = TOKENS};
  const kvferry_send_options sending = {.size = sizeof sending, .payload = {"42", 2}};
  kvferry_transfer* outgoing = NULL;
  kvferry_transfer* incoming = NULL;
  check(kvferry_send(nodes[0], "request-1", &source, &sending, &outgoing, &error));
  check(kvferry_receive(nodes[1], "request-1", &target, NULL, &incoming, &error));

  for (size_t ends = 0; ends < 2;) {
    if (poll(watched, 2, -1) <= 0) continue;
    for (int side = 0; side < 2; ++side)
      ends += watched[side].revents != 0 ? report_ends(nodes[side]) : 0;
  }

  int wrong = 0;
  for (int layer = 0; layer < LAYERS; ++layer) {
    for (int token = 0; token < TOKENS; ++token) {
      wrong += memcmp(prefill_pool[layer][from[token / PAGE_SIZE]][token % PAGE_SIZE],
                      decode_pool[layer][to[token / PAGE_SIZE]][token % PAGE_SIZE],
                      HEAD_SIZE * sizeof(float)) != 0;
    }
  }
  kvferry_bytes payload;
  check(kvferry_transfer_payload(incoming, &payload, &error));
  printf("%d rows wrong; first token: %.*s\n", wrong, (int)payload.count,
         (const char*)payload.data);

  kvferry_transfer_destroy(outgoing);
  kvferry_transfer_destroy(incoming);
  for (int side = 0; side < 2; ++side) kvferry_node_destroy(nodes[side]);
  kvferry_coordinator_destroy(coordinator);
  return wrong == 0 ? 0 : 1;
}
