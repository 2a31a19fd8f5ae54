// A CUDA device for a CPU-only torch. Its memory is the host's under another label, and its kernels are the CPU's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

using at::Tensor;
using namespace c10;

// Python reads and writes these.
extern "C" {
std::atomic<int64_t> total_bytes, allocated_bytes, peak_bytes;
std::atomic<int64_t> sync_debug_mode;  // As in torch.cuda.set_sync_debug_mode: 0 is silent, 1 warns, 2 raises.
}

namespace {

// What an operator allows and does. The same numbers are in operators.py.
enum Trait { TAKES_HOST_SCALARS = 1, INDEXES = 2, COPIES = 4, SYNCHRONIZES = 8, LOOKS_AT_DEVICE = 16 };

Device gpu(kCUDA, 0);  // The only one that this process may use.
DeviceIndex device_count = 1;
at::Generator generator;

// Memory

// The memory of a host storage, labelled as the device's and counted until it is freed.
DataPtr adopt(const Storage& host) {
  int64_t wanted = allocated_bytes + host.nbytes();
  TORCH_CHECK_WITH(OutOfMemoryError, wanted <= total_bytes, "CUDA out of memory. Tried to allocate ", host.nbytes(), " B.");
  allocated_bytes += host.nbytes();
  peak_bytes = std::max<int64_t>(peak_bytes, wanted);
  auto release = [](void* context) {
    std::unique_ptr<Storage> owner(static_cast<Storage*>(context));
    allocated_bytes -= owner->nbytes();
  };
  return DataPtr(host.mutable_data(), new Storage(host), release, gpu);
}

struct DeviceAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    return adopt(Storage(Storage::use_byte_size_t(), bytes, GetDefaultCPUAllocator()));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} allocator;

// What torch asks about the device. All work is done at once, so no stream or event ever waits.

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return gpu; }
  Device exchangeDevice(Device) const override { return gpu; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, gpu); }
  Stream getDefaultStream(Device) const override { return getStream(gpu); }
  Stream getNewStream(Device, int) const override { return getStream(gpu); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(gpu); }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
} guard;

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return gpu.index(); }
  Allocator* getPinnedMemoryAllocator() const override { return GetDefaultCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return &allocator; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return generator; }
};

// Operators

// For one call: host tensors over the memory of its device tensors, and the way back.
class Aliases {
 public:
  Storage to_host(const Storage& storage) {
    for (auto& [device, host] : storages)
      if (device.is_alias_of(storage)) return host;
    DataPtr memory(storage.mutable_data(), Device(kCPU));
    Storage host(Storage::use_byte_size_t(), storage.nbytes(), std::move(memory), GetDefaultCPUAllocator(), true);
    storages.emplace_back(storage, host);
    return host;
  }

  Storage to_device(const Storage& storage) {
    for (auto& [device, host] : storages)
      if (host.is_alias_of(storage)) return device;
    Storage device(Storage::use_byte_size_t(), storage.nbytes(), adopt(storage), &allocator, true);
    storages.emplace_back(device, storage);
    return device;
  }

  Tensor to_host(const Tensor& tensor) {
    for (auto& [given, host] : tensors)
      if (given.is_same(tensor)) return host;
    Tensor host = tensor.is_cuda() ? view(tensor, to_host(tensor.storage()), DispatchKey::CPU) : tensor;
    tensors.emplace_back(tensor, host);
    return host;
  }

  Tensor to_device(const Tensor& tensor) {
    for (auto& [given, host] : tensors)
      if (host.is_same(tensor)) return given;
    return view(tensor, to_device(tensor.storage()), DispatchKey::CUDA);
  }

  // `resize_`, `set_` and `out=` have changed the aliases, and the originals must follow.
  void update_originals() {
    for (auto& [device, host] : storages) {
      if (device.data() == host.data()) continue;
      device.set_data_ptr_noswap(adopt(host));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [given, host] : tensors) {
      if (!given.is_cuda()) continue;
      Storage storage = to_device(host.storage());
      if (!storage.is_alias_of(given.storage())) given.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      bool same_shape = given.sizes() == host.sizes() && given.strides() == host.strides();
      if (!same_shape || given.storage_offset() != host.storage_offset()) copy_layout(host, given);
    }
  }

 private:
  static void copy_layout(const Tensor& from, const Tensor& to) {
    to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  }

  static Tensor view(const Tensor& like, Storage storage, DispatchKey key) {
    Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
    copy_layout(like, tensor);
    tensor._set_conj(like.is_conj());
    tensor._set_neg(like.is_neg());
    return tensor;
  }

  std::vector<std::pair<Storage, Storage>> storages;
  std::vector<std::pair<Tensor, Tensor>> tensors;
};

// An argument or a result, with each tensor in it converted.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  impl::GenericList converted(value.toList().elementType());
  for (const IValue& item : value.toListRef()) converted.push_back(map_tensors(item, convert));
  return converted;
}

// While it lives, the CPU's kernels draw from the device's generator.
struct DeviceDraws {
  DeviceDraws() { swap_states(); }
  ~DeviceDraws() { swap_states(); }
  static void swap_states() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    Tensor state = host.get_state();
    host.set_state(generator.get_state());
    generator.set_state(state);
  }
};

// The CUDA kernel of any operator: it checks the arguments as CUDA would, and calls the CPU's kernel.
class Kernel : public OperatorKernel {
 public:
  explicit Kernel(int traits) : traits(traits) {}

  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    const auto& arguments = op.schema().arguments();
    size_t first = stack->size() - arguments.size();
    bool waits = (traits & SYNCHRONIZES) || ((traits & COPIES) && is_blocking_transfer(&(*stack)[first]));
    Aliases aliases;
    for (size_t n = 0; n < arguments.size(); n++) {
      IValue& value = (*stack)[first + n];
      bool are_indices = (traits & INDEXES) && value.isOptionalTensorList();
      TORCH_CHECK(!value.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
      if (value.isDevice()) {
        TORCH_CHECK(!value.toDevice().has_index() || value.toDevice() == gpu, value.toDevice(), " is another rank's");
        value = Device(kCPU);
      }
      if (value.isStorage()) value = aliases.to_host(value.toStorage());
      value = map_tensors(value, [&](const Tensor& tensor) {
        TORCH_CHECK(tensor.is_cuda() || are_indices || may_be_on_host(arguments[n], tensor),
                    "Expected all tensors to be on the same device, but found ", gpu, " and cpu (argument ",
                    arguments[n].name(), " of ", op.schema().name(), ")");
        // Host indices are copied over, and the size of a mask's result has to be read back.
        if (are_indices && (tensor.is_cpu() || tensor.scalar_type() == kBool)) waits = true;
        return aliases.to_host(tensor);
      });
    }
    if (waits) report_wait(op);
    call_on_host(op, stack);
    aliases.update_originals();
    for (size_t n = first; n < stack->size(); n++)
      (*stack)[n] = map_tensors((*stack)[n], [&](const Tensor& tensor) { return aliases.to_device(tensor); });
  }

 private:
  // The arguments are those of copy_(self, src, non_blocking).
  static bool is_blocking_transfer(const IValue* arguments) {
    const Tensor& self = arguments[0].toTensor();
    return self.numel() && self.device() != arguments[1].toTensor().device() && !arguments[2].toBool();
  }

  bool may_be_on_host(const Argument& argument, const Tensor& tensor) const {
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    return (traits & COPIES) || ((traits & TAKES_HOST_SCALARS) && tensor.dim() == 0 && !is_written);
  }

  static void report_wait(const OperatorHandle& op) {
    TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation: ", op.schema().name());
    if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation: ", op.schema().name());
  }

  static void call_on_host(const OperatorHandle& op, Stack* stack) {
    impl::ExcludeDispatchKeyGuard excluded(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    std::optional<DeviceDraws> draws;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) draws.emplace();
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }

  int traits;
};

}  // namespace

extern "C" {

void add_device(int index, int count, GeneratorImpl* draws) {
  gpu = Device(kCUDA, index);
  device_count = count;
  generator = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(draws));
  SetAllocator(kCUDA, &allocator);
  impl::DeviceGuardImplRegistrar(kCUDA, &guard);
  // torch looks for CUDA's hooks once, as it is imported, and keeps an object that says there is no CUDA. Ours takes
  // its place, so that a process forked after the import can have the device too.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
}

// Operators with no CPU kernel are made of others. They need none here, unless they choose those by the device.
void add_kernel(const char* name, int traits) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  auto op = Dispatcher::singleton().findSchema(torch::jit::parseName(std::string("aten::") + name));
  if (op && (op->hasKernelForDispatchKey(DispatchKey::CPU) || (traits & LOOKS_AT_DEVICE)))
    library->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(traits)));
}

void resize_storage(StorageImpl* storage, size_t bytes) {
  DataPtr memory = allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) allocator.copy_data(memory.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(memory));
  storage->set_nbytes(bytes);
}
}
