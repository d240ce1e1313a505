// A kernel, decoded together with the functions that it calls.
#ifndef TF_OPTIM_TESTS_SIMULATED_GPU_PTX_PROGRAM_H_
#define TF_OPTIM_TESTS_SIMULATED_GPU_PTX_PROGRAM_H_

#include <bitset>
#include <iterator>

#include "tests/simulated_gpu/driver/engine.h"
#include "tests/simulated_gpu/ptx/types.h"

namespace simulated_gpu::ptx {

// The top 16 bits of a generic address name its space. A global address has none of them set.
constexpr uint64_t kSpaceBits = uint64_t{0xffff} << 48, kSharedSpace = uint64_t{0x7100} << 48,
                   kLocalSpace = uint64_t{0x7200} << 48, kParameterSpace = uint64_t{0x7300} << 48;
constexpr uint32_t kDynamicSharedStart = 0x10000;
constexpr int kWarpSize = 32;

// These are a thread's first registers. `_` takes results that are discarded.
constexpr const char* kSpecialRegisters[] = {"%tid.x",       "%tid.y",       "%tid.z",
                                             "%ntid.x",      "%ntid.y",      "%ntid.z",
                                             "%ctaid.x",     "%ctaid.y",     "%ctaid.z",
                                             "%nctaid.x",    "%nctaid.y",    "%nctaid.z",
                                             "%laneid",      "%warpid",      "%lanemask_lt",
                                             "%lanemask_le", "%lanemask_gt", "%lanemask_ge",
                                             "%lanemask_eq", "WARP_SZ",      "_"};

// The words after an instruction's name, as PTX spells them, with an underscore where C++ has taken
// the word. One that is not listed, such as a cache hint, is ignored.
// clang-format off
#define PTX_MODIFIERS(X)                                                                           \
  X(lo) X(hi) X(wide) X(cc) X(ftz) X(sat) X(NaN) X(l) X(clamp) X(shiftamt)                         \
  X(rz) X(rm) X(rp) X(rni) X(rzi) X(rmi) X(rpi)                                                    \
  X(shared) X(local) X(param) X(to)                                                                \
  X(eq) X(ne) X(lt) X(le) X(gt) X(ge) X(ls) X(hs) X(equ) X(neu) X(ltu) X(leu) X(gtu) X(geu) X(num) \
  X(finite) X(infinite) X(notanumber) X(number)                                                    \
  X(and_) X(or_) X(xor_) X(add) X(min) X(max) X(exch) X(cas) X(inc) X(popc)                        \
  X(up) X(down) X(bfly) X(any) X(all) X(ballot) X(warp) X(red)
// clang-format on

#define PTX_ENUMERATOR(name) name,
enum class Mod { PTX_MODIFIERS(PTX_ENUMERATOR) kCount };
#undef PTX_ENUMERATOR

// A register plus a constant, or only the constant.
struct Value {
  int reg = -1;
  uint64_t constant = 0;
  bool negated = false;  // a predicate's `!`
};

struct Operand : Value {
  std::vector<Value> members;   // of `{a, b}`
  std::optional<Value> second;  // of `a|b`
};

// An argument or a result of a call, which is copied within local memory.
struct Transfer {
  uint32_t from, to, bytes;
};

class Step;
using Handler = void (*)(Step&);

struct Instruction {
  bool Has(Mod modifier) const { return modifiers[static_cast<int>(modifier)]; }

  Handler handler;
  std::optional<Value> guard;
  std::bitset<static_cast<int>(Mod::kCount)> modifiers;
  Type type, source_type;
  std::vector<Operand> operands;
  std::vector<int> targets;  // of a branch or a call
  std::vector<Transfer> arguments, results;
  std::string name, text;
};

struct Program : Kernel {
  std::vector<Range> Parameters() const override { return parameters; }
  void Run(const Geometry& geometry, const std::vector<char>& parameters) const override;

  std::vector<Instruction> code;
  std::vector<Range> parameters;
  uint32_t shared_bytes = 0, local_bytes = 0;
  uint32_t most_threads = 0;  // from the launch bounds, if it has any
  int registers = std::size(kSpecialRegisters);
};

}  // namespace simulated_gpu::ptx

#endif  // TF_OPTIM_TESTS_SIMULATED_GPU_PTX_PROGRAM_H_
