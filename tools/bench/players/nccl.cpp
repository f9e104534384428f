// A rank that uses NCCL alone, with its default settings, as a yardstick.

#include <algorithm>
#include <functional>
#include <stdexcept>

#include "bench/players/player.h"
#include "transport/nccl/library.h"

namespace kvferry::bench {
namespace {

class NcclPlayer final : public Player {
 public:
  explicit NcclPlayer(const Assignment& assignment) : Player(assignment) {
    if (!sends()) nccl_.check(nccl_.ncclGetUniqueId(&id_), "naming a communicator");
  }

  Greeting greeting() const override { return {std::begin(id_.internal), std::end(id_.internal)}; }

  void meet(const Greeting& peer) override {
    if (sends()) std::ranges::copy(peer, id_.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t joined = nullptr;
    nccl_.check(nccl_.ncclCommInitRankConfig(&joined, 2, id_, sends() ? 0 : 1, &config),
                "joining a communicator");
    communicator_ = {joined, nccl_.ncclCommAbort};
  }

  Reply run(double start_s) override {
    const std::span<std::byte> bytes = pool().bytes();
    if (sends()) sleep_until_s(start_s);
    Timing timing{.called_s = now_s()};
    ncclComm_t communicator = communicator_.get();
    nccl_.check(
        sends()
            ? nccl_.ncclSend(bytes.data(), bytes.size(), ncclUint8, 1, communicator, stream_.get())
            : nccl_.ncclRecv(bytes.data(), bytes.size(), ncclUint8, 0, communicator, stream_.get()),
        "moving data");
    timing.returned_s = now_s();
    gpu::synchronize(stream_.get());
    timing.done_s = now_s();
    return {.timings = {timing}};
  }

 private:
  const transport::NcclLibrary& nccl_ = transport::NcclLibrary::get();
  ncclUniqueId id_{};
  gpu::OwnedStream stream_;
  std::unique_ptr<ncclComm, std::function<void(ncclComm_t)>> communicator_;
};

}  // namespace

std::unique_ptr<Player> make_nccl_player(const Assignment& assignment) {
  return std::make_unique<NcclPlayer>(assignment);
}

std::optional<std::string> nccl_obstacle() {
  try {
    transport::NcclLibrary::get();
    return std::nullopt;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace kvferry::bench
