// The parts of the kernels that this compilation includes: all of them, except in a GPU kernel.
//
// That one knows its rule and formats as constants, so the optimiser would drop the other parts in
// the end. Testing `kCompiled` first spares it the work of inlining them.
#ifndef TF_OPTIM_CORE_COMPILED_H_
#define TF_OPTIM_CORE_COMPILED_H_

namespace tf_optim {

struct CompiledParts {
  int only_rule = -1;  // a position in Rules; -1 is all of them
  bool sparse = true;
  bool factored = true;
  bool bfloat16 = true;  // weights, gradients and averages
  bool float16 = true;
  bool narrow_slots = true;
  bool int8_slots = true;
  bool tile_units = true;  // a unit of work is one tile
  bool other_units = true;
};

#ifdef TF_OPTIM_COMPILED_PARTS
constexpr CompiledParts kCompiled = {TF_OPTIM_COMPILED_PARTS};
#else
constexpr CompiledParts kCompiled;
#endif

}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_COMPILED_H_
