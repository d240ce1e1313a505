// Comparisons and selection.
#include "tests/simulated_gpu/ptx/step.h"

namespace simulated_gpu::ptx {
namespace {

bool Compare(const Step& s, uint64_t x, uint64_t y, Type type) {
  bool less, equal, unordered = false;
  if (type.is_float()) {
    const double a = ToReal(x, type, s.Has(Mod::ftz)), b = ToReal(y, type, s.Has(Mod::ftz));
    less = a < b;
    equal = a == b;
    unordered = std::isunordered(a, b);
  } else {
    less = IsLess(Extend(x, type), Extend(y, type), type);
    equal = Extend(x, type) == Extend(y, type);
  }
  const bool greater = !less && !equal && !unordered;
  if (s.Has(Mod::eq)) return equal;
  if (s.Has(Mod::ne)) return less || greater;
  if (s.Has(Mod::lt) || s.Has(Mod::lo)) return less;
  if (s.Has(Mod::le) || s.Has(Mod::ls)) return less || equal;
  if (s.Has(Mod::gt) || s.Has(Mod::hi)) return greater;
  if (s.Has(Mod::ge) || s.Has(Mod::hs)) return greater || equal;
  if (s.Has(Mod::equ)) return equal || unordered;
  if (s.Has(Mod::neu)) return !equal;
  if (s.Has(Mod::ltu)) return less || unordered;
  if (s.Has(Mod::leu)) return !greater;
  if (s.Has(Mod::gtu)) return greater || unordered;
  if (s.Has(Mod::geu)) return !less;
  return s.Has(Mod::num) ? !unordered : unordered;
}

// With the predicate in operand 3, if the instruction names an operation.
bool Combine(const Step& s, bool outcome) {
  const bool other = s[3] & 1;
  if (s.Has(Mod::and_)) return outcome && other;
  if (s.Has(Mod::or_)) return outcome || other;
  return s.Has(Mod::xor_) ? outcome != other : outcome;
}

void SetPredicate(Step& s) {
  const bool first = Compare(s, s[1], s[2], s.type);
  const bool second = s.type.paired ? Compare(s, s[1] >> 16, s[2] >> 16, s.type) : !first;
  const bool results[] = {Combine(s, first), Combine(s, second)};
  s.Set(results[0]);
  s.SetSecond(results[1]);
}

void SetNumber(Step& s) {
  const uint64_t truth = s.type.is_float() ? FromReal(1, s.type) : Mask(s.type.bits);
  s.Set(Combine(s, Compare(s, s[1], s[2], s.instruction.source_type)) ? truth : 0);
}

void TestProperty(Step& s) {
  const double x = ToReal(s[1], s.type);
  if (s.Has(Mod::finite)) return s.Set(std::isfinite(x));
  if (s.Has(Mod::infinite)) return s.Set(std::isinf(x));
  if (s.Has(Mod::notanumber)) return s.Set(std::isnan(x));
  if (s.Has(Mod::number)) return s.Set(!std::isnan(x));
  Fail("unsupported instruction");
}

}  // namespace

const Handlers& ComparisonHandlers() {
  static const auto& table = *new Handlers{
      {"setp", SetPredicate},
      {"set", SetNumber},
      {"testp", TestProperty},
      {"selp", [](Step& s) { s.SetMasked(s[3] & 1 ? s[1] : s[2]); }},
  };
  return table;
}

}  // namespace simulated_gpu::ptx
