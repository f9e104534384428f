#include "transport/tcp/bundle.h"

#include <asio/co_spawn.hpp>
#include <asio/detached.hpp>
#include <asio/post.hpp>
#include <asio/redirect_error.hpp>
#include <asio/use_awaitable.hpp>
#include <asio/write.hpp>

#include <algorithm>
#include <utility>

#include "transport/tcp/connection.h"

namespace kvferry::transport::tcp {
namespace {

using asio::awaitable;
using asio::use_awaitable;

/// A peer that closes its streams says why on the control link, which should be heard first.
constexpr std::chrono::milliseconds kFaultDelay{100};

/// Stands in for the rest of a chunk that has been withdrawn. What is sent from it is zeros.
std::span<std::byte> filler(bool sends) {
  thread_local std::array<std::vector<std::byte>, 2> fillers;
  fillers.at(sends ? 1 : 0).resize(size_t{64} << 10);
  return fillers.at(sends ? 1 : 0);
}

}  // namespace

/// All but `post` belongs to its executor's thread.
class Bundle::Stream : public std::enable_shared_from_this<Stream> {
 public:
  explicit Stream(net::Socket socket)
      : executor_(socket.get_executor()), connection_(std::move(socket)), alarm_(executor_) {}

  template <typename Call>
  void post(const Call& call) {
    asio::post(executor_, [self = shared_from_this(), call] { std::invoke(call, *self); });
  }

  static awaitable<void> run(std::shared_ptr<Stream> self, std::shared_ptr<Bundle> bundle,
                             std::optional<net::Address> address);

  void wake() { alarm_.cancel(); }

  void withdraw(core::ChunkId id, Bundle& bundle) {
    if (!chunk_ || chunk_->id != id || chunk_->pages.empty()) return;
    runs_.divert(filler(bundle.setup_.sends));
    answer(bundle, false);
  }

  void stop() {
    stopped_ = true;
    connection_.socket().shut();
    wake();
  }

 private:
  /// Comes before each chunk, in little-endian order.
  struct Header {
    core::ChunkId id{};
    uint32_t bytes = 0;
    uint32_t packed = 0;
  };

  awaitable<void> connect(const net::Address& address, const Name& name) {
    const asio::ip::tcp::endpoint endpoint(asio::ip::make_address(address.host), address.port);
    if (const std::error_code error = connection_.socket().create(endpoint.protocol()))
      throw std::system_error(error);
    co_await connection_.socket().async_connect(endpoint, use_awaitable);
    const std::array opening{asio::buffer(&net::kTransportMark, 1), asio::buffer(name)};
    co_await asio::async_write(connection_.socket(), opening, use_awaitable);
  }

  awaitable<void> sleep(core::Time until) {
    std::error_code woken;
    alarm_.expires_at(until);
    if (!stopped_) co_await alarm_.async_wait(asio::redirect_error(use_awaitable, woken));
  }

  awaitable<void> send_next(Bundle& bundle) {
    chunk_ = bundle.take(std::nullopt, shared_from_this());
    if (!chunk_) co_return co_await sleep(core::Time::max());
    header_ = {chunk_->id, static_cast<uint32_t>(chunk_->bytes.size()), chunk_->packed ? 1U : 0U};
    Runs header({std::as_writable_bytes(std::span(&header_, 1))});
    runs_ = Runs(chunk_->pages.empty() ? std::vector{chunk_->bytes} : chunk_->pages,
                 chunk_->check_pages);
    co_await connection_.write(header, /*more=*/true);
    co_await connection_.write(runs_, /*more=*/false);
    answer(bundle, true);
  }

  awaitable<void> receive_next(Bundle& bundle) {
    runs_ = Runs({std::as_writable_bytes(std::span(&header_, 1))});
    co_await connection_.read(runs_);
    chunk_ = bundle.take(header_.id, nullptr);
    size_t page_bytes = 0;
    for (size_t run = 0; chunk_ && run < chunk_->pages.size(); ++run)
      page_bytes += chunk_->pages[run].size();
    if (header_.bytes == 0 ||
        header_.bytes > (chunk_ ? chunk_->bytes.size() : 2 * kMaxChunkBytes)) {
      throw std::runtime_error("the sender's chunk does not fit its buffer");
    }
    if (!chunk_) {
      runs_ = Runs::of_filler(filler(false), header_.bytes);
    } else {
      chunk_->bytes = chunk_->bytes.first(header_.bytes);
      chunk_->packed = header_.packed != 0;
      in_pages_ = !chunk_->packed && page_bytes == header_.bytes;
      runs_ = Runs(in_pages_ ? chunk_->pages : std::vector{chunk_->bytes}, chunk_->check_pages);
    }
    co_await connection_.read(runs_);
    answer(bundle, true);
  }

  void answer(Bundle& bundle, bool whole) {
    if (!chunk_) return;
    core::Carried carried = std::exchange(chunk_, std::nullopt)->carried(whole);
    carried.in_pages = in_pages_;
    bundle.report([&] { bundle.carried_.push_back(carried); });
  }

  const asio::any_io_executor executor_;
  Connection connection_;
  asio::steady_timer alarm_;
  std::optional<Chunk> chunk_;
  Header header_;
  Runs runs_;
  bool in_pages_ = false;
  bool stopped_ = false;
};

awaitable<void> Bundle::Stream::run(std::shared_ptr<Stream> self, std::shared_ptr<Bundle> bundle,
                                    std::optional<net::Address> address) {
  const Setup& setup = bundle->setup_;
  std::optional<std::string> trouble;
  bool authentic = false;
  try {
    self->alarm_.expires_after(kOpeningTime);
    self->alarm_.async_wait([self](std::error_code cancelled) {
      if (!cancelled) self->connection_.socket().shut();
    });
    if (address && !self->stopped_) co_await self->connect(*address, setup.name);
    using Side = net::TlsKey::Side;
    co_await self->connection_.authenticate(bundle->key(), address ? Side::kClient : Side::kServer,
                                            setup.encrypts);
    self->alarm_.cancel();
    authentic = true;
    while (!self->stopped_) {
      // Not a conditional expression, whose temporaries g++ 12 destroys twice in a coroutine.
      if (setup.sends) {
        co_await self->send_next(*bundle);
      } else {
        co_await self->receive_next(*bundle);
      }
      co_await asio::post(self->executor_, use_awaitable);  // a turn for the thread's other streams
    }
  } catch (const std::exception& error) {
    trouble = error.what();
  }

  if (authentic) co_await self->sleep(core::Time::clock::now() + kFaultDelay);
  self->stop();
  bundle->report([&] {
    // A stranger's connection is no fault of the channel's, and nor is the want of a further
    // stream.
    const bool needed = authentic || (address && bundle->streams_.front() == self);
    if (needed && !bundle->closing_) bundle->fault_ = trouble;
    if (self->chunk_) bundle->carried_.push_back(self->chunk_->carried(false));
    self->chunk_.reset();
    std::erase(bundle->streams_, self);
    std::erase(bundle->idle_, self);
  });
}

const net::TlsKey& Bundle::key() {
  std::call_once(key_made_, [this] { key_.emplace(setup_.key); });
  return *key_;
}

void Bundle::dial(const net::Address& address, const asio::any_io_executor& executor) {
  start(net::Socket(executor), address);
}

void Bundle::adopt(net::Socket socket) { start(std::move(socket), std::nullopt); }

void Bundle::start(net::Socket socket, std::optional<net::Address> address) {
  const asio::any_io_executor executor = socket.get_executor();
  const std::lock_guard lock(mutex_);
  if (closing_ || streams_.size() == 2 * kMaxStreams) return;
  const auto& stream = streams_.emplace_back(std::make_shared<Stream>(std::move(socket)));
  // Posted, since it would otherwise begin here, under the lock, if this is its thread.
  asio::post(executor, [executor, stream, self = shared_from_this(), address = std::move(address)] {
    asio::co_spawn(executor, Stream::run(stream, self, address), asio::detached);
  });
}

void Bundle::carry(const Chunk& chunk) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back(chunk);
  if (idle_.empty()) return;
  idle_.back()->post(&Stream::wake);
  idle_.pop_back();
}

std::optional<Chunk> Bundle::take(std::optional<core::ChunkId> id,
                                  const std::shared_ptr<Stream>& stream) {
  const std::lock_guard lock(mutex_);
  const auto found = id ? std::ranges::find(waiting_, *id, &Chunk::id) : waiting_.begin();
  if (found == waiting_.end()) {
    if (stream) idle_.push_back(stream);
    return std::nullopt;
  }
  Chunk chunk = std::move(*found);
  waiting_.erase(found);
  return chunk;
}

void Bundle::withdraw(core::ChunkId id) {
  const std::optional<Chunk> chunk = take(id, nullptr);
  const std::lock_guard lock(mutex_);
  if (chunk) return carried_.push_back(chunk->carried(false));
  for (const std::shared_ptr<Stream>& stream : streams_) {
    stream->post([id, self = shared_from_this()](Stream& own) { own.withdraw(id, *self); });
  }
}

void Bundle::close() {
  const std::lock_guard lock(mutex_);
  closing_ = true;
  for (const Chunk& chunk : std::exchange(waiting_, {})) carried_.push_back(chunk.carried(false));
  for (const std::shared_ptr<Stream>& stream : streams_) stream->post(&Stream::stop);
}

void Bundle::report(const std::function<void()>& change) {
  const std::lock_guard lock(mutex_);
  change();
  if (!std::exchange(notified_, true)) setup_.notify();
}

bool Bundle::collect(Outbox& outbox) {
  const std::lock_guard lock(mutex_);
  notified_ = false;
  if (fault_) outbox.fault = std::exchange(fault_, std::nullopt);
  outbox.carried.insert(outbox.carried.end(), carried_.begin(), carried_.end());
  carried_.clear();
  return closing_ && streams_.empty();
}

}  // namespace kvferry::transport::tcp
