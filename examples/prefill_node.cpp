// A prefill worker that offers one prompt's KV cache. Start decode_node with the same arguments.

#include <kvferry/sender.h>

#include <cstdint>
#include <iostream>
#include <vector>

constexpr int kLayers = 4;
constexpr int kPages = 8;
constexpr int kPageSize = 16;
constexpr int kHeads = 2;
constexpr int kHeadSize = 64;
constexpr int kTokens = 40;

/// [token][head][dim]
using Page = float[kPageSize][kHeads][kHeadSize];
struct Layer {
  Page k[kPages];
  Page v[kPages];
};

int main(int argc, char** argv) try {
  if (argc != 3 && argc != 4) {
    std::cerr << "usage: prefill_node COORDINATOR REQUEST_ID [LISTEN]\n";
    return 2;
  }

  // Describe the pool once. For one on a GPU, add `.device = kvferry::Device::cuda(0)`.
  std::vector<Layer> pool(kLayers);
  constexpr int64_t kHeadBytes = sizeof(float) * kHeadSize;
  kvferry::Part k{.name = "k",
                  .dtype = "float32",
                  .head_bytes = kHeadBytes,
                  .heads = kHeads,
                  .page_size = kPageSize,
                  .num_pages = kPages};
  kvferry::Part v = k;
  v.name = std::string("v");
  for (int layer = 0; layer < kLayers; ++layer) {
    k.planes[layer] = {.base = pool[layer].k,
                       .page_stride = sizeof(Page),
                       .token_stride = kHeads * kHeadBytes,
                       .head_stride = kHeadBytes};
    v.planes[layer] = k.planes[layer];
    v.planes[layer].base = pool[layer].v;
  }
  const kvferry::KvCache cache({.parts = {k, v}});
  kvferry::Options options{.coordinator = argv[1], .model = "example"};
  if (argc == 4) options.listen = argv[3];
  kvferry::Sender sender(cache, options);

  // In place of a model, write numbers that the decode node can check.
  const std::vector<int> page_table{5, 2, 7};
  std::vector<int32_t> slots;
  for (int token = 0; token < kTokens; ++token) {
    const int page = page_table[token / kPageSize];
    const int offset = token % kPageSize;
    slots.push_back(page * kPageSize + offset);
    for (int layer = 0; layer < kLayers; ++layer) {
      for (int head = 0; head < kHeads; ++head) {
        for (int dim = 0; dim < kHeadSize; ++dim) {
          const int number = ((token * kLayers + layer) * kHeads + head) * kHeadSize + dim + 1;
          pool[layer].k[page][offset][head][dim] = static_cast<float>(number);
          pool[layer].v[page][offset][head][dim] = static_cast<float>(-number);
        }
      }
    }
  }

  const kvferry::Outgoing outgoing = sender.send(argv[2], slots, {.payload = "first token: 42"});
  outgoing.wait();  // From here on, the pages may be given to another request.
  std::cout << "sent " << outgoing.report().payload_bytes << " bytes\n";
} catch (const std::exception& error) {
  std::cerr << "prefill_node: " << error.what() << '\n';
  return 1;
}
