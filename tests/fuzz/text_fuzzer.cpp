// Gives any text to each reader of text. The input's first byte chooses the reader.

#include <asio/read.hpp>
#include <asio/write.hpp>
#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "base/text.h"
#include "bench/config.h"
#include "bench/trace.h"
#include "cli/json.h"
#include "coordinator/etcd_json.h"
#include "fuzz/promise.h"
#include "metrics/server.h"
#include "net/socket.h"
#include "net/token.h"

namespace kvferry::fuzz {
namespace {

/// The path of a file in memory, which holds the text until the next call.
std::string as_file(std::string_view text) {
  static const int kFile = memfd_create("input", 0);
  insist(ftruncate(kFile, 0) == 0 && pwrite(kFile, text.data(), text.size(), 0) == std::ssize(text),
         "there is a file");
  return "/proc/self/fd/" + std::to_string(kFile);
}

bool is_printable(std::string_view text) { return printable(text) == text; }

/// A reader may refuse its input, but only with the error that it declares, and legibly.
template <typename Error, typename Read>
void refusing(Read read) {
  try {
    read();
  } catch (const Error& error) {
    insist(is_printable(error.what()), "an error is safe on a terminal");
  }
}

void try_quoting(std::string_view text) {
  const std::string safe = printable(text);
  insist(is_printable(safe) && is_printable(quote(text)), "escaping twice changes nothing");
  for (const char c : safe) insist(static_cast<uint8_t>(c) >= ' ', "no control character is left");
}

void try_addresses(std::string_view text) {
  refusing<std::invalid_argument>([&] {
    for (const net::Address& address : net::Address::parse_list(text, "it")) {
      const net::Address again = net::Address::parse(address.to_string(), "it");
      insist(again.host == address.host && again.port == address.port, "an address reads back");
    }
  });
}

void try_tokens(std::string_view text) {
  refusing<std::invalid_argument>([&] {
    for (const std::string& token : net::read_token_file(as_file(text)))
      insist(!token.empty() && is_printable(token), "a token is a line of text");
  });
}

void try_trace(std::string_view text) {
  refusing<std::runtime_error>([&] {
    for (const int64_t tokens : bench::read_trace(as_file(text), std::nullopt))
      insist(tokens > 0, "a request has tokens");
  });
}

void try_config(std::string_view text) {
  refusing<std::runtime_error>(
      [&] { insist(bench::read_config(as_file(text), 2).token_bytes() > 0, "a token has bytes"); });
}

/// What the two sides of `kvferry link` tell each other.
template <auto parse>
void try_link(std::string_view text) {
  std::string written;
  try {
    written = cli::to_json(parse(text));
  } catch (const std::exception&) {
    return;
  }
  insist(cli::to_json(parse(written)) == written, "what was read reads back");
}

void try_etcd(std::string_view text) {
  namespace etcd = coordinator::etcd_json;
  refusing<coordinator::EtcdError>([&] {
    etcd::from_base64(etcd::value_at(text, "/kvs/0/value").value_or(""));
    etcd::number_of(etcd::value_at(text, "/ID"));
  });
  insist(etcd::from_base64(etcd::base64(std::string(text))) == text, "base64 reads back");
}

void try_http(std::string_view text) {
  static asio::io_context context;
  static const asio::ip::tcp::endpoint kFree =
      asio::ip::tcp::acceptor(context, {asio::ip::address_v4::loopback(), 0}).local_endpoint();
  static const metrics::Server kServer(net::address_of(kFree).to_string(),
                                       [](bool) { return std::string("page\n"); });
  asio::ip::tcp::socket socket(context);
  socket.connect(kFree);
  socket.set_option(net::Socket::linger(true, 0));
  std::error_code ended;
  asio::write(socket, asio::buffer(text), ended);
  socket.shutdown(net::Socket::shutdown_send, ended);
  std::string answer;
  asio::read(socket, asio::dynamic_buffer(answer), ended);
  insist(answer.empty() || answer.starts_with("HTTP/1.1 "), "an answer is HTTP");
}

constexpr std::array<void (*)(std::string_view), 9> kReaders{try_quoting,
                                                             try_addresses,
                                                             try_tokens,
                                                             try_trace,
                                                             try_config,
                                                             try_etcd,
                                                             try_http,
                                                             try_link<cli::parse_introduction>,
                                                             try_link<cli::parse_outcome>};

}  // namespace
}  // namespace kvferry::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using kvferry::fuzz::kReaders;
  if (size == 0) return 0;
  kReaders[data[0] % kReaders.size()]({reinterpret_cast<const char*>(data) + 1, size - 1});
  return 0;
}
