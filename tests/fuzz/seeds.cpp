// Writes first inputs for the fuzzers that would be slow to find valid ones, a folder for each.

#include <cstdio>
#include <filesystem>
#include <fstream>

#include "core/samples.h"
#include "fuzz/message_rig.h"
#include "support/frames.h"
#include "transport/signals.h"

namespace kvferry::fuzz {
namespace {

using core::Role;

constexpr std::array kRoles{Role::kSender, Role::kReceiver};

/// Plays an input as it writes it, so that the machines' own messages can become part of it.
class Recording {
 public:
  Recording() {
    for (const Role role : kRoles) add(Op::kToCoordinator, role, rig_.hello(role));
  }

  void add(Op op, Role role, const core::Message& message) {
    std::vector<uint8_t> record{byte_of(op, role)};
    core::append_frame(message, record);
    play(record);
  }

  /// With `spelt`, messages stand in the input, where they can be damaged; else only their turns
  /// do.
  void hand_over(bool spelt) {
    // A standing offer itself is never done.
    const int done = rig_.done_count() + (kind_of(++started_) == Kind::kStanding ? 1 : 2);
    for (const Role role : kRoles) play({byte_of(Op::kStart, role)});
    for (int round = 0; rig_.done_count() < done; ++round) {
      if (round == 100) throw std::logic_error("an honest hand-over did not end as done");
      for (const Role role : kRoles) {
        if (round < 3) play({byte_of(Op::kPush, role)});
        for (int turn = 0; turn < 4; ++turn) {
          play(spelt ? rig_.take_letter() : std::vector{byte_of(Op::kDeliver, role)});
        }
        play({byte_of(Op::kAnswer, role)});
      }
    }
  }

  const core::Hello& hello(Role role) const { return rig_.hello(role); }

  const std::vector<uint8_t>& input() const { return input_; }

 private:
  void play(const std::vector<uint8_t>& record) {
    rig_.run(record);
    input_.insert(input_.end(), record.begin(), record.end());
  }

  MessageRig rig_;
  uint64_t started_ = 0;
  std::vector<uint8_t> input_;
};

class Corpus {
 public:
  explicit Corpus(std::filesystem::path folder) : folder_(std::move(folder)) {
    std::filesystem::create_directories(folder_);
  }

  template <typename Bytes>
  void add(const Bytes& input) {
    std::ofstream file(folder_ / ("seed-" + std::to_string(++count_)), std::ios::binary);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.write(reinterpret_cast<const char*>(input.data()), std::ssize(input));
  }

 private:
  std::filesystem::path folder_;
  int count_ = 0;
};

/// A whole transfer of each kind, and every type of message.
void add_messages(Corpus corpus) {
  for (int kind = 0; kind < core::number(Kind::kCount); ++kind) {
    for (const bool spelt : {false, true}) {
      Recording recording;
      for (int before = 0; before < kind; ++before) recording.hand_over(false);
      recording.hand_over(spelt);
      corpus.add(recording.input());
    }
  }
  for (const auto& [name, message] : test::sample_messages()) {
    Recording recording;
    recording.add(Op::kFromPeer, Role::kSender, recording.hello(Role::kReceiver));
    for (const Op op : {Op::kFromPeer, Op::kFromCoordinator, Op::kToCoordinator}) {
      recording.add(op, Role::kSender, message);
    }
    corpus.add(recording.input());
  }
}

/// FuzzedDataProvider takes numbers from the end, and zeros ask for no damage.
void add_links(Corpus corpus) {
  for (const auto& [name, message] : test::sample_messages()) {
    std::vector<uint8_t> input = test::frame_of(message);
    input.insert(input.end(), {0, 0});
    corpus.add(input);
    input.insert(input.end(), {0xff, 3, 0, 0, 0, 2, 2, 0xff, 1});
    corpus.add(input);
  }
}

void add_signals(Corpus corpus) {
  namespace signal = transport::signal;
  signal::UcxRailsT rails;
  rails.rails.push_back(std::make_unique<signal::UcxRailT>());
  rails.rails[0]->host =
      std::make_unique<signal::UcxRegionT>(signal::UcxRegionT{.start = 1, .key = {1}});
  signal::UcxChoiceT choice;
  choice.paths.push_back(
      std::make_unique<signal::UcxPathT>(signal::UcxPathT{.name = "ucx/tcp", .local = true}));
  corpus.add(signal::encode(std::move(rails)));
  corpus.add(signal::encode(std::move(choice)));
  corpus.add(signal::encode(
      signal::UcxOfferT{.machine = "m", .process = "p", .rdma = true, .ipc_handle = {1}}));
  corpus.add(signal::encode(signal::UcxAddressT{.address = {1}, .network = 1, .tcp_sizes = "8K"}));
  corpus.add(
      signal::encode(signal::MapOfferT{.process = 1, .handles = {1}, .planes = {{}}, .gpu = "0"}));
  corpus.add(signal::encode(signal::ChunkInPagesT{.chunk = 1, .runs = {{1, 2}}}));
  corpus.add(
      signal::encode(signal::ChunkReadyT{.chunk = 1, .offset = 256, .bytes = 1, .packed = true}));
  corpus.add(signal::encode(signal::TcpOfferT{.name = {1}, .key = {1}}));
}

/// A header, its chunk, and then how many bytes to send at once.
void add_streams(Corpus corpus) {
  for (const uint8_t chunk : {0, 1, 9}) {
    std::vector<uint8_t> input{chunk, 0, 0, 0, 0, 0, 0, 0, 40, 0, 0, 0, 0, 0, 0, 0};
    input.resize(input.size() + 40);
    input.insert(input.end(), {55, 0});
    corpus.add(input);
  }
}

/// In the order of the fuzzer's readers.
void add_texts(Corpus corpus) {
  const std::vector<std::string> texts{
      "caf\xc3\xa9 \"\x1b[0m\"",
      "a:1, [::1]:7700",
      "\xef\xbb\xbfone\r\n\r\ntwo\n",
      R"({"input_length": 512})",
      R"({"text_config": {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64,
          "num_key_value_heads": 2, "layer_types": ["full_attention"], "kv_lora_rank": null}})",
      R"({"result": {"header": {}, "ID": "7", "kvs": [{"value": "YTox"}]}})",
      "GET /readyz?a HTTP/1.1\r\n\r\n",
      R"({"host": "", "hardware": "", "host_bytes": 1, "gpu_bytes": 0, "agenda":
          {"transports": ["tcp"], "seconds": 1, "timeout_s": 2, "pool_bytes": 3}})",
      R"({"error": "", "wrong_bytes": false, "path": "tcp", "seconds": 0.5})"};
  for (char reader = 0; const std::string& text : texts) corpus.add(reader++ + text);
}

void write_seeds(const std::filesystem::path& folder) {
  add_messages(Corpus(folder / "message_fuzzer"));
  add_links(Corpus(folder / "link_fuzzer"));
  add_signals(Corpus(folder / "signal_fuzzer"));
  add_streams(Corpus(folder / "stream_fuzzer"));
  add_texts(Corpus(folder / "text_fuzzer"));
}

}  // namespace
}  // namespace kvferry::fuzz

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: fuzz_seeds FOLDER\n", stderr);
    return 2;
  }
  kvferry::fuzz::write_seeds(argv[1]);
}
