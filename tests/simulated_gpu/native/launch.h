// The one kernel that every operator has on the device. It checks the arguments as CUDA would,
// relabels them as the host's, runs the CPU's kernel, and relabels the results.
#pragma once

#include <set>

#include "generator.h"
#include "late_copies.h"
#include "reservations.h"

namespace simulated {

// Their result, or its size, has to reach the host.
const std::set<std::string> kOperatorsThatWait = {
    "aten::_local_scalar_dense", "aten::_unique",       "aten::_unique2",
    "aten::bincount",            "aten::equal",         "aten::masked_select",
    "aten::nonzero",             "aten::unique_consecutive", "aten::unique_dim"};

class Launch {
 public:
  Launch(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op),
        schema_(op.schema()),
        name_(schema_.name()),
        stack_(stack),
        first_(stack.size() - schema_.arguments().size()),
        is_copy_(name_ == "aten::copy_"),
        is_put_(name_ == "aten::_index_put_impl_"),
        touches_elements_(touches_elements(schema_)) {}

  void run() {
    device_ = find_device();
    if (const char* reason = reason_to_wait()) {
      host_waits(device_.index(), reason);
    } else if (is_copy_ && (is_pageable(argument(0)) || is_pageable(argument(1)))) {
      note_wait("copy of memory that is not pinned");  // CUDA may wait, but need not
    }
    const bool is_late = is_copy_ && argument(0).toTensor().is_cpu() && argument(2).toBool();
    if (is_copy_ && argument(1).toTensor().is_cpu()) deliver_to(argument(1).toTensor());
    for (size_t i = 0; i < schema_.arguments().size(); i++) {
      move_to_host(argument(i), schema_.arguments()[i]);
    }
    {
      c10::impl::ExcludeDispatchKeyGuard below(kAboveKernels);
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
      if (is_late) delay_copy(stack_.back().toTensor(), device_.index());
      follow_resizes();
      for (size_t i = first_; i < stack_.size(); i++) move_to_device(stack_[i]);
    }
    if (is_late) c10::impl::tls_set_dispatch_key_included(kWatchKey, true);
  }

 private:
  struct StoragePair {
    Storage on_device, on_host;
    const void* address;
  };
  struct TensorPair {
    Tensor on_device, on_host;
  };

  c10::IValue& argument(size_t index) { return stack_[first_ + index]; }

  // That of the first tensor, or else the one that a factory is asked for.
  c10::Device find_device() {
    std::optional<c10::Device> found;
    for (size_t i = first_; i < stack_.size() && !found; i++) {
      for_each_tensor(stack_[i], [&](const Tensor& tensor) {
        if (!found && tensor.is_cuda()) found = tensor.device();
      });
      if (stack_[i].isDevice() && stack_[i].toDevice().is_cuda()) found = stack_[i].toDevice();
    }
    return use_device(found ? found->index() : -1);
  }

  static bool is_pageable(const c10::IValue& value) {
    const Tensor& tensor = value.toTensor();
    return tensor.is_cpu() && tensor.numel() && !PinnedAllocator::is_pinned(tensor.const_data_ptr());
  }

  const char* reason_to_wait() {
    if (is_copy_) {
      const Tensor &to = argument(0).toTensor(), &from = argument(1).toTensor();
      if (to.is_cuda() == from.is_cuda() || !to.numel() || argument(2).toBool()) return nullptr;
      return to.is_cuda() ? "copy to the device" : "copy to the host";
    }
    if (is_put_ || name_ == "aten::index") return reason_to_wait_for_indices();
    const bool lacks_size = name_ == "aten::repeat_interleave" && stack_.back().isNone();
    return lacks_size || kOperatorsThatWait.count(name_) ? name_.c_str() : nullptr;
  }

  const char* reason_to_wait_for_indices() {
    int indices = 0;
    bool has_mask = false, is_on_host = false;
    for_each_tensor(argument(1), [&](const Tensor& index) {
      indices++;
      has_mask |= index.is_cuda() && index.scalar_type() == c10::kBool;
      is_on_host |= index.is_cpu();
    });
    const bool puts_number = is_put_ && argument(2).toTensor().is_cpu();
    if (puts_number && has_mask && indices == 1) return nullptr;  // torch calls masked_fill_
    if (has_mask) return "indexing by a mask";
    return is_on_host || puts_number ? "copy to the device" : nullptr;
  }

  void move_to_host(c10::IValue& value, const c10::Argument& formal) {
    if (value.isTensor()) {
      value = to_host(value.toTensor(), formal, /*is_listed=*/false);
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      auto list = value.toList().copy();
      for (size_t i = 0; i < list.size(); i++) {
        if (list.get(i).isTensor()) list.set(i, to_host(list.get(i).toTensor(), formal, true));
      }
      value = list;
    } else if (value.isDevice() && value.toDevice().is_cuda()) {
      value = kHost;
    } else if (value.isStorage()) {
      require_same_device(value.toStorage().device(), formal);
      value = to_host(value.toStorage());
    } else if (formal.name() == "generator") {
      auto generator = value.isNone() ? default_generator(device_.index()) : value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
      value = generator.get<DeviceGenerator>()->next_for_host();
    }
  }

  void require_same_device(c10::Device other, const c10::Argument& formal) const {
    TORCH_CHECK(other == device_, "Expected all tensors to be on the same device, but found ",
                device_, " and ", other, " (argument ", formal.name(), " of ", name_, ")");
  }

  Tensor to_host(const Tensor& tensor, const c10::Argument& formal, bool is_listed) {
    if (!tensor.defined()) return tensor;
    const bool writes = formal.alias_info() && formal.alias_info()->isWrite();
    const bool is_number = tensor.dim() == 0 && !is_listed && !writes;
    const bool is_index = is_listed && formal.name() == "indices";
    const bool may_be_elsewhere =
        is_copy_ || name_ == "aten::is_set_to" || (tensor.is_cpu() && (is_number || is_index));
    if (!may_be_elsewhere) require_same_device(tensor.device(), formal);
    if (!tensor.is_cuda()) return tensor;
    if (touches_elements_) {
      require_memory(tensor, name_);
      require_unreserved(tensor, writes, name_);
    }
    for (const auto& pair : tensors_) {
      if (pair.on_device.is_same(tensor)) return pair.on_host;
    }
    tensors_.push_back({tensor, tensor_on(to_host(tensor.storage()), tensor)});
    return tensors_.back().on_host;
  }

  Storage to_host(const Storage& storage) {
    for (const auto& pair : storages_) {
      if (pair.on_device.is_alias_of(storage)) return pair.on_host;
    }
    storages_.push_back({storage, host_alias(storage), storage.data()});
    return storages_.back().on_host;
  }

  // What the kernel did to an alias's memory or layout is done to the tensor itself.
  void follow_resizes() {
    for (auto& pair : storages_) {
      if (pair.on_host.data() == pair.address) continue;
      const size_t size = pair.on_host.nbytes();
      DataPtr memory = pair.on_host.set_data_ptr(DataPtr(nullptr, kHost));
      pair.on_device.set_data_ptr_noswap(given_to(device_, std::move(memory), size));
      pair.on_device.set_nbytes(size);
    }
    for (const auto& [on_device, on_host] : tensors_) {
      Storage storage = to_device(on_host.storage());
      if (!storage.is_alias_of(on_device.storage())) {
        on_device.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
      }
      if (on_device.sizes() != on_host.sizes() || on_device.strides() != on_host.strides() ||
          on_device.storage_offset() != on_host.storage_offset()) {
        copy_layout(on_device, on_host);
      }
    }
  }

  void move_to_device(c10::IValue& value) {
    if (value.isTensor()) {
      value = to_device(value.toTensor());
    } else if (value.isTensorList()) {
      auto list = value.toList();
      for (size_t i = 0; i < list.size(); i++) list.set(i, to_device(list.get(i).toTensor()));
    }
  }

  Tensor to_device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (const auto& pair : tensors_) {
      if (pair.on_host.is_same(tensor)) return pair.on_device;
    }
    if (is_copy_) return tensor;
    if (!returns_view(schema_)) return tensor_on(to_device(tensor.storage()), tensor);
    // A view has its base's keys, also in inference mode.
    Tensor view = at::detail::make_tensor<c10::TensorImpl>(
        c10::TensorImpl::VIEW, to_device(tensor.storage()), tensors_[0].on_device.key_set(),
        tensor.dtype());
    copy_layout(view, tensor);
    return view;
  }

  Storage to_device(const Storage& storage) {
    for (const auto& pair : storages_) {
      if (pair.on_host.is_alias_of(storage)) return pair.on_device;
    }
    storages_.push_back({device_alias(storage, device_), storage, storage.data()});
    return storages_.back().on_device;
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  const std::string& name_;
  torch::jit::Stack& stack_;
  const size_t first_;  // where the arguments begin on the stack, and then the results
  const bool is_copy_, is_put_, touches_elements_;
  c10::Device device_ = kHost;
  std::vector<StoragePair> storages_;
  std::vector<TensorPair> tensors_;
};

inline void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Launch(op, *stack).run();
}

}  // namespace simulated
