// A decode worker that receives the prompt of prefill_node, into pages of another size and order.

#include <kvferry/receiver.h>

#include <cstdint>
#include <iostream>
#include <vector>

constexpr int kLayers = 4;
constexpr int kPages = 4;
constexpr int kPageSize = 32;
constexpr int kHeads = 2;
constexpr int kHeadSize = 64;
constexpr int kTokens = 40;

/// [head][token][dim]
using Page = float[kHeads][kPageSize][kHeadSize];
struct Layer {
  Page k[kPages];
  Page v[kPages];
};

int main(int argc, char** argv) try {
  if (argc != 3 && argc != 4) {
    std::cerr << "usage: decode_node COORDINATOR REQUEST_ID [LISTEN]\n";
    return 2;
  }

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
                       .token_stride = kHeadBytes,
                       .head_stride = kPageSize * kHeadBytes};
    v.planes[layer] = k.planes[layer];
    v.planes[layer].base = pool[layer].v;
  }
  const kvferry::KvCache cache({.parts = {k, v}});
  kvferry::Options options{.coordinator = argv[1], .model = "example"};
  if (argc == 4) options.listen = argv[3];
  kvferry::Receiver receiver(cache, options);

  const std::vector<int> page_table{3, 0};
  std::vector<int32_t> slots(kTokens);
  for (int token = 0; token < kTokens; ++token) {
    slots[token] = page_table[token / kPageSize] * kPageSize + token % kPageSize;
  }
  const kvferry::Incoming incoming = receiver.receive(argv[2], slots);
  incoming.wait();

  // In place of decoding, check the numbers that the prefill node wrote.
  int wrong = 0;
  for (int token = 0; token < kTokens; ++token) {
    const int page = slots[token] / kPageSize;
    const int offset = slots[token] % kPageSize;
    for (int layer = 0; layer < kLayers; ++layer) {
      for (int head = 0; head < kHeads; ++head) {
        for (int dim = 0; dim < kHeadSize; ++dim) {
          const int number = ((token * kLayers + layer) * kHeads + head) * kHeadSize + dim + 1;
          if (pool[layer].k[page][head][offset][dim] != static_cast<float>(number)) ++wrong;
          if (pool[layer].v[page][head][offset][dim] != static_cast<float>(-number)) ++wrong;
        }
      }
    }
  }
  const kvferry::Report report = incoming.report();
  std::cout << "received " << report.payload_bytes << " bytes over " << report.path << ", " << wrong
            << " values wrong; " << incoming.payload().value_or("no payload") << '\n';
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "decode_node: " << error.what() << '\n';
  return 1;
}
