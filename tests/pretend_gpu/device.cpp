// An "mps" device in the host's memory, for a build of PyTorch that has none. It computes with the
// CPU's kernels, and refuses what a GPU would: tensors of two devices in one operation, and float64.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

using namespace at;
using std::optional;

namespace {

const Device kDevice(kMPS, 0);
const DispatchKeySet kKeys(DispatchKey::MPS);

struct Memory : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* start = bytes ? std::aligned_alloc(64, (bytes + 63) / 64 * 64) : nullptr;
    return {start, start, &std::free, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} memory;

struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kMPS; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kDevice); }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct Hooks : MPSHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasMPS() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

ScalarType allowed(optional<ScalarType> asked) {
  auto type = c10::dtype_or_default(asked);
  TORCH_CHECK_TYPE(type != kDouble && type != kComplexDouble, "MPS has no float64");
  return type;
}

Tensor make(IntArrayRef sizes, optional<ScalarType> type, optional<Layout>, optional<Device>,
            optional<bool>, optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &memory, kKeys, allowed(type), format);
}

Tensor make_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> type,
                    optional<Layout>, optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &memory, kKeys, allowed(type));
}

Tensor on_host(const Tensor& x) {
  if (!x.is_mps()) return x;
  auto start = const_cast<void*>(x.const_data_ptr());
  auto alias = from_blob(start, x.sizes(), x.strides(), x.options().device(kCPU));
  alias._set_conj(x.is_conj());
  alias._set_neg(x.is_neg());
  return alias;
}

Tensor& copy_into(Tensor& to, const Tensor& from, bool) {
  auto alias = on_host(to);
  native::copy_(alias, on_host(from), false);
  return to;
}

const Tensor& resize(const Tensor& x, IntArrayRef sizes, optional<MemoryFormat> format) {
  if (x.sizes() != sizes) x.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  auto bytes = at::detail::computeStorageNbytes(sizes, x.strides(), x.itemsize(), x.storage_offset());
  if (auto* storage = x.storage().unsafeGetStorageImpl(); bytes > storage->nbytes()) {
    auto larger = memory.allocate(bytes);
    std::copy_n((const char*)storage->data(), storage->nbytes(), (char*)larger.get());
    storage->set_data_ptr_noswap(std::move(larger));
    storage->set_nbytes(bytes);
  }
  if (format) x.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return x;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  Tensor same = to;
  return copy_into(same, from, false);
}

Tensor copy_resized(const Tensor& from, const Tensor& to) {
  return copy_from(from, resize(to, from.sizes(), {}), false);
}

Tensor& set_view(Tensor& x, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  x.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  x.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return x;
}

Tensor& set_whole(Tensor& x, Storage storage) {
  return set_view(x, storage, 0, {int64_t(storage.nbytes() / x.itemsize())}, {1});
}

void compute(const c10::OperatorHandle& op, Stack* stack) {
  auto check = [&](const Tensor& x) {
    bool is_allowed = !x.defined() || x.is_mps() || x.dim() == 0 || x.numel() == 0;
    TORCH_CHECK(is_allowed, op.schema().name(), " got tensors of two devices");
  };
  for (auto& each : torch::jit::last(stack, op.schema().arguments().size())) {
    TORCH_CHECK(!each.isGenerator(), op.schema().name(), " got the CPU's generator");
    if (each.isTensor()) check(each.toTensor());
    if (each.isTensorList()) std::ranges::for_each(each.toTensorVector(), check);
  }
  native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

auto computing() { return torch::CppFunction::makeFromBoxedFunction<&compute>(); }

}  // namespace

C10_REGISTER_GUARD_IMPL(MPS, Guard);

TORCH_LIBRARY_IMPL(_, MPS, kernels) { kernels.fallback(computing()); }

TORCH_LIBRARY_IMPL(aten, MPS, kernels) {
  c10::SetAllocator(kMPS, &memory);
  // PyTorch has made its hooks already. Autograd would take a CUDA build's for the accelerator's.
  new (const_cast<MPSHooksInterface*>(&at::detail::getMPSHooks())) Hooks;
  new (const_cast<CUDAHooksInterface*>(&at::detail::getCUDAHooks())) CUDAHooksInterface;

  kernels.impl("empty.memory_format", make);
  kernels.impl("empty_strided", make_strided);
  kernels.impl("copy_", copy_into);
  kernels.impl("_copy_from", copy_from);
  kernels.impl("_copy_from_and_resize", copy_resized);
  kernels.impl("resize_", resize);
  kernels.impl("set_.source_Storage", set_whole);
  kernels.impl("set_.source_Storage_storage_offset", set_view);
  kernels.impl("set_.source_Tensor", native::set_tensor_);
  kernels.impl("as_strided", native::as_strided_tensorimpl);
  kernels.impl("view", native::view);
  kernels.impl("_reshape_alias", native::_reshape_alias);
  kernels.impl("unfold", native::unfold);
  kernels.impl("view_as_real", native::view_as_real);
  kernels.impl("view_as_complex", native::view_as_complex);
  for (auto name : {"convolution", "_convolution", "convolution_backward", "native_group_norm",
                    "native_layer_norm"})
    kernels.impl(name, computing());
}
