#pragma once

#include <array>
#include <string_view>

#include "bench/run.h"

namespace kvferry::bench {

using Measure = void(Run& run, Results& results);

struct Section {
  std::string_view name;
  std::string_view title;
  Measure* measure;
};

// By their files in sections/.
Measure measure_copies, measure_conversion;
Measure measure_mapped, measure_blocks, measure_ucx, measure_nccl, measure_tcp, measure_link;
Measure measure_layouts, measure_context, measure_fragments, measure_expandable;
Measure measure_streaming, measure_calls, measure_latency;
Measure measure_interference;
Measure measure_scaling, measure_startup;
Measure measure_compression, measure_checksums;
Measure replay_trace;

inline constexpr std::array kSections{
    Section{"copy", "gather and scatter between shuffled pages and a dense buffer", measure_copies},
    Section{"convert", "a gather that makes FP8 of bf16, by the rate of its source",
            measure_conversion},
    Section{"mapped", "two processes, four requests in flight, by mapped memory", measure_mapped},
    Section{"blocks", "the same for vLLM's blocks, many of them adjacent", measure_blocks},
    Section{"ucx", "two processes, four requests in flight, by UCX within a machine", measure_ucx},
    Section{"nccl", "two processes, four requests in flight, by NCCL", measure_nccl},
    Section{"tcp", "two processes, four requests in flight, by TCP and by TLS", measure_tcp},
    Section{"link", "the same, over a link of limited rate", measure_link},
    Section{"layout", "fragmented pages and differing parallelism", measure_layouts},
    Section{"context", "one long request between ranks that interleave single tokens",
            measure_context},
    Section{"fragments", "long requests on ever more scattered pages", measure_fragments},
    Section{"expandable", "pools of CUDA's virtual memory API", measure_expandable},
    Section{"stream", "layers pushed during a prefill 1.5 times as long as the transfer",
            measure_streaming},
    Section{"call", "the time for a call to return", measure_calls},
    Section{"latency", "a short request to a receiver that waits for it", measure_latency},
    Section{"decode", "stand-in decode steps while requests arrive", measure_interference},
    Section{"compression", "\"auto\" beside \"off\" and \"on\"", measure_compression},
    Section{"checksum", "the cost of checksums on the staged paths", measure_checksums},
    Section{"scale", "ten times the tokens, and ten times the concurrent requests",
            measure_scaling},
    Section{"startup", "eight processes that start together", measure_startup}};

inline constexpr Section kTraceSection{
    "trace", "a trace's request lengths between two processes, four in flight", replay_trace};

}  // namespace kvferry::bench
