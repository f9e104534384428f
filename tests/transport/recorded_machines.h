#pragma once

#include <string>
#include <vector>

// The PCI trees of real 8-GPU servers, from the NCCL topology files that their makers publish.

namespace kvferry::test {

struct RecordedDevice {
  int numa_node = -1;
  /// The bus of each switch from the processor down, and then its own. Four digits are a domain.
  std::string steps;
  /// The N of each mlx5_N on it.
  std::vector<int> ports = {};
};

struct RecordedMachine {
  std::vector<RecordedDevice> gpus;
  std::vector<RecordedDevice> nics;
  int gigabits = 0;
};

/// Oracle Cloud's BM.GPU.H100.8, from manifests/topology in oracle-quickstart/oci-hpc-oke.
inline RecordedMachine oracle_h100() {
  return {.gpus = {{0, "08 0d 0f"},
                   {0, "26 2b 2d"},
                   {0, "3d 42 44"},
                   {0, "54 59 5b"},
                   {1, "82 87 89"},
                   {1, "a1 a6 a8"},
                   {1, "b9 be c0"},
                   {1, "d1 d6 d8"}},
          .nics = {{0, "08 0a 0c", {18, 19}},
                   {0, "26 28 2a", {26, 27}},
                   {0, "3d 3f 41", {28, 29}},
                   {0, "54 56 58", {30, 31}},
                   {1, "82 84 86", {32, 33}},
                   {1, "a1 a3 a5", {20, 21}},
                   {1, "b9 bb bd", {22, 23}},
                   {1, "d1 d3 d5", {24, 25}}},
          .gigabits = 200};
}

/// Oracle Cloud's BM.GPU4.8, from the same folder.
inline RecordedMachine oracle_a100() {
  return {.gpus = {{3, "01 03 05 0a 0d 0f"},
                   {3, "01 03 05 11 13 15"},
                   {1, "40 42 44 4d 4f 51"},
                   {1, "40 42 44 4d 52 54"},
                   {7, "7f 81 83 88 8b 8d"},
                   {7, "7f 81 83 8e 90 92"},
                   {5, "bb bd bf d2 d4 d6"},
                   {5, "bb bd bf d2 d8 da"}},
          .nics = {{3, "01 03 05 0a 0c", {18, 19}},
                   {3, "01 03 05 11 16", {26, 27}},
                   {1, "40 42 44 46 48", {28, 29}},
                   {1, "40 42 44 49 4c", {30, 31}},
                   {7, "7f 81 83 88 8a", {32, 33}},
                   {7, "7f 81 83 8e 94", {20, 21}},
                   {5, "bb bd bf c1 c3", {22, 23}},
                   {5, "bb bd bf c4 d1", {24, 25}}},
          .gigabits = 100};
}

/// IBM Cloud's gx3d-160x1792x8h100, from its manual's page "NVIDIA H100 cluster network profile".
inline RecordedMachine ibm_h100() {
  return {.gpus = {{0, "a1 a4"},
                   {0, "ab ae"},
                   {0, "b5 b8"},
                   {0, "bf c2"},
                   {1, "c9 cc"},
                   {1, "d3 d6"},
                   {1, "dd e0"},
                   {1, "e7 ea"}},
          .nics = {{0, "a1 a3", {7}},
                   {0, "ab ad", {6}},
                   {0, "b5 b7", {5}},
                   {0, "bf c1", {4}},
                   {1, "c9 cb", {3}},
                   {1, "d3 d5", {2}},
                   {1, "dd df", {1}},
                   {1, "e7 e9", {0}}},
          .gigabits = 200};
}

/// A server with AMD's GPUs, from tools/topo_expl/models/topo_8p1h_5.xml in ROCm/rccl.
inline RecordedMachine amd_gfx90a() {
  return {.gpus = {{0, "22 2e 30 32"},
                   {0, "22 2e 33 35"},
                   {0, "01 0d 0f 11"},
                   {0, "01 0d 12 14"},
                   {1, "a1 a9 ac ae"},
                   {1, "a1 af b1 b3"},
                   {1, "81 89 8c 8e"},
                   {1, "81 8f 91 93"}},
          .nics = {{0, "22 24 26", {1}},
                   {0, "22 2b 2d", {2}},
                   {0, "01 03 05", {3}},
                   {0, "01 0a 0c", {4}},
                   {1, "a1 a9 ab", {6}},
                   {1, "a1 af b4", {7}},
                   {1, "81 89 8b", {8}},
                   {1, "81 8f 94", {9}}},
          .gigabits = 200};
}

/// Azure's ND A100 v4, from topology/ndv4-topo.xml in Azure/azhpc-images. Each device has a domain
/// of its own, and the file's switches have no real address. It gives no NIC's name or rate.
inline RecordedMachine azure_a100() {
  return {.gpus = {{1, "0001"},
                   {1, "0002"},
                   {0, "0003"},
                   {0, "0004"},
                   {3, "000b"},
                   {3, "000c"},
                   {2, "000d"},
                   {2, "000e"}},
          .nics = {{1, "0101", {0}},
                   {1, "0102", {1}},
                   {0, "0103", {2}},
                   {0, "0104", {3}},
                   {3, "0105", {4}},
                   {3, "0106", {5}},
                   {2, "0107", {6}},
                   {2, "0108", {7}}},
          .gigabits = 200};
}

}  // namespace kvferry::test
