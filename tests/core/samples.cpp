#include "core/samples.h"

namespace kvferry::test {

std::vector<std::pair<std::string, core::Message>> sample_messages() {
  using std::chrono::milliseconds;
  const core::NodeId node{0x0123456789abcdef};
  const core::ClaimId claim{0x100000007};
  const core::ChunkId chunk{0x200000009};
  const core::ChannelId channel{0x300000002};
  const core::Route route{{node, claim}, {core::NodeId{0xfedcba9876543210}, core::ClaimId{8}}};
  const core::Failure failure{ErrorCode::kPeerLost, "prefill/tp1 is gone"};
  const std::vector<core::Want> wants{{"full", 4096, 100}, {"state", 2, 1, 1}};
  const core::PageList pages{"full", {7, 3, 70000}};
  const std::string bytes("\0\xff opaque", 9);
  core::RangeSet ranges({1, 3});
  ranges.add({5, 6});
  const auto role = core::Role::kReceiver;
  const core::Shard shard{
      role,
      "llama",
      "decode",
      true,
      1,
      4,
      {{"full",
        "e4m3",
        32,
        true,
        {{"k", "uint8", 192, 8, ranges, {0.5, 2, 3}}, {"v", "int8", 128, 4, ranges}},
        {{{1, 2}, {0, 1}}}}},
      2,
      3,
      true};
  const core::Status status{
      {{node, role, "decode/tp1", "llama", "[::1]:7", 2, 30, "::1", true}},
      {{"r", "failed", "why", 1.5, {{node, "decode/tp1", role, "released", {pages}}}}},
      12,
      4,
      {{true, "decode/tp0", "::2", "silent", 2.5}},
      {{"prefill", "decode", 1, 2, 3, 4, 5, 6.5, 7.5, "why"}},
      13,
      {"", "", 8, 9},
      55.5};
  return {
      {"Heartbeat", core::Heartbeat{}},
      {"Hello", core::Hello{core::kVersion,
                            node,
                            shard,
                            milliseconds(5000),
                            "10.0.0.1:7000",
                            {{4096, 8192, 1 << 20}},
                            {"mapped", "ucx"},
                            true,
                            core::Compression::kOn,
                            3,
                            true}},
      {"Refusal", core::Refusal{failure}},
      {"Claim",
       core::Claim{
           claim, "请求-1", wants, milliseconds(30000), role, true, {"prefill", 2, {"a", "b"}}}},
      {"Hold", core::Hold{claim, pages}},
      {"Outcome", core::Outcome{claim, failure, "prefill", 4000, milliseconds(3), milliseconds(4)}},
      {"Cancel", core::Cancel{"r", failure, core::Role::kBoth}},
      {"Extend", core::Extend{"r", milliseconds(2500)}},
      {"Leave", core::Leave{}},
      {"Pair", core::Pair{claim, route.to, "10.0.0.1:7000", 3, "prefill"}},
      {"Unneeded", core::Unneeded{claim, wants}},
      {"Fail", core::Fail{claim, failure, node}},
      {"Query", core::Query{"", "decode", true}},
      {"Status", status},
      {"Open", core::Open{channel, "ucx"}},
      {"Signal", core::Signal{channel, role, bytes}},
      {"Greet", core::Greet{channel, core::Staging::kGpu}},
      {"Shut", core::Shut{channel, role, "a rail is down"}},
      {"Bind", core::Bind{route, wants, "r", true, true}},
      {"Accept", core::Accept{route, core::make_payload(bytes), wants}},
      {"Ready", core::Ready{route, ranges, {2, 5}, core::TokenSet(ranges), {{40, -1, 8}, 2, 1, 4}}},
      {"Seal", core::Seal{route, 33, wants}},
      {"Grant",
       core::Grant{route, chunk, {{4, 8}, core::TokenSet(ranges)}, channel, core::Staging::kGpu}},
      {"Landed", core::Landed{route, chunk, "ucx/tcp", 4000, 4096, 3}},
      {"Confirm", core::Confirm{route, chunk}},
      {"Release", core::Release{route}},
      {"Abort", core::Abort{route, failure, "r"}},
      {"Proof", core::Proof{{bytes, "b"}}},
      {"Drain", core::Drain{}},
      {"Depose", core::Depose{"fleet", 7}},
      {"Outcome/done", core::Outcome{claim}},
      {"Fail/nobody-lost", core::Fail{claim, failure}},
      {"Shut/idle", core::Shut{channel}},
      {"Confirm/spoilt", core::Confirm{route, chunk, false}},
      {"Query/all", core::Query{}},
      {"Accept/no-payload", core::Accept{route}},
      {"Accept/empty-payload", core::Accept{route, core::make_payload("")}},
  };
}

}  // namespace kvferry::test
