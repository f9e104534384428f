#include "metrics/server.h"

#include <asio/io_context.hpp>
#include <asio/read_until.hpp>
#include <asio/steady_timer.hpp>
#include <asio/write.hpp>
#include <fmt/core.h>

#include "base/require.h"
#include "base/text.h"
#include "base/thread.h"
#include "net/socket.h"

namespace kvferry::metrics {
namespace {

constexpr auto kStalledTime = 3 * Server::kBeatTime;
constexpr size_t kMaxRequestBytes = 8192;
/// Few, so that scrapers cannot take the descriptors that peers need.
constexpr int kMaxClients = 32;
constexpr std::chrono::seconds kClientTime{5};

std::string response(std::string_view status, std::string_view body) {
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
      "Content-Length: {}\r\nConnection: close\r\n\r\n{}",
      status, body.size(), body);
}

}  // namespace

/// One request on each connection.
class Server::Http {
 public:
  Http(const Server& server, const net::Address& address)
      : server_(server), acceptor_(context_, address, [this](net::Socket socket) {
          if (seats_.use_count() <= kMaxClients) serve(std::move(socket));
        }) {}

  void run() { context_.run(); }
  void stop() { context_.stop(); }

 private:
  struct Client {
    net::Socket socket;
    asio::steady_timer timer;
    std::shared_ptr<void> seat;
    std::string bytes = {};
  };

  void serve(net::Socket socket) {
    const auto client = std::make_shared<Client>(
        Client{std::move(socket), asio::steady_timer(context_, kClientTime), seats_});
    client->timer.async_wait([client](std::error_code) { client->socket.shut(); });
    const auto finish = [client](std::error_code, size_t) { client->timer.cancel(); };
    asio::async_read_until(client->socket, asio::dynamic_buffer(client->bytes, kMaxRequestBytes),
                           "\r\n\r\n", [this, client, finish](std::error_code error, size_t bytes) {
                             if (error) return finish(error, bytes);
                             client->bytes = server_.answer(client->bytes);
                             asio::async_write(client->socket, asio::buffer(client->bytes), finish);
                           });
  }

  const Server& server_;
  std::shared_ptr<void> seats_ = std::make_shared<char>();
  asio::io_context context_{1};
  net::Acceptor acceptor_;
};

Server::Server(const std::string& address, PageSource page, Hindrance hindrance)
    : page_(std::move(page)),
      hindrance_(std::move(hindrance)),
      last_beat_(core::Time::clock::now()) {
  const net::Address resolved = net::Address::parse(address, "metrics").resolved();
  KVFERRY_REQUIRE(resolved.port != 0,
                  "metrics needs a port other than 0, or no scraper could find it");
  try {
    http_ = std::make_unique<Http>(*this, resolved);
  } catch (const std::system_error& error) {
    throw std::runtime_error(fmt::format("cannot serve metrics on {}: {}", resolved.to_string(),
                                         error.code().message()));
  }
  thread_ = start_thread("kvferry metrics", [this] { http_->run(); });
}

Server::~Server() {
  http_->stop();
  thread_.join();
}

bool Server::is_stalled() const { return silence() >= kStalledTime; }

std::string Server::answer(std::string_view request) const {
  constexpr std::string_view kGet = "GET ";
  if (!request.starts_with(kGet)) return response("400 Bad Request", "only GET is served\n");
  request.remove_prefix(kGet.size());
  const std::string_view path = request.substr(0, request.find_first_of(" ?"));
  if (path == "/metrics") return response("200 OK", page_(is_stalled()));
  if (path != "/healthz" && path != "/readyz")
    return response("404 Not Found", "there are /metrics, /healthz and /readyz\n");
  std::optional<std::string> trouble;
  if (is_stalled()) {
    trouble = fmt::format("stalled: the progress loop has not run for {} s",
                          silence() / std::chrono::seconds(1));
  } else if (path == "/readyz" && hindrance_) {
    trouble = hindrance_();
  }
  return trouble ? response("503 Service Unavailable", printable(*trouble) + '\n')
                 : response("200 OK", "ok\n");
}

}  // namespace kvferry::metrics
