// How many devices there are, which one each thread is on, and which ones the process has used.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <atomic>
#include <cstdlib>
#include <sstream>
#include <string>

namespace simulated {

constexpr int kMostDevices = 16;
constexpr int kUsualDevices = 4;
const c10::Device kHost(c10::kCPU);

// As in CUDA, a new thread starts on device 0, whichever its parent is on.
inline thread_local c10::DeviceIndex current_device = 0;
inline std::atomic<bool> has_context[kMostDevices];

// The variables are read each time, because a forked rank gets its own after the fork.
inline int device_count() {
  const char* asked = std::getenv("SIMULATED_GPUS");
  const int installed = std::min(asked ? std::atoi(asked) : kUsualDevices, kMostDevices);
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return installed;
  std::istringstream list(visible);
  int count = 0;
  for (int index; list >> index && 0 <= index && index < installed; list.ignore()) count++;
  return count;
}

inline void require_device(int index) {
  TORCH_CHECK(0 <= index && index < device_count(), "CUDA error: invalid device ordinal ", index);
}

// The device that work goes to. Using it makes its context. Index -1 is the current device.
inline c10::Device use_device(int index) {
  if (index < 0) index = current_device;
  if (index >= kMostDevices || !has_context[index]) {
    require_device(index);
    has_context[index] = true;
  }
  return c10::Device(c10::kCUDA, index);
}

inline c10::DeviceIndex exchange_device(int index) {
  const c10::DeviceIndex before = current_device;
  if (index >= 0 && index != before) {
    require_device(index);
    current_device = index;
  }
  return before;
}

}  // namespace simulated
