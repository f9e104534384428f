#pragma once

#include "kvferry/cache.h"
#include "kvferry/coordinator.h"
#include "kvferry/log.h"
#include "kvferry/node.h"
#include "kvferry/receiver.h"
#include "kvferry/sender.h"
