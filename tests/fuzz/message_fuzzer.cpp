#include "fuzz/message_rig.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kvferry::fuzz::MessageRig rig;
  rig.run({data, size});
  rig.wind_up();
  return 0;
}
