#include "transport/signals.h"

#include <cstring>
#include <stdexcept>
#include <vector>

namespace kvferry::transport::signal {

std::string encode(BodyUnion body) {
  EnvelopeT envelope;
  envelope.body = std::move(body);
  flatbuffers::FlatBufferBuilder builder(128);
  builder.Finish(Envelope::Pack(builder, &envelope));
  return {reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize()};
}

BodyUnion decode(std::string_view bytes) {
  std::vector<uint64_t> aligned(bytes.size() / sizeof(uint64_t) + 1);
  std::memcpy(aligned.data(), bytes.data(), bytes.size());
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(aligned.data()), bytes.size());
  if (!VerifyEnvelopeBuffer(verifier)) throw std::runtime_error("the peer sent a damaged signal");
  EnvelopeT envelope;
  GetEnvelope(aligned.data())->UnPackTo(&envelope);
  if (envelope.body.value == nullptr) throw std::runtime_error("the peer sent an unknown signal");
  return std::move(envelope.body);
}

void refuse() { throw std::runtime_error("the peer sent a signal out of turn"); }

}  // namespace kvferry::transport::signal
