// One copy between host pools of one machine.

#include "transport/mapped/page_readers.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "engine/harness.h"

namespace kvferry::test {
namespace {

bool has_reading_thread() {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::getline(std::ifstream(task.path() / "comm"), name);
    if (name == "kvferry read") return true;
  }
  return false;
}

/// The pair checks every byte.
bool reads_pages(int source_page_size, int target_page_size) {
  const Coordinator coordinator;
  Options options = options_for(coordinator.address(), "mapped");
  options.staging_bytes = 0;
  Pair pair({.sending = options,
             .source = {.page_size = source_page_size, .num_pages = 1024 / source_page_size},
             .target = {.page_size = target_page_size, .num_pages = 1024 / target_page_size}});
  EXPECT_EQ(pair.move("r", 1001).path, "mapped/host");
  return has_reading_thread();
}

TEST(PageReaders, OnlyASendersLongRunsAreReadWhereTheyLie) {
  EXPECT_FALSE(reads_pages(16, 128));
  EXPECT_TRUE(reads_pages(128, 64));
  EXPECT_TRUE(reads_pages(128, 1));
}

TEST(PageReaders, WhereTheSystemForbidsItLongRunsGoThroughStaging) {
  // The filter holds for this thread and for those that it starts.
  const std::jthread confined([] {
    std::array<sock_filter, 4> steps{
        {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
         BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
    const sock_fprog filter{steps.size(), steps.data()};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0) {
      GTEST_SKIP() << "needs seccomp";
    }
    EXPECT_FALSE(reads_pages(128, 128));
  });
}

TEST(PageReaders, TheTwoSidesMayBeCutDifferentlyButMustBeAsLong) {
  std::vector<int32_t> from(3000);
  std::iota(from.begin(), from.end(), 0);
  std::vector<iovec> backwards;
  for (size_t i = from.size(); i-- > 0;) backwards.push_back({&from[i], sizeof from[i]});
  std::vector<int32_t> to(from.size());
  const iovec whole{to.data(), to.size() * sizeof to[0]};
  transport::read_process(getpid(), backwards, {whole});
  EXPECT_EQ(to, std::vector(from.rbegin(), from.rend()));

  EXPECT_THROW(transport::read_process(getpid(), backwards, {whole, whole}), std::runtime_error);
  EXPECT_THROW(transport::read_process(getpid(), {{nullptr, whole.iov_len}}, {whole}),
               std::runtime_error);
}

}  // namespace
}  // namespace kvferry::test
