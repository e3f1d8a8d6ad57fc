// The memory of collectives that were not waited for. Nothing else may use what they write, or
// write what they read.
#pragma once

#include <vector>

#include "memory.h"

namespace simulated {

constexpr int64_t kComputeStream = 0;

struct Reservation {
  int64_t stream, number;
  Span span;
  bool is_written;
};

inline std::mutex reservations_lock;
inline auto& reservations = *new std::vector<Reservation>;

// Work on one stream is in order, so it never conflicts with itself.
inline bool conflicts(const Span& span, bool writes, int64_t stream = kComputeStream) {
  std::lock_guard<std::mutex> locked(reservations_lock);
  for (const auto& held : reservations) {
    if (held.stream != stream && (writes || held.is_written) && held.span.overlaps(span)) {
      return true;
    }
  }
  return false;
}

inline void require_unreserved(const Tensor& tensor, bool writes, const std::string& user,
                               int64_t stream = kComputeStream) {
  TORCH_CHECK(!conflicts(Span(tensor), writes, stream), user, writes ? " writes" : " reads",
              " a tensor of a collective that was not waited for");
}

inline void reserve(const Tensor& tensor, bool writes, int64_t stream, int64_t number) {
  require_unreserved(tensor, writes, "A collective", stream);
  std::lock_guard<std::mutex> locked(reservations_lock);
  reservations.push_back({stream, number, Span(tensor), writes});
}

inline void release(int64_t stream, int64_t last_number) {
  std::lock_guard<std::mutex> locked(reservations_lock);
  std::erase_if(reservations, [&](const Reservation& held) {
    return held.stream == stream && held.number <= last_number;
  });
}

}  // namespace simulated
