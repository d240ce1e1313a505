// Runs a grid, one block after another. A thread runs alone until it reaches a barrier, a
// collective of its warp, or its end.
#include <cfenv>

#include "tests/simulated_gpu/ptx/step.h"

namespace simulated_gpu::ptx {
namespace {

constexpr char kUnwritten = '\xff';  // a NaN in every format

// TensorFlow's threads flush denormals, and a kernel must do so only where it says .ftz.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

std::array<uint32_t, 3> Coordinates(uint64_t index, const std::array<uint32_t, 3>& sizes) {
  return {uint32_t(index % sizes[0]), uint32_t(index / sizes[0] % sizes[1]),
          uint32_t(index / sizes[0] / sizes[1])};
}

// In the order of kSpecialRegisters.
void FillSpecialRegisters(uint64_t* out, const Geometry& geometry, uint64_t block,
                          uint32_t thread) {
  for (const auto& triple : {Coordinates(thread, geometry.block), geometry.block,
                             Coordinates(block, geometry.grid), geometry.grid}) {
    out = std::copy(triple.begin(), triple.end(), out);
  }
  const uint32_t lane = thread % kWarpSize, own = 1u << lane, below = own - 1;
  const uint32_t rest[] = {lane, thread / kWarpSize, below, below | own, ~(below | own), ~below,
                           own,  kWarpSize};
  std::copy(std::begin(rest), std::end(rest), out);
}

void RunThread(Block& block, Thread& thread) {
  try {
    while (thread.state == Thread::kRunning) {
      ++thread.next;
      Step step(block, thread);
      const Instruction& instruction = step.instruction;
      if (!instruction.guard || thread.Read(*instruction.guard) & 1) instruction.handler(step);
    }
  } catch (const std::exception& fault) {
    Fail(fault.what() + (" at `" + Step(block, thread).instruction.text + "`"));
  }
}

void RunWarp(Block& block, Thread* lanes, int count) {
  do {
    for (int lane = 0; lane < count; ++lane) RunThread(block, lanes[lane]);
  } while (MeetInWarp(block, lanes, count));
}

// Lets the threads at a barrier go on, and tells whether there were any.
bool MeetInBlock(Block& block, std::vector<Thread>& threads) {
  uint32_t waiting = 0, ayes = 0;
  for (Thread& thread : threads) {
    if (thread.state == Thread::kFinished) continue;
    const Step s(block, thread);
    if (thread.state == Thread::kWaitsForWarp) Fail("deadlock at `" + s.instruction.text + "`");
    ++waiting;
    if (s.Has(Mod::red)) ayes += s.Last() & 1;
  }
  for (Thread& thread : threads) {
    if (thread.state == Thread::kFinished) continue;
    thread.state = Thread::kRunning;
    if (Step s(block, thread); s.Has(Mod::red)) {
      s.Set(s.Has(Mod::popc) ? ayes : s.Has(Mod::and_) ? ayes == waiting : ayes != 0);
    }
  }
  return waiting > 0;
}

}  // namespace

void Program::Run(const Geometry& geometry, const std::vector<char>& arguments) const {
  const auto& [grid, shape, dynamic_bytes] = geometry;
  const size_t count = shape[0] * shape[1] * shape[2];
  if (most_threads && count > most_threads) Fail("more threads than its launch bounds allow");
  const DefaultFloatEnvironment environment;
  Block block = {*this, arguments, {}};
  // Shared by all launches, which the driver's lock keeps apart, because it can be large.
  static auto& register_file = *new std::vector<uint64_t>;
  register_file.resize(std::max(register_file.size(), count * registers));
  std::vector<char> locals(count * local_bytes, kUnwritten);
  std::vector<Thread> threads(count);
  for (uint64_t index = 0; index < uint64_t{grid[0]} * grid[1] * grid[2]; ++index) {
    block.shared.assign(dynamic_bytes ? kDynamicSharedStart + dynamic_bytes : shared_bytes,
                        kUnwritten);
    for (size_t k = 0; k < count; ++k) {
      threads[k] = {&register_file[k * registers], locals.data() + k * local_bytes};
      FillSpecialRegisters(threads[k].registers, geometry, index, k);
    }
    do {
      for (size_t first = 0; first < count; first += kWarpSize) {
        RunWarp(block, &threads[first], std::min<size_t>(kWarpSize, count - first));
      }
    } while (MeetInBlock(block, threads));
  }
}

}  // namespace simulated_gpu::ptx
