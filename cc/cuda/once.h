// Values that are slow to make, and that several threads may ask for at once.
#ifndef TF_OPTIM_CUDA_ONCE_H_
#define TF_OPTIM_CUDA_ONCE_H_

#include <map>
#include <mutex>
#include <optional>

namespace tf_optim::cuda {

// Only threads that want the same key wait for each other. If `make` throws, the next one tries.
template <class Key, class Value>
class OncePerKey {
 public:
  template <class Make>
  const Value& Get(const Key& key, Make&& make) {
    Slot& slot = SlotOf(key);
    const std::lock_guard lock(slot.mutex);
    if (!slot.value) slot.value.emplace(make());
    return *slot.value;
  }

 private:
  struct Slot {
    std::mutex mutex;
    std::optional<Value> value;
  };

  Slot& SlotOf(const Key& key) {
    const std::lock_guard lock(mutex_);
    return slots_[key];
  }

  std::mutex mutex_;
  std::map<Key, Slot> slots_;
};

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_ONCE_H_
