// A stand-in accelerator with two devices, whose kernels are those of the CPU.
//
// A copy with non_blocking=True to or from pinned memory is only queued on its stream. It happens
// when that stream is waited for or runs something else, so a missing wait gives wrong values.
// `standin.py` reads the counts and sets the limits.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

extern "C" {
// In the order of `Numbers` in standin.py.
struct Numbers {
  std::atomic<int64_t> bytes_to_host, bytes_to_device, copies, unpinned_bytes, default_stream_bytes;
  std::atomic<int64_t> waits, device_waits, streams, pinned_allocations, queued, used;
  std::atomic<int64_t> most_used{INT64_MAX}, pinning_fails;
} numbers;
}

namespace {
constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2;
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[kDevices] = {};
thread_local bool in_kernel = false;  // A kernel's own copies do not count.

c10::Device device_at(c10::DeviceIndex index) { return {kType, index < 0 ? current_device : index}; }
c10::Stream stream_at(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, device_at(device.index()), id);
}
c10::Stream current_stream(c10::Device device) {
  return stream_at(device, current_streams[device_at(device.index()).index()]);
}

// Memory

std::mutex memory_lock;
std::map<const char*, size_t> device_sizes, pinned_sizes;

void free_on_device(void* memory) {
  std::lock_guard held(memory_lock);
  numbers.used -= device_sizes.extract(static_cast<char*>(memory)).mapped();
  std::free(memory);
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, device_at(-1)};
    TORCH_CHECK_WITH(OutOfMemoryError, numbers.used + int64_t(size) <= numbers.most_used, "acc is out of memory");
    std::lock_guard held(memory_lock);
    auto* memory = static_cast<char*>(std::malloc(size));
    numbers.used += device_sizes[memory] = size;
    return {memory, memory, &free_on_device, device_at(-1)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
} device_allocator;

void free_pinned(void* memory) {
  std::lock_guard held(memory_lock);
  pinned_sizes.erase(static_cast<char*>(memory));
  std::free(memory);
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK(!numbers.pinning_fails, "acc cannot pin memory");
    std::lock_guard held(memory_lock);
    auto* memory = static_cast<char*>(std::aligned_alloc(4096, size / 4096 * 4096 + 4096));
    pinned_sizes[memory] = size;
    ++numbers.pinned_allocations;
    return {memory, memory, &free_pinned, c10::Device(at::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
} pinned_allocator;

bool is_pinned(const void* pointer) {
  std::lock_guard held(memory_lock);
  auto* address = static_cast<const char*>(pointer);
  auto after = pinned_sizes.upper_bound(address);
  return after != pinned_sizes.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

// Streams and events

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto same = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
  same._set_conj(tensor.is_conj());
  same._set_neg(tensor.is_neg());
  return same;
}

struct Copy {
  int64_t number;
  at::Tensor from, to;
};
struct Event {
  c10::Stream stream;
  int64_t last_copy;
};

std::mutex queue_lock;
std::map<std::pair<int, int64_t>, std::deque<Copy>> queues;
std::atomic<int64_t> last_copy;

void run_until(c10::Stream stream, int64_t number = INT64_MAX) {
  std::deque<Copy> done;  // Freeing a tensor may take Python's lock, so ours goes first.
  std::lock_guard held(queue_lock);
  auto& queue = queues[{stream.device_index(), stream.id()}];
  for (; !queue.empty() && queue.front().number <= number; queue.pop_front(), --numbers.queued) {
    on_host(queue.front().to).copy_(on_host(queue.front().from));
    done.push_back(queue.front());
  }
}

void run_until(void* event) {
  if (event) run_until(static_cast<Event*>(event)->stream, static_cast<Event*>(event)->last_copy);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return device_at(-1); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = device_at(device.index()).index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  c10::Stream getStream(c10::Device device) const noexcept override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_at(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<int64_t> last;
    ++numbers.streams;
    return stream_at(device, ++last);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    auto before = current_stream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Event*>(*event);
    *event = new Event{stream, last_copy};
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const c10::Stream&) const override { run_until(event); }
  bool queryEvent(void*) const override { return numbers.queued == 0; }
  void synchronizeEvent(void* event) const override {
    ++numbers.waits;
    run_until(event);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    ++numbers.waits;
    run_until(stream);
  }
  void synchronizeDevice(c10::DeviceIndex) const override { ++numbers.device_waits; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
};
const bool registered =
    (c10::SetAllocator(kType, &device_allocator), at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// Kernels

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kKeys, c10::dtype_or_default(dtype));
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  auto stream = current_stream(to.is_cpu() ? from.device() : to.device());
  if (!in_kernel && from.is_cpu() != to.is_cpu()) {
    bool pinned = is_pinned((to.is_cpu() ? to : from).data_ptr());
    (to.is_cpu() ? numbers.bytes_to_host : numbers.bytes_to_device) += to.nbytes();
    numbers.unpinned_bytes += pinned ? 0 : to.nbytes();
    numbers.default_stream_bytes += stream.id() ? 0 : to.nbytes();
    ++numbers.copies;
    if (non_blocking && pinned) {
      std::lock_guard held(queue_lock);
      queues[{stream.device_index(), stream.id()}].push_back({++last_copy, from, to});
      ++numbers.queued;
      return to;
    }
  }
  run_until(stream);
  on_host(to).copy_(on_host(from));
  return to;
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  auto fresh = empty(size, tensor.scalar_type(), {}, tensor.device(), {}, {});
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  return tensor;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, resize(to, from.sizes(), {}), false);
}

at::Scalar scalar(const at::Tensor& tensor) {
  run_until(current_stream(tensor.device()));
  return on_host(tensor).item();
}

void on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  struct Kernel {
    bool outer = std::exchange(in_kernel, true);
    ~Kernel() { in_kernel = outer; }
  } kernel;
  at::native::cpu_fallback(op, stack);
}
}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", &empty);
  m.impl("empty_strided", &empty_strided);
  m.impl("_copy_from", &copy_from);
  m.impl("_copy_from_and_resize", &copy_from_and_resize);
  m.impl("resize_", &resize);
  m.impl("_local_scalar_dense", &scalar);
  m.impl("as_strided", &at::native::as_strided_tensorimpl);
  m.impl("view", &at::native::view);
  m.impl("_reshape_alias", &at::native::_reshape_alias);
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&on_the_cpu>()); }
// Or a lazy conjugate would be made by a copy that first asks for it to be made.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
