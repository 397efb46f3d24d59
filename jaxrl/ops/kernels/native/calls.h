// A call from XLA. Its C++ wrapper of this interface would add three seconds to each build.
#pragma once

#include <algorithm>
#include <atomic>
#include <thread>

#include "product.h"
#include "xla/ffi/api/c_api.h"

constexpr Index kLeastProductsInPart = 1 << 22;  // Fewer take less time than waking a thread.

struct Refusal {};

inline void require(bool is_true) {
  if (!is_true) throw Refusal();
}

// Its first axis is over groups, each of which has its own weights.
struct Array : XLA_FFI_Buffer {
  Index operator[](Index axis) const { return require(axis < rank), dims[axis]; }

  Index group_size() const {
    Index size = 1;
    for (Index axis = 1; axis < rank; ++axis) size *= dims[axis];
    return size;
  }

  void expect(std::initializer_list<Index> shape,
              XLA_FFI_DataType of = XLA_FFI_DataType_F32) const {
    require(dtype == of && std::equal(shape.begin(), shape.end(), dims, dims + rank));
  }

  // Null if the array is empty.
  template <class T = float>
  T* group(Index g) const {
    return group_size() ? static_cast<T*>(data) + g * group_size() : nullptr;
  }
};

// Its one attribute is an array of integers: the most threads to use, and then the options.
class Call {
 public:
  explicit Call(const XLA_FFI_CallFrame& frame) : f_(frame) {}

  Array argument(Index i) const { return buffer(f_.args.args, f_.args.size, i); }
  Array result(Index i) const { return buffer(f_.rets.rets, f_.rets.size, i); }
  Index results() const { return f_.rets.size; }

  Index option(Index i) const {
    require(f_.attrs.size == 1 && f_.attrs.types[0] == XLA_FFI_AttrType_ARRAY);
    const auto& all = *static_cast<XLA_FFI_Array*>(f_.attrs.attrs[0]);
    require(all.dtype == XLA_FFI_DataType_S64 && i + 1 < Index(all.size));
    return static_cast<int64_t*>(all.data)[i + 1];
  }

  // How many are worth waking for so many tasks, with so many products in all.
  Index threads(Index tasks, Index products) const {
    const Index most = std::min({tasks, option(-1), products / kLeastProductsInPart});
    if (most <= 1) return 1;
    int64_t count = 1;
    XLA_FFI_ThreadPool_NumThreads_Args asked{sizeof asked, nullptr, f_.ctx, &count};
    f_.api->XLA_FFI_ThreadPool_NumThreads(&asked);
    return std::clamp<Index>(count, 1, most);
  }

  // Call `work(task, thread)` for each task. This thread takes any that no other has begun, and so
  // never waits for a pool that is busy.
  template <class Work>
  void share(Index threads, Index tasks, Work work) const {
    if (threads == 1) {
      for (Index task = 0; task < tasks; ++task) work(task, 0);
      return;
    }
    struct Counts {
      std::atomic<Index> begun{0}, done{0}, helpers{0};
    };
    auto help = [counts = std::make_shared<Counts>(), tasks, &work](bool is_caller) {
      const Index thread = is_caller ? 0 : ++counts->helpers;
      for (Index task; (task = counts->begun++) < tasks; ++counts->done) work(task, thread);
      while (is_caller && counts->done < tasks) std::this_thread::yield();
    };
    using Help = decltype(help);
    auto run = [](void* own) { (*std::unique_ptr<Help>(static_cast<Help*>(own)))(false); };
    for (Index i = 1; i < std::min(threads, tasks); ++i) {
      XLA_FFI_ThreadPool_Schedule_Args task{sizeof task, nullptr, f_.ctx, run, new Help(help)};
      f_.api->XLA_FFI_ThreadPool_Schedule(&task);
    }
    help(true);
  }

 private:
  static Array buffer(void** all, Index count, Index i) {
    return require(i < count), Array{*static_cast<XLA_FFI_Buffer*>(all[i])};
  }

  const XLA_FFI_CallFrame& f_;
};

// Run `body`, unless XLA only asks which version of the interface this was built for.
inline XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, void body(Call)) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    auto* asked = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    asked->api_version = {sizeof asked->api_version, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    asked->traits = 0;
    return nullptr;
  }
  auto error = [&](const char* message, XLA_FFI_Error_Code code) {
    XLA_FFI_Error_Create_Args cause{sizeof cause, nullptr, message, code};
    return frame->api->XLA_FFI_Error_Create(&cause);
  };
  try {
    return body(Call(*frame)), nullptr;
  } catch (Refusal) {
    return error("jaxrl's native layer cannot take these shapes",
                 XLA_FFI_Error_Code_INVALID_ARGUMENT);
  } catch (const std::bad_alloc&) {
    return error("no memory for a native layer", XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
  }
}

#define EXPORT(name, body) \
  extern "C" XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { return handle(frame, body); }
