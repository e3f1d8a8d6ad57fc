// A device's memory is the host's under another label. This file moves the label, and counts bytes.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <map>
#include <mutex>

#include "devices.h"

namespace simulated {

using at::Tensor;
using c10::DataPtr;
using c10::Storage;

inline std::atomic<int64_t> allocated_bytes[kMostDevices], peak_bytes[kMostDevices];

// Host memory that counts as a device's for as long as this lives.
struct Allocation {
  Allocation(DataPtr memory, size_t size, int device)
      : memory(std::move(memory)), size(size), device(device) {
    const int64_t total = allocated_bytes[device] += size;
    if (total > peak_bytes[device]) peak_bytes[device] = total;
  }
  ~Allocation() { allocated_bytes[device] -= size; }

  DataPtr memory;
  size_t size;
  int device;
};

template <typename Owner>
void destroy(void* owner) {
  delete static_cast<Owner*>(owner);
}

inline DataPtr given_to(c10::Device device, DataPtr memory, size_t size) {
  void* address = memory.get();
  auto* owner = new Allocation(std::move(memory), size, device.index());
  return DataPtr(address, owner, destroy<Allocation>, device);
}

inline DataPtr allocate_on(c10::Device device, size_t size) {
  return given_to(device, c10::GetDefaultCPUAllocator()->allocate(size), size);
}

struct DeviceAllocator : c10::Allocator {
  DataPtr allocate(size_t size) override { return allocate_on(use_device(-1), size); }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
};
inline DeviceAllocator device_allocator;

// Page-locked host memory, which here is only a list of addresses.
struct PinnedAllocator : c10::Allocator {
  struct Block {
    ~Block() { unpin(memory.get()); }
    DataPtr memory;
  };

  static void pin(const void* address, size_t size) {
    std::lock_guard<std::mutex> locked(lock);
    sizes[static_cast<const char*>(address)] = size;
  }
  static void unpin(const void* address) {
    std::lock_guard<std::mutex> locked(lock);
    sizes.erase(static_cast<const char*>(address));
  }
  static bool is_pinned(const void* address) {
    std::lock_guard<std::mutex> locked(lock);
    auto after = sizes.upper_bound(static_cast<const char*>(address));
    if (after == sizes.begin()) return false;
    const auto& [start, size] = *std::prev(after);
    return address < start + size;
  }

  DataPtr allocate(size_t size) override {
    auto* block = new Block{c10::GetDefaultCPUAllocator()->allocate(size)};
    pin(block->memory.get(), size);
    return DataPtr(block->memory.get(), block, destroy<Block>, kHost);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }

  static inline std::mutex lock;
  static inline auto& sizes = *new std::map<const char*, size_t>;  // tensors outlive statics
};
inline PinnedAllocator pinned_allocator;

// A pointer to the memory of `storage` that keeps it alive.
inline DataPtr borrowed(const Storage& storage) {
  return DataPtr(storage.mutable_data(), new Storage(storage), destroy<Storage>, kHost);
}

inline Storage host_alias(const Storage& storage) {
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), borrowed(storage),
                 c10::GetDefaultCPUAllocator(), /*resizable=*/true);
}

inline Storage device_alias(const Storage& storage, c10::Device device) {
  return Storage(Storage::use_byte_size_t(), storage.nbytes(),
                 given_to(device, borrowed(storage), storage.nbytes()), &device_allocator,
                 /*resizable=*/true);
}

inline void copy_layout(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

// A tensor with the dtype and layout of `like`, on the memory and the device of `storage`.
inline Tensor tensor_on(Storage storage, const Tensor& like) {
  const auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), like.dtype());
  copy_layout(made, like);
  return made;
}

// The addresses from a tensor's first byte to its last.
struct Span {
  explicit Span(const Tensor& tensor) {
    int64_t elements = 1;
    for (int64_t dim = 0; dim < tensor.dim(); dim++) {
      elements += (tensor.size(dim) - 1) * tensor.stride(dim);
    }
    begin = uintptr_t(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize();
    end = begin + (tensor.numel() ? elements * tensor.itemsize() : 0);
  }
  explicit Span(const c10::StorageImpl& storage)
      : begin(uintptr_t(storage.data())), end(begin + storage.nbytes()) {}

  bool overlaps(const Span& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }

  uintptr_t begin, end;
};

inline bool has_memory(const Tensor& tensor) {
  return !tensor.numel() || Span(tensor).end <= Span(*tensor.storage().unsafeGetStorageImpl()).end;
}

inline void require_memory(const Tensor& tensor, const std::string& user) {
  TORCH_CHECK(has_memory(tensor), "CUDA error: an illegal memory access: ", user,
              " got a tensor whose storage is freed");
}

// Memory that a storage gains reads as NaN.
inline void resize(c10::StorageImpl& storage, size_t size) {
  DataPtr memory = allocate_on(storage.device(), size);
  const size_t kept = std::min(size, storage.nbytes());
  if (size) std::memset(memory.get(), 0xFF, size);
  if (kept) std::memcpy(memory.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(size);
}

}  // namespace simulated
