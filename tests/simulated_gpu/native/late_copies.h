// A non-blocking copy to the host arrives when the host next waits for that device. Until then its
// target holds junk, and an operator that uses the target raises.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <list>

#include "memory.h"

namespace simulated {

// A thread has this key while one of its copies is on the way, so its CPU operators are checked.
constexpr auto kWatchKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
// What a kernel leaves out when it calls other operators.
const c10::DispatchKeySet kAboveKernels = c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                          c10::autocast_dispatch_keyset |
                                          c10::DispatchKeySet(kWatchKey);
constexpr int kJunk = 77;

struct LateCopy {
  int64_t number;
  int device;
  Tensor target, values;
};

inline std::recursive_mutex late_lock;
inline auto& late_copies = *new std::list<LateCopy>;
// Copies and events are numbered. A device has come only as far as the host has waited for it.
inline std::atomic<int64_t> last_number = 0, reached[kMostDevices];
inline std::atomic<void (*)(const char*)> on_host_wait = nullptr;

// Takes back the values that were just copied into `target`.
inline void delay_copy(const Tensor& target, int device) {
  Tensor alias = tensor_on(target.storage(), target);
  LateCopy copy{++last_number, device, alias, alias.clone()};
  alias.fill_(kJunk);
  std::lock_guard<std::recursive_mutex> locked(late_lock);
  late_copies.push_back(std::move(copy));
}

template <typename Predicate>
void deliver_if(Predicate has_arrived) {
  std::list<LateCopy> arrived;  // freed after the lock, since freeing a tensor may need the GIL
  std::lock_guard<std::recursive_mutex> locked(late_lock);
  c10::impl::ExcludeDispatchKeyGuard below(kAboveKernels);
  for (auto next = late_copies.begin(); next != late_copies.end();) {
    auto copy = next++;
    if (!has_arrived(*copy)) continue;
    if (has_memory(copy->target)) copy->target.copy_(copy->values);
    arrived.splice(arrived.end(), late_copies, copy);
  }
}

inline void advance_device(int device, int64_t number) {
  deliver_if([&](const LateCopy& copy) { return copy.device == device && copy.number <= number; });
  if (number > reached[device]) reached[device] = number;
}

// For a copy back to the device, which comes after the late copy in the device's own order.
inline void deliver_to(const Tensor& host) {
  deliver_if([&](const LateCopy& copy) { return Span(copy.target).overlaps(Span(host)); });
}

inline void note_wait(const char* reason) {
  if (auto* tell = on_host_wait.load()) tell(reason);
}

inline void host_waits(int device, const char* reason) {
  advance_device(device, last_number);
  note_wait(reason);
}

inline bool returns_view(const c10::FunctionSchema& schema) {
  for (const auto& result : schema.returns()) {
    if (result.alias_info() && !result.alias_info()->isWrite()) return true;
  }
  return false;
}

// Whether an operator reads or writes the elements of its tensors.
inline bool touches_elements(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  return !returns_view(schema) && !name.starts_with("aten::empty") && name != "aten::set_" &&
         name != "aten::resize_" && name != "aten::is_set_to";
}

template <typename Visitor>
void for_each_tensor(const c10::IValue& value, const Visitor& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList()) {
    for (const auto& element : value.toListRef()) for_each_tensor(element, visit);
  }
}

inline void require_arrived(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  const bool is_copy = name == "aten::copy_";
  const bool is_kernel = is_copy || op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
  if (!is_kernel || !touches_elements(op.schema())) return;  // other operators end in kernels
  bool on_device = false, is_early = false;
  std::lock_guard<std::recursive_mutex> locked(late_lock);
  for (const auto& argument : arguments) {
    for_each_tensor(argument, [&](const Tensor& tensor) {
      on_device |= tensor.is_cuda();
      if (!tensor.is_cpu() || !tensor.has_storage()) return;
      for (const auto& copy : late_copies) is_early |= Span(copy.target).overlaps(Span(tensor));
    });
  }
  TORCH_CHECK(!is_early || (on_device && is_copy), name,
              " uses the target of a non-blocking copy to the host that was not waited for");
}

inline bool any_copy_is_late() {
  std::lock_guard<std::recursive_mutex> locked(late_lock);
  return !late_copies.empty();
}

inline void watch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  if (any_copy_is_late()) {
    require_arrived(op, torch::jit::last(*stack, op.schema().arguments().size()));
  } else {
    c10::impl::tls_set_dispatch_key_included(kWatchKey, false);
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kWatchKey), stack);
}

}  // namespace simulated
