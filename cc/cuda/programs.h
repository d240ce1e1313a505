// Which kernels a job needs, and the source of each.
#ifndef TF_OPTIM_CUDA_PROGRAMS_H_
#define TF_OPTIM_CUDA_PROGRAMS_H_

#include "cc/cuda/kernels/entry.h"
#include "cc/host/job.h"

namespace tf_optim::cuda {

// One kernel, before it is compiled.
struct Program {
  enum Kind { kSweep, kTotals, kQuantize, kScalars };  // the files in cc/cuda/kernels

  Kind kind;
  Pass pass = {};
  Signature signature = {};

  bool operator<(const Program& other) const;

  std::string Symbol() const;
  // How many blocks to make room for on a multiprocessor, which limits the registers. Each is to
  // be tried if the one before it spills.
  std::vector<int> ResidentBlocks() const;
  std::string Source(int table_bytes, int resident_blocks) const;
  std::string Description() const;
  int EntryWords() const;
};

// The tasks of a sweep that share a kernel.
struct Batch {
  Program program;
  std::vector<const Task*> tasks;
};

std::vector<Batch> BatchesOf(const Job& job, const Sweep& sweep);

// Each once.
std::vector<Program> ProgramsOf(const Job& job);

}  // namespace tf_optim::cuda

#endif  // TF_OPTIM_CUDA_PROGRAMS_H_
