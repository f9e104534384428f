#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace kvferry {

using Seconds = std::chrono::duration<double>;

/// How long a transfer may take, from the call that starts it, unless that call says otherwise.
inline constexpr Seconds kDefaultTimeout{30};

/// Settings of a Node, a Sender or a Receiver.
struct Options {
  /// `host:port` or `[v6]:port`, or several with commas between, of which one serves at a time. It
  /// need not be up yet: transfers wait for it until their deadline.
  std::string coordinator = {};
  /// Required, and equal on both sides. Name the weights, not only the architecture.
  std::string model = {};
  /// The name that the ranks of one replica share. Required when there are several.
  std::string instance = {};
  /// "mapped" (one machine), "ucx", "tcp", "nccl", or "auto": the fastest of the first three that
  /// works, or the one of them that the peer asks for.
  std::string transport = "auto";
  /// The address at which peers reach this node; port 0 takes a free one. Data travels through the
  /// same network interface.
  std::string listen = "127.0.0.1:0";
  /// A peer that stays silent for this long is lost.
  Seconds lease{5};
  /// The most staging memory to take of each kind, host and GPU; 0 chooses.
  int64_t staging_bytes = 0;
  /// The most multiprocessors that one gather or scatter occupies; 0 chooses.
  int max_sms = 0;
  /// Checks every chunk from the source pages to the destination's. On if either side asks.
  bool checksum = false;
  /// Lossless. "on" if either side asks; else "off" if either does; "auto" compresses where the
  /// link proves slower than the codec.
  std::string compression = "auto";
  /// Authenticates and encrypts the control links, whose two ends need one in common. Without this
  /// or `token_file`, it is KVFERRY_TOKEN, or else the file is KVFERRY_TOKEN_FILE.
  std::string token = {};
  /// Without a token, lets in other users and allows listening beyond loopback.
  bool insecure = false;
  /// Where to serve /metrics, /healthz and /readyz, to anyone who can reach it. Empty is nowhere.
  std::string metrics = {};
  /// Where peers are to dial, if not at `listen`, as behind NAT. Port 0 stands for `listen`'s.
  std::string advertise = {};
  /// With a token, whether "tcp" encrypts cache bytes too. On unless both sides say no.
  bool encrypt = true;
  /// As a receiver, take other dtypes and scales than the cache's own, among bfloat16, float16 and
  /// FP8.
  bool convert = false;
  /// In place of `token`: a file of tokens, one a line, which is read again when it changes.
  std::string token_file = {};
};

}  // namespace kvferry
