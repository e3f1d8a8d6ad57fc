// Registers the simulated device with torch, and gives Python its calls. Its tensors really have
// the device `cuda` and CUDA's dispatch key, so every branch on `is_cuda` goes as on a GPU.
#include <torch/library.h>

#include "hooks.h"
#include "launch.h"

namespace simulated {
namespace {

using c10::DispatchKey;
using torch::CppFunction;
using torch::Library;

// Their one kernel for all devices would call into CUDA's libraries.
const std::set<std::string> kAlsoLaunched = {"aten::copy_", "aten::convolution",
                                             "aten::convolution_backward", "aten::_grouped_mm"};

// The CPU's kernel of a `_foreach_` operator calls the plain operator on each tensor.
void one_by_one(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

void refuse_collective(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK(false, "The simulated NCCL serves only Python's calls, and C++ called ",
              op.schema().name());
}

// Torch drops a library's kernels when the library is destroyed, so it never is.
Library& new_library(Library::Kind kind, const char* space, std::optional<DispatchKey> key) {
  return *new Library(kind, space, key, __FILE__, __LINE__);
}

void register_kernels() {
  Library& aten = new_library(Library::IMPL, "aten", DispatchKey::CUDA);
  Library& c10d = new_library(Library::IMPL, "c10d", DispatchKey::CUDA);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op) continue;
    const std::string full_name = toString(name);
    const bool has_own_kernel = op->hasKernelForDispatchKey(DispatchKey::CPU) ||
                                op->hasKernelForDispatchKey(DispatchKey::CUDA);
    if (!has_own_kernel && !kAlsoLaunched.count(full_name)) continue;
    if (full_name.starts_with("c10d::")) {
      c10d.impl(full_name.c_str(), CppFunction::makeFromBoxedFunction<&refuse_collective>());
    } else if (full_name.starts_with("aten::_foreach_")) {
      aten.impl(full_name.c_str(), CppFunction::makeFromBoxedFunction<&one_by_one>());
    } else if (full_name.starts_with("aten::")) {
      aten.impl(full_name.c_str(), CppFunction::makeFromBoxedFunction<&launch>());
    }
  }
  new_library(Library::IMPL, "_", kWatchKey).fallback(CppFunction::makeFromBoxedFunction<&watch>());
}

Tensor on_host(const Tensor& tensor) {
  require_memory(tensor, "A collective");
  return tensor_on(host_alias(tensor.storage()), tensor);
}

at::Generator generator_of(int64_t device) { return default_generator(device); }

// The calls that take or give torch's objects, as `torch.ops.simulated_gpu`.
void register_calls() {
  Library& calls = new_library(Library::DEF, "simulated_gpu", std::nullopt);
  calls.def("on_host", &on_host);
  calls.def("default_generator", &generator_of);
  calls.def("reserve", &reserve);
}

struct Silent : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

// The other calls, for ctypes. None of them may throw.
extern "C" {

void install() {
  Silent silent;  // a CUDA build reports that its kernels are replaced
  c10::WarningUtils::WarningHandlerGuard quiet(&silent);
  c10::impl::device_guard_impl_registry[size_t(c10::kCUDA)].store(new Guard);
  c10::SetAllocator(c10::kCUDA, &device_allocator, /*priority=*/200);
  auto* hooks = const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks());
  Hooks::torch_has_cuda = hooks->isBuilt();
  new (hooks) Hooks;  // torch has no call that replaces them
  register_kernels();
  register_calls();
}

int count_devices() { return device_count(); }
int get_device() { return current_device; }
void set_device(int index) { current_device = index; }
void make_context(int index) { has_context[index] = true; }
bool context_exists(int index) { return has_context[index]; }

int64_t bytes_allocated(int index) { return allocated_bytes[index]; }
int64_t bytes_at_peak(int index) { return peak_bytes[index]; }
void reset_peak(int index) { peak_bytes[index] = allocated_bytes[index].load(); }
void pin(const void* address, size_t size) { PinnedAllocator::pin(address, size); }
void unpin(const void* address) { PinnedAllocator::unpin(address); }

bool resize_storage(c10::StorageImpl* storage, size_t size) {
  if (conflicts(Span(*storage), /*writes=*/true)) return false;
  resize(*storage, size);
  return true;
}

void listen_to_waits(void (*listener)(const char*)) { on_host_wait = listener; }
int64_t record_event() { return ++last_number; }
bool has_reached(int index, int64_t event) { return reached[index] >= event; }
void advance_to(int index, int64_t event) { advance_device(index, event); }
void release_tensors(int64_t stream, int64_t number) { release(stream, number); }

}  // extern "C"
}  // namespace simulated
