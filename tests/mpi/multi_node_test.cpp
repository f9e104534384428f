// Whole instances as processes under mpirun. Rank 0 is the coordinator; the next four may be
// prefill ranks, and the last four decode ranks. MPI only starts them and keeps them in step.

#include <mpi.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#include <array>
#include <cstdlib>

#include "engine/instances.h"
#include "support/gpu.h"

namespace kvferry::test {
namespace {

constexpr int kRanksPerSide = 4;
constexpr int kLayers = 7;
constexpr int kTokens = 333;

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

/// MPI's own waiting spins, which nine processes on two cores cannot afford.
void finish(MPI_Request request) {
  eventually([&] {
    int done = 0;
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    return done != 0;
  });
}

struct Medium {
  const char* name;
  bool on_gpu;
  bool tcp_only;
  const char* path;
};

void PrintTo(const Medium& medium, std::ostream* out) { *out << medium.name; }

class MultiNode : public testing::TestWithParam<Medium> {
 protected:
  void SetUp() override {
    if (GetParam().on_gpu) {
      KVFERRY_SKIP_WITHOUT_GPU();
    }
    GetParam().tcp_only ? setenv("UCX_TLS", "tcp", 1) : unsetenv("UCX_TLS");
  }

  static void hand_over(const Model& model, const std::vector<Rank>& prefill,
                        const std::vector<Rank>& decode) {
    const Device device = GetParam().on_gpu ? Device::cuda() : Device::host();
    const Case drawn{.model = model,
                     .prefill = {prefill, {Order::kNhd, 16, 64, 0, device}},
                     .decode = {decode, {Order::kHnd, 8, 128, 0, device}},
                     .tokens = {{"kv", {std::vector(kTokens, Fate::kWanted)}}},
                     .pushes = {Portion{}}};

    std::optional<Coordinator> coordinator;
    std::array<char, 64> address{};
    if (world_rank() == 0) coordinator.emplace().address().copy(address.data(), address.size() - 1);
    MPI_Request request{};
    MPI_Ibcast(address.data(), address.size(), MPI_CHAR, 0, MPI_COMM_WORLD, &request);
    finish(request);

    const Options options = options_for(address.data(), "ucx");
    const size_t place = (world_rank() - 1) % kRanksPerSide;
    if (world_rank() > kRanksPerSide) {
      if (place < decode.size())
        DecodeRanks(drawn, {decode[place]}, "request", options).check(GetParam().path);
    } else if (world_rank() > 0 && place < prefill.size()) {
      PrefillRanks(drawn, {prefill[place]}, "request", options).check();
    }
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    finish(request);
  }
};

INSTANTIATE_TEST_SUITE_P(, MultiNode,
                         testing::Values(Medium{"HostOverSharedMemory", false, false, "ucx/sysv"},
                                         Medium{"HostOverTcp", false, true, "ucx/tcp"},
                                         Medium{"GpuOverCudaIpc", true, false, "ucx/cuda_ipc"},
                                         Medium{"GpuOverTcp", true, true, "ucx/tcp"}),
                         [](const auto& medium) { return medium.param.name; });

TEST_P(MultiNode, MhaGoesFromTwoRanksToTwo) {
  hand_over(Model::gqa(kLayers, 8, 256), ranks_of(2, {kLayers}), ranks_of(2, {kLayers}));
}

TEST_P(MultiNode, MlaGoesFromTwoRanksToTwo) {
  hand_over(Model::mla(kLayers), ranks_of(2, {kLayers}), ranks_of(2, {kLayers}));
}

TEST_P(MultiNode, HeadsAndLayersGoFromTp2Pp2ToTp4) {
  hand_over(Model::gqa(kLayers, 8, 256), ranks_of(2, {3, 4}), ranks_of(4, {kLayers}));
}

TEST_P(MultiNode, HeadsAndLayersGoFromTp4ToTp2Pp2) {
  hand_over(Model::gqa(kLayers, 8, 256), ranks_of(4, {kLayers}), ranks_of(2, {4, 3}));
}

/// The coordinator's rank tells the story; the others only speak of failures.
class FailurePrinter final : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed()) std::cerr << "rank " << world_rank() << ": " << result << '\n';
  }
};

// Open MPI leaks as it starts and as it stops. LeakSanitizer is to see what lies between.

void start_mpi(int& argc, char**& argv) {
#ifdef __SANITIZE_ADDRESS__
  const __lsan::ScopedDisabler unchecked;
#endif
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threads);
}

void stop_mpi() {
#ifdef __SANITIZE_ADDRESS__
  __lsan_do_leak_check();  // in place of the one at exit
#endif
  MPI_Finalize();
}

}  // namespace
}  // namespace kvferry::test

#ifdef __SANITIZE_ADDRESS__
extern "C" [[gnu::visibility("default")]] const char* __lsan_default_suppressions() {
  return "leak:libpmix.so";
}
#endif

int main(int argc, char** argv) {
  kvferry::test::start_mpi(argc, argv);
  testing::InitGoogleTest(&argc, argv);
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size != 1 + 2 * kvferry::test::kRanksPerSide) {
    std::cerr << "run this with mpirun -np 9, as CTest does\n";
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  if (kvferry::test::world_rank() != 0) {
    testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
    listeners.Append(new kvferry::test::FailurePrinter);
  }
  const int status = RUN_ALL_TESTS();
  kvferry::test::stop_mpi();
  return status;
}
