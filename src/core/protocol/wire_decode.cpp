#include <algorithm>
#include <bit>
#include <cstring>

#include "base/limits.h"
#include "base/require.h"
#include "base/text.h"
#include "core/protocol/wire.h"
#include "wire_generated.h"

namespace kvferry::core {
namespace {

template <typename Value>
Value within(std::string_view what, Value value, int64_t least, int64_t most) {
  KVFERRY_REQUIRE(value >= least && value <= most, "{} is {}, not between {} and {}", what, value,
                  least, most);
  return value;
}

template <typename Enum>
Enum up_to(Enum last, std::string_view what, uint8_t value) {
  return Enum{within(what, value, 0, number(last))};
}

Role role_of(uint8_t role) { return up_to(Role::kBoth, "a role", role); }
Role half_of(uint8_t role) { return up_to(Role::kReceiver, "a side", role); }
Staging staging_of(uint8_t staging) { return up_to(Staging::kNone, "a kind of staging", staging); }

Duration duration_of(int64_t nanoseconds, Duration least) {
  return Duration(within("a duration", nanoseconds, least.count(), Duration(kMaxDuration).count()));
}

/// Copies a verified buffer out. Offsets can point at one string or list many times over, so what
/// is copied is counted against the size of the frame.
class Decoder {
  size_t budget_bytes_;

  void spend(size_t bytes) {
    KVFERRY_REQUIRE(bytes <= budget_bytes_, "a message unfolds to more than its own size");
    budget_bytes_ -= bytes;
  }

  std::string get(const flatbuffers::String* text, size_t limit = kMaxNameBytes) {
    KVFERRY_REQUIRE(text->size() <= limit, "a string of {} bytes passes the limit of {}",
                    text->size(), limit);
    spend(text->size());
    return text->str();
  }

  static Range get(const wire::Range* m) {
    return {within("the start of a range", m->begin(), 0, kMaxTokens),
            within("the end of a range", m->end(), m->begin(), kMaxTokens)};
  }

  RangeSet get(const flatbuffers::Vector<const wire::Range*>* ranges) {
    spend(ranges->size() * sizeof(wire::Range));
    RangeSet set;
    for (const wire::Range* const next : *ranges) {
      const Range range = get(next);
      KVFERRY_REQUIRE(range.begin >= set.bounds().end, "ranges are out of order");
      set.add(range);
    }
    return set;
  }

  template <typename Value>
  requires std::is_arithmetic_v<Value> std::vector<Value> get(
      const flatbuffers::Vector<Value>* numbers) {
    spend(numbers->size() * sizeof(Value));
    static_assert(std::endian::native == std::endian::little);
    return {numbers->data(), numbers->data() + numbers->size()};
  }

  TokenSet get(const wire::TokenSet* m) {
    const Range bounds = get(m->bounds());
    const std::vector<uint32_t> halves = get(m->words());
    if (halves.empty()) return TokenSet(bounds);
    const int32_t first = bounds.begin / TokenSet::kWordTokens;
    std::vector<uint64_t> words((bounds.end - 1) / TokenSet::kWordTokens - first + 1);
    KVFERRY_REQUIRE(halves.size() == 2 * words.size(), "a set of tokens does not fit its bounds");
    std::memcpy(words.data(), halves.data(), halves.size() * sizeof(uint32_t));
    return {first, std::move(words)};
  }

  Blocks get(const wire::Blocks* m) {
    const int32_t block_tokens = within("the size of a block", m->block_tokens(), 1, kMaxTokens);
    const int32_t offset = within("an offset in a block", m->offset(), 0, block_tokens - 1);
    const int32_t size = within("a number of slots", m->size(), 0, kMaxTokens);
    std::vector<int32_t> starts = get(m->starts());
    if (size == 0) return {};
    const int32_t blocks = (offset + size - 1) / block_tokens + 1;
    within("the number of blocks", std::ssize(starts), blocks, blocks);
    const int32_t greatest = std::max(std::ranges::max(starts), 0);
    const int32_t tail = greatest == starts.back() && std::ranges::count(starts, greatest) == 1
                             ? (offset + size - 1) % block_tokens + 1
                             : block_tokens;
    within("a slot", greatest, 0, kMaxSlots - tail);
    return {std::move(starts), block_tokens, offset, size};
  }

  template <typename Table>
  auto all(const flatbuffers::Vector<flatbuffers::Offset<Table>>* tables) {
    spend(tables->size() * sizeof(flatbuffers::uoffset_t));
    std::vector<decltype(get(tables->Get(0)))> items;
    for (const Table* const table : *tables) items.push_back(get(table));
    return items;
  }

  template <typename Table, typename... Limit>
  auto maybe(const Table* table, Limit... limit) {
    return table != nullptr ? std::optional(get(table, limit...)) : std::nullopt;
  }

  static ClaimRef get(const wire::ClaimRef* m) {
    // FlatBuffers does not verify that a struct lies on its natural boundary.
    wire::ClaimRef aligned;
    std::memcpy(&aligned, static_cast<const void*>(m), sizeof aligned);
    return {NodeId{aligned.node()}, ClaimId{aligned.claim()}};
  }
  static Route get(const wire::Route* m) {
    wire::Route aligned;
    std::memcpy(&aligned, static_cast<const void*>(m), sizeof aligned);
    return {get(&aligned.from()), get(&aligned.to())};
  }

  Failure get(const wire::Failure* m) {
    // A Refusal of another version may have a code that this one lacks.
    const bool known = m->code() >= 1 && m->code() <= static_cast<uint8_t>(ErrorCode::kCorrupt);
    return {known ? ErrorCode{m->code()} : ErrorCode::kProtocol,
            printable(get(m->message(), kMaxFailureBytes))};
  }
  Want get(const wire::Want* m) {
    return {get(m->group()), within("num_tokens", m->num_tokens(), 0, kMaxTokens),
            within("skip_tokens", m->skip_tokens(), 0, m->num_tokens()),
            within("spare_tokens", m->spare_tokens(), 0, m->num_tokens())};
  }
  PageList get(const wire::PageList* m) {
    PageList list{get(m->group()), get(m->pages())};
    KVFERRY_REQUIRE(all_present(list.pages), "a page is {}", std::ranges::min(list.pages));
    return list;
  }
  PartShape get(const wire::Part* m) {
    return {get(m->name()),   get(m->dtype()),  m->head_bytes(),
            m->total_heads(), get(m->layers()), get(m->scales())};
  }
  GroupShape get(const wire::Group* m) {
    GroupShape group{get(m->name()), get(m->format()), m->total_layers(), m->on_gpu(),
                     all(m->parts())};
    spend(m->aliases()->size() * sizeof(wire::Alias));
    for (const wire::Alias* const alias : *m->aliases()) {
      group.aliases[{alias->part(), alias->layer()}] = {alias->first_part(), alias->first_layer()};
    }
    return group;
  }
  Shard get(const wire::Shard* m) {
    Shard shard{role_of(m->role()), get(m->model()), get(m->instance()), m->alone(),
                m->tp_rank(),       m->tp_size(),    all(m->groups()),   m->cp_rank(),
                m->cp_size(),       m->converts()};
    check_shard(shard);
    return shard;
  }

  Hello get(const wire::Hello* m) {
    ByStaging<int64_t> chunk_bytes{};
    within("the number of chunk sizes", m->chunk_bytes()->size(), chunk_bytes.size(),
           chunk_bytes.size());
    within("the number of transports", m->transports()->size(), 0, kMaxGroups);
    std::ranges::copy(get(m->chunk_bytes()), chunk_bytes.begin());
    for (const int64_t bytes : chunk_bytes) {
      KVFERRY_REQUIRE(bytes >= 0 && bytes <= kMaxChunkBytes && bytes % kMinChunkBytes == 0,
                      "{} is not a chunk size", bytes);
    }
    return {m->version(),
            NodeId{m->node()},
            get(m->shard()),
            duration_of(m->lease_ns(), kMinLease),
            get(m->address()),
            chunk_bytes,
            all(m->transports()),
            m->checksum(),
            up_to(Compression::kOn, "compression", m->compression()),
            m->dials(),
            m->encrypt()};
  }
  Refusal get(const wire::Refusal* m) { return {get(m->failure())}; }
  Proof get(const wire::Proof* m) {
    within("the number of tokens", m->digests()->size(), 0, kMaxFileTokens);
    return {all(m->digests())};
  }

  Claim get(const wire::Claim* m) {
    within("the number of groups", m->wants()->size(), 0, kMaxGroups);
    within("the number of holders", m->shunned()->size(), 0, kMaxFailedHolders);
    return {ClaimId{m->claim()},
            get(m->request()),
            all(m->wants()),
            duration_of(m->timeout_ns(), Duration::zero()),
            half_of(m->role()),
            m->standing(),
            Origin{get(m->instance()), m->round(), all(m->shunned())}};
  }
  Hold get(const wire::Hold* m) { return {ClaimId{m->claim()}, get(m->pages())}; }
  Outcome get(const wire::Outcome* m) {
    return {ClaimId{m->claim()},
            maybe(m->failure()),
            get(m->peer()),
            within("a byte count", m->payload_bytes(), 0, kMaxReportedBytes),
            duration_of(m->waiting_ns(), Duration::zero()),
            duration_of(m->moving_ns(), Duration::zero())};
  }
  Cancel get(const wire::Cancel* m) {
    return {get(m->request()), get(m->failure()), role_of(m->role())};
  }
  Extend get(const wire::Extend* m) {
    return {get(m->request()), duration_of(m->duration_ns(), Duration::zero())};
  }
  Pair get(const wire::Pair* m) {
    return {ClaimId{m->claim()}, get(m->sender()), get(m->address()), m->round(),
            get(m->instance())};
  }
  Unneeded get(const wire::Unneeded* m) { return {ClaimId{m->claim()}, all(m->wants())}; }
  Fail get(const wire::Fail* m) {
    return {ClaimId{m->claim()}, get(m->failure()),
            m->lost() != 0 ? std::optional(NodeId{m->lost()}) : std::nullopt};
  }
  Query get(const wire::Query* m) { return {maybe(m->request()), maybe(m->node()), m->failed()}; }
  Depose get(const wire::Depose* m) { return {get(m->election()), m->term()}; }

  NodeStatus get(const wire::NodeStatus* m) {
    return {NodeId{m->id()}, role_of(m->role()), get(m->name(), kMaxFailureBytes),
            get(m->model()), get(m->address()),  m->pending_claims(),
            m->held_pages(), get(m->host()),     m->draining()};
  }
  AbsentStatus get(const wire::AbsentStatus* m) {
    return {m->refused(), get(m->name(), kMaxFailureBytes), get(m->host()), get(m->reason()),
            m->age_s()};
  }
  PairStatus get(const wire::PairStatus* m) {
    return {get(m->sender()), get(m->receiver()),  m->done(),          m->failed(),
            m->cancelled(),   m->reports(),        m->payload_bytes(), m->waiting_s(),
            m->moving_s(),    get(m->last_error())};
  }
  ClaimStatus get(const wire::ClaimStatus* m) {
    return {NodeId{m->node()}, get(m->node_name(), kMaxFailureBytes), role_of(m->role()),
            get(m->state()), all(m->pages())};
  }
  RequestStatus get(const wire::RequestStatus* m) {
    return {get(m->id()), get(m->state()), get(m->error(), kMaxStatusBytes), m->age_s(),
            all(m->claims())};
  }
  Status get(const wire::Status* m) {
    return {all(m->nodes()),       all(m->requests()), m->omitted_requests(),
            m->pending_requests(), all(m->absent()),   all(m->pairs()),
            m->omitted_pairs(),    get(m->total()),    m->window_s()};
  }

  Open get(const wire::Open* m) { return {ChannelId{m->channel()}, get(m->transport())}; }
  Signal get(const wire::Signal* m) {
    return {ChannelId{m->channel()}, half_of(m->to()), get(m->bytes(), kMaxMessageBytes)};
  }
  static Greet get(const wire::Greet* m) {
    return {ChannelId{m->channel()}, staging_of(m->staging())};
  }
  Shut get(const wire::Shut* m) {
    return {ChannelId{m->channel()}, half_of(m->to()), maybe(m->fault(), kMaxFailureBytes)};
  }

  Bind get(const wire::Bind* m) {
    within("the number of groups", m->wants()->size(), 0, kMaxGroups);
    return {get(m->route()), all(m->wants()), get(m->request()), m->wants_slots(), m->standing()};
  }
  Accept get(const wire::Accept* m) {
    const std::optional<std::string> payload = maybe(m->payload(), kMaxPayloadBytes);
    return {get(m->route()), payload ? make_payload(*payload) : nullptr, all(m->counts())};
  }
  Ready get(const wire::Ready* m) {
    return {get(m->route()), get(m->pieces()), get(m->tokens()), get(m->absent()), get(m->slots())};
  }
  Seal get(const wire::Seal* m) { return {get(m->route()), m->ready_count(), all(m->counts())}; }
  Grant get(const wire::Grant* m) {
    return {get(m->route()), ChunkId{m->chunk()}, Region{get(m->pieces()), get(m->tokens())},
            ChannelId{m->channel()}, staging_of(m->staging())};
  }
  Landed get(const wire::Landed* m) {
    return {get(m->route()),
            ChunkId{m->chunk()},
            printable(get(m->path(), kMaxPathBytes)),
            within("a byte count", m->payload_bytes(), 0, kMaxChunkBytes),
            within("a byte count", m->wire_bytes(), 0, 2 * kMaxChunkBytes),
            m->drained()};
  }
  Confirm get(const wire::Confirm* m) {
    return {get(m->route()), ChunkId{m->chunk()}, m->intact()};
  }
  Release get(const wire::Release* m) { return {get(m->route())}; }
  Abort get(const wire::Abort* m) {
    return {get(m->route()), get(m->failure()), get(m->request())};
  }

 public:
  explicit Decoder(size_t frame_bytes) : budget_bytes_(frame_bytes) {}

  Message decode(const wire::Envelope& m) {
    KVFERRY_REQUIRE(m.body() != nullptr, "a message is empty");
    switch (m.body_type()) {
      case wire::Body::Heartbeat: return Heartbeat{};
      case wire::Body::Hello: return get(m.body_as_Hello());
      case wire::Body::Refusal: return get(m.body_as_Refusal());
      case wire::Body::Claim: return get(m.body_as_Claim());
      case wire::Body::Hold: return get(m.body_as_Hold());
      case wire::Body::Outcome: return get(m.body_as_Outcome());
      case wire::Body::Cancel: return get(m.body_as_Cancel());
      case wire::Body::Extend: return get(m.body_as_Extend());
      case wire::Body::Leave: return Leave{};
      case wire::Body::Pair: return get(m.body_as_Pair());
      case wire::Body::Unneeded: return get(m.body_as_Unneeded());
      case wire::Body::Fail: return get(m.body_as_Fail());
      case wire::Body::Query: return get(m.body_as_Query());
      case wire::Body::Status: return get(m.body_as_Status());
      case wire::Body::Signal: return get(m.body_as_Signal());
      case wire::Body::Open: return get(m.body_as_Open());
      case wire::Body::Greet: return get(m.body_as_Greet());
      case wire::Body::Shut: return get(m.body_as_Shut());
      case wire::Body::Bind: return get(m.body_as_Bind());
      case wire::Body::Accept: return get(m.body_as_Accept());
      case wire::Body::Ready: return get(m.body_as_Ready());
      case wire::Body::Seal: return get(m.body_as_Seal());
      case wire::Body::Grant: return get(m.body_as_Grant());
      case wire::Body::Landed: return get(m.body_as_Landed());
      case wire::Body::Confirm: return get(m.body_as_Confirm());
      case wire::Body::Release: return get(m.body_as_Release());
      case wire::Body::Abort: return get(m.body_as_Abort());
      case wire::Body::Proof: return get(m.body_as_Proof());
      case wire::Body::Drain: return Drain{};
      case wire::Body::Depose: return get(m.body_as_Depose());
      case wire::Body::NONE: break;
    }
    throw std::invalid_argument(
        fmt::format("message type {} is unknown", static_cast<int>(m.body_type())));
  }
};

/// This build's, unless the frame is a Hello that names another.
uint32_t version_of(std::span<const uint8_t> frame) {
  flatbuffers::Verifier verifier(frame.data(), frame.size());
  if (!verifier.VerifySizePrefixedBuffer<wire::Preamble>(wire::EnvelopeIdentifier()))
    return kVersion;
  const auto* const preamble = flatbuffers::GetSizePrefixedRoot<wire::Preamble>(frame.data());
  const bool hello =
      preamble->body_type() == number(wire::Body::Hello) && preamble->hello() != nullptr;
  return hello ? preamble->hello()->version() : kVersion;
}

}  // namespace

size_t frame_bytes(std::span<const uint8_t, kFrameHeaderBytes> header) {
  uint32_t length = 0;
  std::memcpy(&length, header.data(), sizeof length);
  return kFrameHeaderBytes + flatbuffers::EndianScalar(length);
}

Message decode_frame(std::span<const uint8_t> frame) {
  constexpr size_t kLeastBytes = kFrameHeaderBytes + 8;  // the root's offset and the identifier
  KVFERRY_REQUIRE(frame.size() >= kLeastBytes, "the bytes are not a kvferry message");
  if (const uint32_t version = version_of(frame); version != kVersion) return Hello{version};
  flatbuffers::Verifier verifier(frame.data(), frame.size());
  KVFERRY_REQUIRE(wire::VerifySizePrefixedEnvelopeBuffer(verifier),
                  "the bytes are not a kvferry message");
  return Decoder(frame.size()).decode(*wire::GetSizePrefixedEnvelope(frame.data()));
}

}  // namespace kvferry::core
