// Integer arithmetic.
#include "tests/simulated_gpu/ptx/step.h"

namespace simulated_gpu::ptx {
namespace {

using Wide = unsigned __int128;

void SetSum(Step& s, uint64_t a, uint64_t b, bool carry) {
  const uint64_t mask = Mask(s.type.bits);
  const Wide sum = Wide{a & mask} + (b & mask) + carry;
  if (s.Has(Mod::cc)) s.thread.carry = sum >> s.type.bits;
  s.SetMasked(static_cast<uint64_t>(sum));
}

void Subtract(Step& s, bool borrow) {
  const uint64_t a = s[1] & Mask(s.type.bits), b = s[2] & Mask(s.type.bits);
  if (s.Has(Mod::cc)) s.thread.carry = Wide{a} < Wide{b} + borrow;
  s.SetMasked(a - b - borrow);
}

// A plain product has no third operand, which then reads as 0.
void MultiplyAdd(Step& s, bool carry) {
  const uint64_t a = s.Extended(1), b = s.Extended(2);
  if (s.Has(Mod::wide)) return s.Set((a * b + s[3]) & Mask(2 * s.type.bits));
  const Wide product = s.type.is_signed() ? Wide(__int128{int64_t(a)} * int64_t(b)) : Wide{a} * b;
  SetSum(s, static_cast<uint64_t>(s.Has(Mod::hi) ? product >> s.type.bits : product), s[3], carry);
}

// A GPU does not trap on a divisor of 0, or on an overflow.
uint64_t Quotient(const Step& s) {
  const uint64_t a = s.Extended(1), b = s.Extended(2);
  if (b == 0) return ~uint64_t{0};
  if (!s.type.is_signed()) return a / b;
  return int64_t(b) == -1 ? -a : int64_t(a) / int64_t(b);
}

bool FirstIsLess(const Step& s) { return IsLess(s.Extended(1), s.Extended(2), s.type); }

}  // namespace

const Handlers& IntegerHandlers() {
  static const auto& table = *new Handlers{
      {"add", [](Step& s) { SetSum(s, s[1], s[2], false); }},
      {"addc", [](Step& s) { SetSum(s, s[1], s[2], s.thread.carry); }},
      {"sub", [](Step& s) { Subtract(s, false); }},
      {"subc", [](Step& s) { Subtract(s, s.thread.carry); }},
      {"mul", [](Step& s) { MultiplyAdd(s, false); }},
      {"mul24", [](Step& s) { MultiplyAdd(s, false); }},
      {"mad", [](Step& s) { MultiplyAdd(s, false); }},
      {"madc", [](Step& s) { MultiplyAdd(s, s.thread.carry); }},
      {"div", [](Step& s) { s.SetMasked(Quotient(s)); }},
      {"rem", [](Step& s) { s.SetMasked(s[1] - Quotient(s) * s[2]); }},
      {"abs", [](Step& s) { s.SetMasked(int64_t(s.Extended(1)) < 0 ? -s[1] : s[1]); }},
      {"neg", [](Step& s) { s.SetMasked(-s[1]); }},
      {"min", [](Step& s) { s.SetMasked(FirstIsLess(s) ? s[1] : s[2]); }},
      {"max", [](Step& s) { s.SetMasked(FirstIsLess(s) ? s[2] : s[1]); }},
  };
  return table;
}

}  // namespace simulated_gpu::ptx
