// The bytes of a control link: frames in the clear, a TLS session that is damaged on its way, and
// whatever a peer with the token puts inside one.

#include <fuzzer/FuzzedDataProvider.h>

#include <array>

#include "fuzz/promise.h"
#include "net/framing.h"
#include "net/handshake.h"
#include "support/frames.h"

namespace kvferry::fuzz {
namespace {

using Bytes = std::vector<uint8_t>;
using Side = net::Tls::Side;

constexpr size_t kMostMessageBytes = 4096;

/// What a reader has made of a stream: its messages as frames, and why it stopped.
struct Reading {
  std::vector<Bytes> frames;
  std::string error;

  bool operator==(const Reading&) const = default;
};

Reading read(net::Framing& framing, std::span<const uint8_t> stream, size_t step) {
  Reading reading;
  try {
    do {
      const std::span<const uint8_t> piece = stream.first(std::min(step, stream.size()));
      stream = stream.subspan(piece.size());
      framing.check_greeting(piece);
      framing.feed(piece);
      while (const std::optional<core::Message> message = framing.next(kMostMessageBytes))
        reading.frames.push_back(test::frame_of(*message));
    } while (!stream.empty());
  } catch (const TransferError& error) {
    reading.error = error.what();
  }
  return reading;
}

void try_in_the_clear(std::span<const uint8_t> stream, size_t step) {
  net::Framing whole({}, Side::kServer);
  net::Framing cut({}, Side::kServer);
  insist(read(whole, stream, stream.size()) == read(cut, stream, step),
         "where a stream is cut changes nothing");
}

/// Sets of tokens, as bits. A key takes milliseconds to make, so each keyring is made once.
const std::shared_ptr<net::Keyring>& keyring_of(int tokens) {
  static const std::array kKeyrings{
      std::make_shared<net::Keyring>(std::vector<std::string>{"a"}),
      std::make_shared<net::Keyring>(std::vector<std::string>{"b"}),
      std::make_shared<net::Keyring>(std::vector<std::string>{"a", "b"})};
  return kKeyrings.at(tokens - 1);
}

/// Says whether it has changed anything.
bool damage(Bytes& bytes, FuzzedDataProvider& input) {
  const Bytes before = bytes;
  for (int faults = input.ConsumeIntegralInRange(0, 3); faults > 0; --faults) {
    const auto place =
        bytes.begin() + input.ConsumeIntegralInRange<ptrdiff_t>(0, std::ssize(bytes));
    const auto removed = input.ConsumeIntegralInRange<ptrdiff_t>(0, bytes.end() - place);
    const Bytes added = input.ConsumeBytes<uint8_t>(
        input.ConsumeBool() ? removed : input.ConsumeIntegralInRange(0, 64));
    bytes.insert(bytes.erase(place, place + removed), added.begin(), added.end());
  }
  return bytes != before;
}

void try_with_tokens(FuzzedDataProvider& input, size_t step) {
  const int client_tokens = input.ConsumeIntegralInRange(1, 3);
  const int server_tokens = input.ConsumeIntegralInRange(1, 3);
  net::Handshake client(keyring_of(client_tokens), Side::kClient);
  net::Handshake server(keyring_of(server_tokens), Side::kServer);

  // TLS 1.3 has three flights.
  net::Handshake::Step first = client.take({});
  bool damaged = damage(first.out, input);
  net::Handshake::Step second = server.take(first.out);
  damaged |= damage(second.out, input);
  net::Handshake::Step third = client.take(second.out);
  damaged |= damage(third.out, input);
  const net::Handshake::Step last = second.refusal ? second : server.take(third.out);

  const int offered = client_tokens & -client_tokens;
  const bool known = (offered & server_tokens) != 0;
  insist(known || (!third.tls && !last.tls), "no end lets in a stranger");
  insist(damaged || !known || (third.tls && last.tls), "a shared token gets through");
  if (!third.tls || !last.tls) return;

  Bytes plain = input.ConsumeBytes<uint8_t>(input.ConsumeIntegralInRange<size_t>(0, 1024));
  net::Framing in_the_clear({}, Side::kServer);
  in_the_clear.check_greeting(Bytes{0});
  const Reading sent = read(in_the_clear, plain, plain.size());
  Bytes stream;
  third.tls->send(plain, stream);
  damage(stream, input);

  net::Framing framing({keyring_of(server_tokens)}, Side::kServer);
  framing.check_greeting(Bytes{0x16});
  framing.secure(last.tls, last.plain);
  for (const Bytes& frame : read(framing, stream, step).frames) {
    insist(std::count(sent.frames.begin(), sent.frames.end(), frame) > 0,
           "only what was sent arrives");
  }
}

}  // namespace
}  // namespace kvferry::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  const bool with_tokens = input.ConsumeBool();
  const auto step = input.ConsumeIntegralInRange<size_t>(1, 256);
  if (with_tokens) {
    kvferry::fuzz::try_with_tokens(input, step);
  } else {
    kvferry::fuzz::try_in_the_clear(input.ConsumeRemainingBytes<uint8_t>(), step);
  }
  return 0;
}
