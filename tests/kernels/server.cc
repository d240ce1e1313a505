// Runs the CPU kernels for a test in another process, which may be of another architecture.
// `Served` in arrays.py is the other end. Numbers are 64-bit, and both ends are little-endian.
//
//   request   phase, threads, the plan's length and text; then the state, inputs and settings, each
//             as a count and, for each array, its DType, rank, shape, size in bytes and data
//   reply     the sums, then the data of the state
#include <cstdio>
#include <cstdlib>
#include <list>
#include <thread>

#include "cc/cpu/run.h"

namespace tf_optim {
namespace {

using Bytes = std::vector<char>;

void Read(void* data, size_t bytes) {
  if (bytes > 0 && std::fread(data, bytes, 1, stdin) != 1) std::exit(0);  // the test has ended
}

int64_t ReadNumber() {
  int64_t number;
  Read(&number, sizeof number);
  return number;
}

Bytes ReadBytes() {
  Bytes bytes(ReadNumber());
  Read(bytes.data(), bytes.size());
  return bytes;
}

std::vector<Array> ReadArrays(std::list<Bytes>& memory) {
  std::vector<Array> arrays(ReadNumber());
  for (Array& array : arrays) {
    array.dtype = static_cast<DType>(ReadNumber());
    array.shape.resize(ReadNumber());
    for (int64_t& length : array.shape) length = ReadNumber();
    array.data = memory.emplace_back(ReadBytes()).data();
  }
  return arrays;
}

void Serve() {
  const auto phase = static_cast<Phase>(ReadNumber());
  const int thread_count = static_cast<int>(ReadNumber());
  const Bytes plan = ReadBytes();
  std::list<Bytes> state, others;
  const Operands operands = {ReadArrays(state), ReadArrays(others), ReadArrays(others)};
  const Job job = MakeJob(ParsePlan({plan.data(), plan.size()}), phase, operands);

  Bytes scratch(job.scratch_bytes);
  std::vector<Sums> sums(job.id_count);
  std::vector<std::thread> threads;
  const auto start = [&](std::function<void()> work) { threads.emplace_back(std::move(work)); };
  cpu::Run(job, scratch.data(), sums.data(), {thread_count, start});
  for (std::thread& thread : threads) thread.join();

  std::fwrite(sums.data(), sizeof(Sums), sums.size(), stdout);
  for (const Bytes& bytes : state) std::fwrite(bytes.data(), 1, bytes.size(), stdout);
  std::fflush(stdout);
}

}  // namespace
}  // namespace tf_optim

int main() {
  for (;;) tf_optim::Serve();
}
