// Writes the message fuzzer's first inputs to a folder: whole hand-overs, and every type of
// message.

#include <cstdio>
#include <filesystem>
#include <fstream>

#include "core/samples.h"
#include "fuzz/message_rig.h"
#include "support/frames.h"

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
    const int done = rig_.done_count() + 2;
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

  void save(const std::filesystem::path& path) const {
    std::ofstream file(path, std::ios::binary);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.write(reinterpret_cast<const char*>(input_.data()), std::ssize(input_));
  }

 private:
  void play(const std::vector<uint8_t>& record) {
    rig_.run(record);
    input_.insert(input_.end(), record.begin(), record.end());
  }

  MessageRig rig_;
  std::vector<uint8_t> input_;
};

void write_seeds(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  int count = 0;
  const auto next_path = [&] { return folder / ("seed-" + std::to_string(++count)); };
  for (const bool spelt : {false, true}) {
    Recording recording;
    recording.hand_over(spelt);
    if (!spelt) recording.hand_over(spelt);
    recording.save(next_path());
  }
  for (const auto& [name, message] : test::sample_messages()) {
    Recording recording;
    recording.add(Op::kFromPeer, Role::kSender, recording.hello(Role::kReceiver));
    for (const Op op : {Op::kFromPeer, Op::kFromCoordinator, Op::kToCoordinator}) {
      recording.add(op, Role::kSender, message);
    }
    recording.save(next_path());
  }
}

}  // namespace
}  // namespace kvferry::fuzz

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: message_seeds FOLDER\n", stderr);
    return 2;
  }
  kvferry::fuzz::write_seeds(argv[1]);
}
