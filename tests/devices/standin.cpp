// A device for torch that stands in for a GPU. Its memory is the host's and its kernels are the CPU's, but as with CUDA
// it refuses to mix with CPU tensors, and autograd runs its backward passes on a thread of its own.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <unordered_set>

namespace {

using at::Tensor;
const c10::Device DEVICE(c10::kPrivateUse1, 0);

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto memory = c10::GetCPUAllocator()->allocate(bytes);
    memory.unsafe_set_device(DEVICE);
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

// One device, with one stream on which everything has always finished.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return DEVICE.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(DEVICE); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// A generator of the device's is one of the CPU's, under another name.
struct Generator final : c10::GeneratorImpl {
  Generator() : GeneratorImpl(DEVICE, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { on_cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return on_cpu.current_seed(); }
  uint64_t seed() override { return on_cpu.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override { on_cpu.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return on_cpu.get_state().getIntrusivePtr(); }
  Generator* clone_impl() const override {
    auto* copy = new Generator;
    copy->on_cpu = on_cpu.clone();
    return copy;
  }
  at::Generator on_cpu = at::detail::createCPUGenerator();
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    auto memory = allocator.allocate(bytes);
    if (auto kept = std::min(bytes, storage.nbytes())) std::memcpy(memory.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

const bool registered = [] {
  c10::SetAllocator(DEVICE.type(), &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

// The same memory under another device's name. It keeps `owner` alive.
c10::DataPtr relabelled(const c10::Storage& owner, c10::Device device) {
  auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  return {owner.mutable_data(), new c10::Storage(owner), release, device};
}

c10::Storage storage_on(c10::Device device, const c10::Storage& owner) {
  auto* grower = device.is_cpu() ? c10::GetCPUAllocator() : &allocator;
  return {c10::Storage::use_byte_size_t(), owner.nbytes(), relabelled(owner, device), grower, /*resizable=*/true};
}

void copy_geometry(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor laid_over(c10::Storage storage, const Tensor& like) {
  c10::InferenceMode as_the_original(like.is_inference());
  c10::DispatchKeySet keys(storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1);
  if (like._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  copy_geometry(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// One call of a CPU kernel: each of the device's tensors gets a twin on the CPU, which shares its memory.
class Call {
 public:
  Tensor to_cpu(const Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_privateuseone()) {
      has_cpu_operand |= tensor.defined() && tensor.dim() > 0;
      return tensor;
    }
    for (const auto& [own, twin] : twins_)
      if (own.is_same(tensor)) return twin;
    return twins_.emplace_back(tensor, laid_over(storage_on(c10::kCPU, tensor.storage()), tensor)).second;
  }

  Tensor to_device(const Tensor& result) const {
    if (!result.defined() || !result.is_cpu()) return result;
    for (const auto& [own, twin] : twins_)
      if (twin.is_same(result)) return own;
    for (const auto& [own, twin] : twins_)
      if (twin.is_alias_of(result)) return laid_over(own.storage(), result);
    return laid_over(storage_on(DEVICE, result.storage()), result);
  }

  // A kernel may resize a tensor that it writes to.
  void follow_resizes() const {
    for (const auto& [own, twin] : twins_) {
      if (twin.storage().data() != own.storage().data()) {
        own.storage().set_data_ptr_noswap(relabelled(twin.storage(), DEVICE));
        own.storage().set_nbytes(twin.storage().nbytes());
      }
      if (!own.sizes().equals(twin.sizes()) || !own.strides().equals(twin.strides())) copy_geometry(own, twin);
    }
  }

  bool has_cpu_operand = false;

 private:
  std::vector<std::pair<Tensor, Tensor>> twins_;
};

template <class Convert>
c10::IValue converted(const c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) return convert(value.toTensor());
  if (value.isGenerator()) {
    auto generator = value.toGenerator();
    TORCH_CHECK(generator.device() == DEVICE, "Expected a 'standin' device type for generator but found 'cpu'");
    return generator.get<Generator>()->on_cpu;
  }
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); ++at) list.set(at, converted(list.get(at), convert));
  return list;
}

// Those that take indices from the CPU on CUDA too.
const std::unordered_set<std::string> MAY_MIX = {"aten::index", "aten::_index_put_impl_", "aten::equal"};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  Call call;
  for (auto argument = stack->end() - schema.arguments().size(); argument != stack->end(); ++argument)
    *argument = converted(*argument, [&](const Tensor& tensor) { return call.to_cpu(tensor); });
  TORCH_CHECK(!call.has_cpu_operand || MAY_MIX.count(schema.name()),
              "Expected all tensors to be on the same device, but found at least two devices, ", DEVICE,
              " and cpu! (in ", schema.name(), ")");
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  call.follow_resizes();
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result)
    *result = converted(*result, [&](const Tensor& tensor) { return call.to_device(tensor); });
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  Call call;
  call.to_cpu(target).copy_(call.to_cpu(source));
  return target;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef sizes, at::IntArrayRef strides) {
  return at::native::set_storage_cpu_(tensor, std::move(storage), offset, sizes, strides);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", copy_from);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  // These have a generic kernel, which would be chosen before the fallback.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "mse_loss",
                    "smooth_l1_loss"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
}
