// Loads, stores, atomics and address spaces. Every access is checked for alignment and range.
#include "tests/simulated_gpu/driver/memory.h"

#include "tests/simulated_gpu/ptx/step.h"

namespace simulated_gpu::ptx {
namespace {

// A parameter's address always carries its space.
uint64_t NamedSpace(const Step& s) {
  return s.Has(Mod::shared) ? kSharedSpace : s.Has(Mod::local) ? kLocalSpace : 0;
}

char* Locate(Step& s, uint64_t address, size_t bytes, bool writes) {
  if (NamedSpace(s)) address = NamedSpace(s) + static_cast<uint32_t>(address);
  if (address % bytes != 0) Fail("misaligned address");
  const uint64_t offset = address & ~kSpaceBits, end = offset + bytes;
  Block& block = s.block;
  switch (address & kSpaceBits) {
    case kSharedSpace:
      if (end > (offset < kDynamicSharedStart ? block.program.shared_bytes : block.shared.size())) {
        Fail("outside shared memory");
      }
      return &block.shared[offset];
    case kLocalSpace:
      if (end > block.program.local_bytes) Fail("outside local memory");
      return s.thread.local + offset;
    case kParameterSpace:
      if (writes || end > block.parameters.size()) Fail("bad access to a parameter");
      return const_cast<char*>(&block.parameters[offset]);
    default:
      return BytesForKernel(address, bytes);
  }
}

// Calls `visit` on each register of a vector, or on the one register, with its place in memory.
template <class Visit>
void ForEachElement(Step& s, const Operand& data, uint64_t address, bool writes, Visit visit) {
  const size_t size = s.type.bits / 8, count = std::max<size_t>(1, data.members.size());
  char* bytes = Locate(s, address, size * count, writes);
  if (data.members.empty()) visit(data, bytes, size);
  for (size_t k = 0; k < data.members.size(); ++k) visit(data.members[k], bytes + k * size, size);
}

void Load(Step& s) {
  const auto load = [&](const Value& target, const char* bytes, size_t size) {
    uint64_t x = 0;
    std::memcpy(&x, bytes, size);
    s.Write(target, Extend(x, s.type));
  };
  ForEachElement(s, s.instruction.operands[0], s[1], false, load);
}

void Store(Step& s) {
  const auto store = [&](const Value& source, char* bytes, size_t size) {
    const uint64_t x = s.thread.Read(source);
    std::memcpy(bytes, &x, size);
  };
  ForEachElement(s, s.instruction.operands[1], s[0], true, store);
}

// Operand `first` is the address. Returns what was there.
uint64_t Atomic(Step& s, size_t first) {
  const size_t size = s.type.paired ? 4 : s.type.bits / 8;
  char* bytes = Locate(s, s[first], size, true);
  uint64_t old = 0;
  std::memcpy(&old, bytes, size);
  const uint64_t a = Extend(old, s.type), b = s.Extended(first + 1);
  const uint64_t x = s.Has(Mod::cas) ? (a == b ? s[first + 2] : a) : Reduce(s, a, b);
  std::memcpy(bytes, &x, size);
  return old;
}

void ConvertAddress(Step& s) {
  if (!NamedSpace(s)) return s.Set(s[1]);
  s.Set(s.Word(1) + (s.Has(Mod::to) ? 0 : NamedSpace(s)));
}

void IsInSpace(Step& s) {
  s.Set((s[1] & kSpaceBits) == (s.Has(Mod::param) ? kParameterSpace : NamedSpace(s)));
}

}  // namespace

uint64_t Reduce(const Step& s, uint64_t a, uint64_t b) {
  if (s.Has(Mod::exch)) return b;
  if (s.type.is_float()) {
    if (!s.Has(Mod::add)) Fail("unsupported instruction");
    const auto sum = [&](int shift) {
      return FromReal(ToReal(a >> shift, s.type) + ToReal(b >> shift, s.type), s.type) << shift;
    };
    return sum(0) | (s.type.paired ? sum(16) : 0);
  }
  if (s.Has(Mod::add)) return a + b;
  if (s.Has(Mod::min)) return IsLess(a, b, s.type) ? a : b;
  if (s.Has(Mod::max)) return IsLess(a, b, s.type) ? b : a;
  if (s.Has(Mod::and_)) return a & b;
  if (s.Has(Mod::or_)) return a | b;
  if (s.Has(Mod::xor_)) return a ^ b;
  if (s.Has(Mod::inc)) return a < b ? a + 1 : 0;
  Fail("unsupported instruction");
}

const Handlers& MemoryHandlers() {
  static const auto& table = *new Handlers{
      {"ld", Load},
      {"ldu", Load},
      {"st", Store},
      {"atom", [](Step& s) { s.Set(Atomic(s, 1)); }},
      {"red", [](Step& s) { Atomic(s, 0); }},
      {"cvta", ConvertAddress},
      {"isspacep", IsInSpace},
  };
  return table;
}

}  // namespace simulated_gpu::ptx
