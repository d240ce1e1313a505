// Branches, calls, and the instructions at which a thread waits for others.
#include "tests/simulated_gpu/ptx/step.h"

namespace simulated_gpu::ptx {
namespace {

void Pass(Thread& thread, const std::vector<Transfer>& transfers) {
  for (auto [from, to, bytes] : transfers)
    std::memcpy(thread.local + to, thread.local + from, bytes);
}

void Call(Step& s) {
  Pass(s.thread, s.instruction.arguments);
  s.thread.returns.push_back(s.thread.next);
  s.thread.next = s.instruction.targets[0];
}

void Exit(Step& s) { s.thread.state = Thread::kFinished; }

void Return(Step& s) {
  if (s.thread.returns.empty()) return Exit(s);
  s.thread.next = s.thread.returns.back();
  s.thread.returns.pop_back();
  Pass(s.thread, s.block.program.code[s.thread.next - 1].results);
}

void WaitForWarp(Step& s) { s.thread.state = Thread::kWaitsForWarp; }

void Barrier(Step& s) {
  s.thread.state = s.Has(Mod::warp) ? Thread::kWaitsForWarp : Thread::kWaitsForBlock;
}

void DoNothing(Step&) {}

}  // namespace

const Handlers& ControlHandlers() {
  static const auto& table = *new Handlers{
      {"bra", [](Step& s) { s.thread.next = s.instruction.targets[0]; }},
      {"brx", [](Step& s) { s.thread.next = s.instruction.targets.at(s.Word(0)); }},
      {"call", Call},
      {"ret", Return},
      {"exit", Exit},
      {"trap", [](Step&) { Fail("the kernel trapped"); }},
      {"bar", Barrier},
      {"barrier", Barrier},
      // warp.cc completes these.
      {"activemask", WaitForWarp},
      {"match", WaitForWarp},
      {"redux", WaitForWarp},
      {"shfl", WaitForWarp},
      {"vote", WaitForWarp},
      // One thread runs at a time, so memory is always in order.
      {"fence", DoNothing},
      {"griddepcontrol", DoNothing},
      {"membar", DoNothing},
      {"nanosleep", DoNothing},
      {"prefetch", DoNothing},
  };
  return table;
}

}  // namespace simulated_gpu::ptx
