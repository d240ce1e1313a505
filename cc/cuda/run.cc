#include "cc/cuda/run.h"

#include "cc/cuda/launch.h"

namespace tf_optim::cuda {
namespace {

struct EntryWriter {
  Word* next;

  void operator()(int64_t x) { next++->number = x; }
  void operator()(const void* x) { next++->pointer = const_cast<void*>(x); }
  void operator()(int32_t x, int32_t y) {
    next->halves[0] = x;
    next++->halves[1] = y;
  }
};

// Fills tables and launches them. Call Flush after the last Add.
class TableLauncher {
 public:
  TableLauncher(const ActiveStream& stream, const Program& program, int table_bytes,
                const Call& call, Sums* partials)
      : stream_(stream),
        kernel_(stream.Load(program)),
        capacity_(Min(WordsInTable(table_bytes) / program.EntryWords(), kMaxEntries)),
        partial_per_block_(program.kind == Program::kSweep) {
    table_.head.call = call;
    table_.head.partials = partials;
    table_.head.entry_words = program.EntryWords();
  }

  // Makes room for an entry that has `blocks` blocks, at least 1.
  EntryWriter Add(int64_t blocks) {
    TableHead& head = table_.head;
    if (head.count == capacity_ || blocks_ + blocks > kMaxBlocks) Flush();
    head.first_blocks[head.count] = static_cast<uint32_t>(blocks_);
    blocks_ += blocks;
    return {table_.words + head.count++ * head.entry_words};
  }

  void Flush() {
    if (table_.head.count > 0) stream_.Launch(kernel_, blocks_, &table_);
    if (partial_per_block_) table_.head.partials += blocks_;
    table_.head.count = 0;
    blocks_ = 0;
  }

 private:
  const ActiveStream& stream_;
  CUfunc_st* kernel_;
  int capacity_;
  bool partial_per_block_;
  Table<kLargeTableBytes> table_ = {};
  int64_t blocks_ = 0;
};

// The chunks leave their sums in the order of the launches, which is not that of the tasks.
void LaunchSweep(const ActiveStream& stream, const Job& job, const std::vector<Batch>& batches,
                 const Call& call, Sums* partials) {
  for (const Batch& batch : batches) {
    TableLauncher launcher(stream, batch.program, stream.TableBytes(), call, partials);
    for (const Task* task : batch.tasks) {
      const Share share = {task->units, static_cast<int32_t>(task->units_per_chunk)};
      VisitEntry(batch.program.signature, job.tensors[task->tensor], share,
                 launcher.Add(task->chunks));
      partials += task->chunks;
    }
    launcher.Flush();
  }
}

void LaunchTotals(const ActiveStream& stream, const Job& job, const std::vector<Batch>& batches,
                  const Call& call, Sums* partials) {
  TableLauncher launcher(stream, {Program::kTotals}, kSmallTableBytes, call, partials);
  int64_t first_chunk = 0;
  for (const Batch& batch : batches) {
    for (const Task* task : batch.tasks) {
      EntryWriter write = launcher.Add(1);
      write(first_chunk);
      write(static_cast<int32_t>(task->chunks), job.tensors[task->tensor].id);
      first_chunk += task->chunks;
    }
  }
  launcher.Flush();
}

void LoadKernels(const ActiveStream& stream, const Job& job) {
  for (const Program& program : ProgramsOf(job)) stream.Load(program);
}

}  // namespace

void Prepare(const Job& job, void* stream) { LoadKernels(ActiveStream(stream), job); }

void Run(const Job& job, void* scratch, Sums* sums, void* handle) {
  if (job.id_count == 0) return;
  const ActiveStream stream(handle);
  LoadKernels(stream, job);  // all of them first, so that a failure leaves the state as it was
  Call call = job.call;
  call.scratch = static_cast<char*>(scratch);
  call.sums = sums;
  Sums* partials = reinterpret_cast<Sums*>(call.scratch + job.partials);
  stream.Clear(sums, job.id_count * sizeof(Sums));
  for (const Sweep& sweep : job.sweeps) {
    const std::vector<Batch> batches = BatchesOf(job, sweep);
    LaunchSweep(stream, job, batches, call, partials);
    if (SumsOfPass(sweep.pass) > 0) LaunchTotals(stream, job, batches, call, partials);
  }
}

void Copy(void* target, const void* source, size_t bytes, void* stream) {
  ActiveStream(stream).Copy(target, source, bytes);
}

}  // namespace tf_optim::cuda
