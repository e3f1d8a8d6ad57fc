// A device's random generator. Like CUDA's, its state is a seed and an offset, and its numbers
// differ from those that the CPU draws from the same seed.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include <cstring>
#include <memory>
#include <random>

#include "devices.h"

namespace simulated {

class DeviceGenerator : public c10::GeneratorImpl {
 public:
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };

  explicit DeviceGenerator(int device, std::shared_ptr<State> state = std::make_shared<State>())
      : GeneratorImpl(c10::Device(c10::kCUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)),
        state_(std::move(state)) {}

  // What one CPU kernel draws from. The offset moves on.
  at::Generator next_for_host() {
    std::seed_seq words{state_->seed, state_->seed >> 32, state_->offset, state_->offset >> 32};
    uint32_t mixed;
    words.generate(&mixed, &mixed + 1);
    state_->offset += 4;
    return at::detail::createCPUGenerator(mixed);
  }

  void set_current_seed(uint64_t seed) override { *state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_->seed; }
  void set_offset(uint64_t offset) override { state_->offset = offset; }
  uint64_t get_offset() const override { return state_->offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return current_seed();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(state_.get(), bytes.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({int64_t(sizeof(State))}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state_.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }

  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    state_ = static_cast<DeviceGenerator&>(*other).state_;
  }

  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<DeviceGenerator>(device().index(), state_);
  }

 private:
  DeviceGenerator* clone_impl() const override {
    return new DeviceGenerator(device().index(), std::make_shared<State>(*state_));
  }

  std::shared_ptr<State> state_;
};

inline const at::Generator& default_generator(int device) {
  static const auto* all = [] {
    auto* made = new std::vector<at::Generator>;
    for (int index = 0; index < kMostDevices; index++) {
      made->push_back(at::make_generator<DeviceGenerator>(index));
    }
    return made;
  }();
  return all->at(device < 0 ? current_device : device);
}

}  // namespace simulated
