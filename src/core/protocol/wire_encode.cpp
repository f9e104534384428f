#include "base/limits.h"
#include "core/protocol/wire.h"
#include "wire_generated.h"

namespace kvferry::core {
namespace {

wire::Range packed(Range range) { return {range.begin, range.end}; }
wire::ClaimRef packed(ClaimRef claim) { return {number(claim.node), number(claim.claim)}; }
wire::Route packed(const Route& route) { return {packed(route.from), packed(route.to)}; }

/// The address of a temporary, which the generated functions copy from before it goes.
template <typename Struct>
const Struct* at(const Struct& value) {
  return &value;
}

class Encoder {
  flatbuffers::FlatBufferBuilder& out_;

  auto put(const std::string& text) { return out_.CreateString(text); }

  auto put(const RangeSet& set) {
    std::vector<wire::Range> ranges;
    for (const Range range : set) ranges.push_back(packed(range));
    return out_.CreateVectorOfStructs(ranges);
  }

  auto put(const TokenSet& set) {
    // In halves, since FlatBuffers does not verify that a vector lies on a boundary of 8.
    const auto* const halves = reinterpret_cast<const uint32_t*>(set.words().data());
    const auto words = set.words().empty() ? out_.CreateVector(std::vector<uint32_t>())
                                           : out_.CreateVector(halves, 2 * set.words().size());
    return wire::CreateTokenSet(out_, at(packed(set.bounds())), words);
  }

  auto put(const Blocks& blocks) {
    const std::span<const int32_t> starts = blocks.starts();
    const auto table = starts.empty() ? out_.CreateVector(std::vector<int32_t>())
                                      : out_.CreateVector(starts.data(), starts.size());
    return wire::CreateBlocks(out_, table, blocks.block_tokens(), blocks.offset(), blocks.size());
  }

  template <typename Item>
  auto all(const std::vector<Item>& items) {
    std::vector<decltype(put(items[0]))> offsets;
    offsets.reserve(items.size());
    for (const Item& item : items) offsets.push_back(put(item));
    return out_.CreateVector(offsets);
  }

  template <typename Item>
  auto maybe(const std::optional<Item>& item) {
    return item ? put(*item) : decltype(put(*item)){};
  }

  auto put(const Failure& m) {
    return wire::CreateFailure(out_, number(m.code), put(m.message.substr(0, kMaxFailureBytes)));
  }
  auto put(const Want& m) {
    return wire::CreateWant(out_, put(m.group), m.num_tokens, m.skip_tokens, m.spare_tokens);
  }
  auto put(const PageList& m) {
    return wire::CreatePageList(out_, put(m.group), out_.CreateVector(m.pages));
  }
  auto put(const PartShape& m) {
    return wire::CreatePart(out_, put(m.name), put(m.dtype), m.head_bytes, m.total_heads,
                            put(m.layers), out_.CreateVector(m.scales));
  }
  auto put(const GroupShape& m) {
    std::vector<wire::Alias> aliases;
    aliases.reserve(m.aliases.size());
    for (const auto& [alias, first] : m.aliases) {
      aliases.emplace_back(alias.part, alias.layer, first.part, first.layer);
    }
    return wire::CreateGroup(out_, put(m.name), put(m.format), m.total_layers, m.on_gpu,
                             all(m.parts), out_.CreateVectorOfStructs(aliases));
  }
  auto put(const Shard& m) {
    return wire::CreateShard(out_, number(m.role), put(m.model), put(m.instance), m.alone,
                             m.tp_rank, m.tp_size, all(m.groups), m.cp_rank, m.cp_size, m.converts);
  }

  auto put(const Heartbeat&) { return wire::CreateHeartbeat(out_); }
  auto put(const Hello& m) {
    const std::vector<int32_t> chunk_bytes(m.chunk_bytes.begin(), m.chunk_bytes.end());
    return wire::CreateHello(out_, m.version, number(m.node), put(m.shard), m.lease.count(),
                             put(m.address), out_.CreateVector(chunk_bytes), all(m.transports),
                             m.checksum, number(m.compression), m.dials, m.encrypt);
  }
  auto put(const Refusal& m) { return wire::CreateRefusal(out_, put(m.failure)); }
  auto put(const Proof& m) { return wire::CreateProof(out_, all(m.digests)); }

  auto put(const Claim& m) {
    return wire::CreateClaim(out_, number(m.claim), put(m.request), all(m.wants), m.timeout.count(),
                             number(m.role), m.standing, put(m.origin.instance), m.origin.round,
                             all(m.origin.shunned));
  }
  auto put(const Hold& m) { return wire::CreateHold(out_, number(m.claim), put(m.pages)); }
  auto put(const Outcome& m) {
    return wire::CreateOutcome(out_, number(m.claim), maybe(m.failure), put(m.peer),
                               m.payload_bytes, m.waiting.count(), m.moving.count());
  }
  auto put(const Cancel& m) {
    return wire::CreateCancel(out_, put(m.request), put(m.failure), number(m.role));
  }
  auto put(const Extend& m) { return wire::CreateExtend(out_, put(m.request), m.duration.count()); }
  auto put(const Leave&) { return wire::CreateLeave(out_); }
  auto put(const Drain&) { return wire::CreateDrain(out_); }
  auto put(const Pair& m) {
    return wire::CreatePair(out_, number(m.claim), at(packed(m.sender)), put(m.address), m.round,
                            put(m.instance));
  }
  auto put(const Unneeded& m) { return wire::CreateUnneeded(out_, number(m.claim), all(m.wants)); }
  auto put(const Fail& m) {
    return wire::CreateFail(out_, number(m.claim), put(m.failure),
                            number(m.lost.value_or(NodeId{})));
  }
  auto put(const Query& m) {
    return wire::CreateQuery(out_, maybe(m.request), maybe(m.node), m.failed);
  }
  auto put(const Depose& m) { return wire::CreateDepose(out_, put(m.election), m.term); }

  auto put(const NodeStatus& m) {
    return wire::CreateNodeStatus(out_, number(m.id), number(m.role), put(m.name), put(m.model),
                                  put(m.address), m.pending_claims, m.held_pages, put(m.host),
                                  m.draining);
  }
  auto put(const AbsentStatus& m) {
    return wire::CreateAbsentStatus(out_, m.refused, put(m.name), put(m.host), put(m.reason),
                                    m.age_s);
  }
  auto put(const PairStatus& m) {
    return wire::CreatePairStatus(out_, put(m.sender), put(m.receiver), m.done, m.failed,
                                  m.cancelled, m.reports, m.payload_bytes, m.waiting_s, m.moving_s,
                                  put(m.last_error));
  }
  auto put(const ClaimStatus& m) {
    return wire::CreateClaimStatus(out_, number(m.node), put(m.node_name), number(m.role),
                                   put(m.state), all(m.pages));
  }
  auto put(const RequestStatus& m) {
    return wire::CreateRequestStatus(out_, put(m.id), put(m.state), put(m.error), m.age_s,
                                     all(m.claims));
  }
  auto put(const Status& m) {
    return wire::CreateStatus(out_, all(m.nodes), all(m.requests), m.omitted_requests,
                              m.pending_requests, all(m.absent), all(m.pairs), m.omitted_pairs,
                              put(m.total), m.window_s);
  }

  auto put(const Open& m) { return wire::CreateOpen(out_, number(m.channel), put(m.transport)); }
  auto put(const Signal& m) {
    return wire::CreateSignal(out_, number(m.channel), number(m.to), put(m.bytes));
  }
  auto put(const Greet& m) { return wire::CreateGreet(out_, number(m.channel), number(m.staging)); }
  auto put(const Shut& m) {
    return wire::CreateShut(out_, number(m.channel), number(m.to),
                            m.fault ? put(m.fault->substr(0, kMaxFailureBytes)) : 0);
  }

  auto put(const Bind& m) {
    return wire::CreateBind(out_, at(packed(m.route)), all(m.wants), put(m.request), m.wants_slots,
                            m.standing);
  }
  auto put(const Accept& m) {
    return wire::CreateAccept(out_, at(packed(m.route)), m.payload ? put(*m.payload) : 0,
                              all(m.counts));
  }
  auto put(const Ready& m) {
    return wire::CreateReady(out_, at(packed(m.route)), put(m.pieces), at(packed(m.tokens)),
                             put(m.absent), put(m.slots));
  }
  auto put(const Seal& m) {
    return wire::CreateSeal(out_, at(packed(m.route)), m.ready_count, all(m.counts));
  }
  auto put(const Grant& m) {
    return wire::CreateGrant(out_, at(packed(m.route)), number(m.chunk),
                             at(packed(m.region.pieces)), put(m.region.tokens), number(m.channel),
                             number(m.staging));
  }
  auto put(const Landed& m) {
    return wire::CreateLanded(out_, at(packed(m.route)), number(m.chunk), put(m.path),
                              m.payload_bytes, m.wire_bytes, m.drained);
  }
  auto put(const Confirm& m) {
    return wire::CreateConfirm(out_, at(packed(m.route)), number(m.chunk), m.intact);
  }
  auto put(const Release& m) { return wire::CreateRelease(out_, at(packed(m.route))); }
  auto put(const Abort& m) {
    return wire::CreateAbort(out_, at(packed(m.route)), put(m.failure), put(m.request));
  }

  template <typename Table>
  void finish(flatbuffers::Offset<Table> body) {
    wire::FinishSizePrefixedEnvelopeBuffer(
        out_, wire::CreateEnvelope(out_, wire::BodyTraits<Table>::enum_value, body.Union()));
  }

 public:
  explicit Encoder(flatbuffers::FlatBufferBuilder& out) : out_(out) {}

  void encode(const Message& message) {
    std::visit([this](const auto& body) { this->finish(this->put(body)); }, message);
  }
};

}  // namespace

void append_frame(const Message& message, std::vector<uint8_t>& out) {
  flatbuffers::FlatBufferBuilder builder(256);
  Encoder(builder).encode(message);
  out.insert(out.end(), builder.GetBufferPointer(), builder.GetBufferPointer() + builder.GetSize());
}

}  // namespace kvferry::core
