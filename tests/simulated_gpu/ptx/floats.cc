// Floating-point arithmetic, and conversions. Approximate instructions, such as ex2.approx, are as
// exact as the host's library.
#include <cfenv>

#include "tests/simulated_gpu/ptx/step.h"

namespace simulated_gpu::ptx {
namespace {

// Gives the host the instruction's rounding mode while it lives.
class Rounding {
 public:
  explicit Rounding(const Step& s)
      : mode_(s.Has(Mod::rz)   ? FE_TOWARDZERO
              : s.Has(Mod::rm) ? FE_DOWNWARD
              : s.Has(Mod::rp) ? FE_UPWARD
                               : FE_TONEAREST) {
    if (mode_ != FE_TONEAREST) std::fesetround(mode_);
  }
  ~Rounding() {
    if (mode_ != FE_TONEAREST) std::fesetround(FE_TONEAREST);
  }

 private:
  int mode_;
};

uint64_t Result(const Step& s, double x) {
  if (s.Has(Mod::sat)) x = x > 1 ? 1 : x > 0 ? x : 0;
  return FromReal(x, s.type, s.Has(Mod::ftz));
}

// Applies a function of three operands to each half of a pair, or to the one value. float32 is
// computed as such, and every other type in float64.
template <class Function>
void Compute(Step& s, Function function) {
  const Rounding rounding(s);
  uint64_t result = 0;
  for (int shift = 0; shift <= (s.type.paired ? 16 : 0); shift += 16) {
    const auto real = [&](int k) { return ToReal(s[k] >> shift, s.type, s.Has(Mod::ftz)); };
    const volatile double a = real(1);
    const double b = real(2), c = real(3);
    const volatile double x =
        s.type.bits == 32 ? function(float(a), float(b), float(c)) : function(double{a}, b, c);
    result |= Result(s, x) << shift;
  }
  s.Set(result);
}

template <class T>
T Extreme(const Step& s, T a, T b, bool least) {
  if (s.Has(Mod::NaN) && std::isunordered(a, b)) return NAN;
  if (a == b) return std::signbit(a) == least ? a : b;
  return least ? std::fmin(a, b) : std::fmax(a, b);
}

// A long double holds every 64-bit integer.
uint64_t Saturated(long double x, Type type) {
  const long double most = Mask(type.bits - type.is_signed());
  x = std::isnan(x) ? 0 : std::clamp(x, type.is_signed() ? -most - 1 : 0, most);
  return x < 0 ? static_cast<uint64_t>(static_cast<int64_t>(x)) : static_cast<uint64_t>(x);
}

uint64_t FromInteger(const Step& s, Type from) {
  const uint64_t x = Extend(s[1], from);
  if (!s.type.is_float() && !s.Has(Mod::sat)) return Extend(x, s.type);
  const volatile long double exact =
      from.is_signed() ? static_cast<long double>(int64_t(x)) : static_cast<long double>(x);
  if (!s.type.is_float()) return Saturated(exact, s.type);
  return Result(s, s.type.bits == 32 ? static_cast<float>(exact) : static_cast<double>(exact));
}

void Convert(Step& s) {
  const Type from = s.instruction.source_type;
  const Rounding rounding(s);
  if (!from.is_float()) return s.Set(FromInteger(s, from));
  double x = ToReal(s[1], from, s.Has(Mod::ftz));
  if (s.type.paired) {
    return s.Set(Result(s, x) << 16 | Result(s, ToReal(s[2], from, s.Has(Mod::ftz))));
  }
  if (s.Has(Mod::rni)) x = std::nearbyint(x);
  if (s.Has(Mod::rzi)) x = std::trunc(x);
  if (s.Has(Mod::rmi)) x = std::floor(x);
  if (s.Has(Mod::rpi)) x = std::ceil(x);
  s.Set(s.type.is_float() ? Result(s, x) : Saturated(x, s.type));
}

}  // namespace

#define PTX_FORMULA(formula)                                                   \
  [](Step& s) {                                                                \
    Compute(s, [&](auto a, [[maybe_unused]] auto b, [[maybe_unused]] auto c) { \
      return static_cast<decltype(a)>(formula);                                \
    });                                                                        \
  }

const Handlers& FloatHandlers() {
  static const auto& table = *new Handlers{
      {"add", PTX_FORMULA(a + b)},
      {"sub", PTX_FORMULA(a - b)},
      {"mul", PTX_FORMULA(a * b)},
      {"div", PTX_FORMULA(a / b)},
      {"fma", PTX_FORMULA(std::fma(a, b, c))},
      {"mad", PTX_FORMULA(std::fma(a, b, c))},
      {"abs", PTX_FORMULA(std::fabs(a))},
      {"neg", PTX_FORMULA(-a)},
      {"copysign", PTX_FORMULA(std::copysign(b, a))},
      {"min", PTX_FORMULA(Extreme(s, a, b, true))},
      {"max", PTX_FORMULA(Extreme(s, a, b, false))},
      {"rcp", PTX_FORMULA(1 / a)},
      {"sqrt", PTX_FORMULA(std::sqrt(a))},
      {"rsqrt", PTX_FORMULA(1 / std::sqrt(double{a}))},
      {"ex2", PTX_FORMULA(std::exp2(a))},
      {"lg2", PTX_FORMULA(std::log2(a))},
      {"sin", PTX_FORMULA(std::sin(a))},
      {"cos", PTX_FORMULA(std::cos(a))},
      {"tanh", PTX_FORMULA(std::tanh(a))},
  };
  return table;
}

const Handlers& ConversionHandlers() {
  static const auto& table = *new Handlers{{"cvt", Convert}};
  return table;
}

}  // namespace simulated_gpu::ptx
