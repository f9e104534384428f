#include "engine/instances.h"

namespace kvferry::test {

PrefillRanks::PrefillRanks(const Case& drawn, const std::vector<Rank>& ranks,
                           const std::string& request, Options options) {
  options.instance = "prefill";
  for (const Rank& rank : ranks) {
    auto& [pool, outgoing] = members_.emplace_back(
        Member{TestPool(drawn.model, rank, drawn.prefill.memory, members_.size())});
    const SlotLists slots = drawn.offered(pool.allocate(drawn.num_tokens(pool)));
    Sender sender(pool.caches(), options);
    if (drawn.pushes.size() == drawn.tokens.size()) {
      pool.fill(request, slots);
      outgoing = sender.send(request, views_of(slots), {.timeout = kPatience, .payload = request});
      continue;
    }
    outgoing = sender.open(request, {.timeout = kPatience, .payload_later = true});
    for (const Portion& portion : drawn.pushes) {
      const std::vector<int> layers = pool.held(*portion.group, *portion.layers);
      if (layers.empty()) continue;
      pool.fill(request, slots, portion);
      const std::span some =
          std::span(slots.at(*portion.group))
              .subspan(portion.first_token, portion.end_token - portion.first_token);
      outgoing->push(some, {portion.first_token, layers, portion.group});
    }
    outgoing->finish(request);
  }
}

void PrefillRanks::check() const {
  for (const Member& member : members_) {
    EXPECT_TRUE(is_done(*member.outgoing));
    EXPECT_TRUE(is_right_and_free(member.pool));
  }
}

DecodeRanks::DecodeRanks(const Case& drawn, const std::vector<Rank>& ranks,
                         const std::string& request, Options options) {
  options.instance = "decode";
  for (const Rank& rank : ranks) {
    auto& [pool, wanted_bytes, incoming] = members_.emplace_back(
        Member{TestPool(drawn.model, rank, drawn.decode.memory, 100 + members_.size())});
    const SlotLists slots = pool.allocate(drawn.num_tokens(pool));
    pool.expect(request, drawn.wanted(slots));
    wanted_bytes = pool.bytes_in(drawn.wanted(slots));
    incoming = Receiver(pool.caches(), options)
                   .receive(request, views_of(drawn.reserved(slots)),
                            {.skip_tokens = drawn.skip_tokens(pool), .timeout = kPatience});
  }
}

void DecodeRanks::check(const std::string& path) const {
  for (const auto& [pool, wanted_bytes, incoming] : members_) {
    EXPECT_TRUE(is_done(*incoming));
    EXPECT_TRUE(is_right_and_free(pool));
    EXPECT_EQ(incoming->payload(), incoming->request_id());
    const Report report = incoming->report();
    EXPECT_EQ(report.payload_bytes, wanted_bytes);
    EXPECT_TRUE(wanted_bytes == 0 || report.path.starts_with(path)) << report.path;
  }
}

}  // namespace kvferry::test
