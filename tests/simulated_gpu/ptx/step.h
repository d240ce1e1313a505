// One thread's execution of one instruction. To add an instruction, put its handler in the table of
// the file that has its kind. NVIDIA's "Parallel Thread Execution ISA" defines each.
#ifndef TF_OPTIM_TESTS_SIMULATED_GPU_PTX_STEP_H_
#define TF_OPTIM_TESTS_SIMULATED_GPU_PTX_STEP_H_

#include <map>

#include "tests/simulated_gpu/ptx/program.h"

namespace simulated_gpu::ptx {

struct Block {
  const Program& program;
  const std::vector<char>& parameters;
  std::vector<char> shared;
};

struct Thread {
  uint64_t Read(const Value& value) const {
    if (value.reg < 0) return value.constant;
    return value.negated ? !(registers[value.reg] & 1) : registers[value.reg] + value.constant;
  }

  uint64_t* registers;
  char* local;
  int next = 0;
  enum { kRunning, kWaitsForWarp, kWaitsForBlock, kFinished } state = kRunning;
  bool carry = false;
  std::vector<int> returns = {};
};

class Step {
 public:
  // For the instruction that the thread has just fetched, or waits at.
  Step(Block& block, Thread& thread)
      : block(block),
        thread(thread),
        instruction(block.program.code[thread.next - 1]),
        type(instruction.type) {}

  bool Has(Mod modifier) const { return instruction.Has(modifier); }

  // An operand, as it lies in its register. The destination is operand 0, and an absent one is 0.
  uint64_t operator[](size_t k) const {
    return k < instruction.operands.size() ? thread.Read(instruction.operands[k]) : 0;
  }
  uint64_t Extended(size_t k) const { return Extend((*this)[k], type); }
  uint32_t Word(size_t k) const { return static_cast<uint32_t>((*this)[k]); }
  uint64_t Last() const { return thread.Read(instruction.operands.back()); }

  void Write(const Value& target, uint64_t x) { thread.registers[target.reg] = x; }
  void Set(uint64_t x) { Write(instruction.operands[0], x); }
  // Cuts the result to the width of the instruction's type.
  void SetMasked(uint64_t x) { Set(x & Mask(type.bits)); }
  void SetSecond(uint64_t x) {
    if (const auto& second = instruction.operands[0].second) Write(*second, x);
  }

  Block& block;
  Thread& thread;
  const Instruction& instruction;
  const Type& type;
};

using Handlers = std::map<std::string, Handler>;

const Handlers& BitHandlers();
const Handlers& ComparisonHandlers();
const Handlers& ControlHandlers();
const Handlers& ConversionHandlers();
const Handlers& FloatHandlers();
const Handlers& IntegerHandlers();
const Handlers& MemoryHandlers();

// In memory.cc. The operation that a modifier of `atom`, `red` or `redux` names, on extended
// values.
uint64_t Reduce(const Step& step, uint64_t a, uint64_t b);

// In warp.cc. Completes each collective whose lanes have all arrived, and tells whether any had.
bool MeetInWarp(Block& block, Thread* lanes, int count);

}  // namespace simulated_gpu::ptx

#endif  // TF_OPTIM_TESTS_SIMULATED_GPU_PTX_STEP_H_
