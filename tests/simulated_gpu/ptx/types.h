// PTX's types. A register is 64 bits, and holds a narrower value in its low bits.
#ifndef TF_OPTIM_TESTS_SIMULATED_GPU_PTX_TYPES_H_
#define TF_OPTIM_TESTS_SIMULATED_GPU_PTX_TYPES_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

namespace simulated_gpu::ptx {

[[noreturn]] inline void Fail(const std::string& why) { throw std::runtime_error(why); }

struct Type {
  enum Kind { kNone, kUnsigned, kSigned, kFloat, kBfloat } kind = kNone;
  int bits = 0;
  bool paired = false;  // two halves in 32 bits

  bool is_float() const { return kind == kFloat || kind == kBfloat; }
  bool is_signed() const { return kind == kSigned; }
};

// Its kind is kNone if the word names no type. Predicates and plain bits count as unsigned.
inline Type TypeNamed(const std::string& word) {
  if (word == "pred") return {Type::kUnsigned, 1};
  if (word == "bf16" || word == "bf16x2") return {Type::kBfloat, 16, word == "bf16x2"};
  if (word == "f16x2") return {Type::kFloat, 16, true};
  if (word.size() < 2 || word.find_first_not_of("0123456789", 1) != word.npos) return {};
  const int bits = std::stoi(word.substr(1));
  if (word[0] == 'b' || word[0] == 'u') return {Type::kUnsigned, bits};
  if (word[0] == 's') return {Type::kSigned, bits};
  return word[0] == 'f' ? Type{Type::kFloat, bits} : Type{};
}

// Drops high bytes, or adds zeros.
template <class To, class From>
To BitCast(From from) {
  To to{};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

inline uint64_t Mask(int bits) { return bits >= 64 ? ~uint64_t{0} : (uint64_t{1} << bits) - 1; }

// Extends the low bits of a register to 64, by sign if the type has one.
inline uint64_t Extend(uint64_t x, Type type) {
  if (!type.is_signed()) return x & Mask(type.paired ? 32 : type.bits);
  return static_cast<int64_t>(x << (64 - type.bits)) >> (64 - type.bits);
}

// Both must have been extended.
inline bool IsLess(uint64_t a, uint64_t b, Type type) {
  return type.is_signed() ? static_cast<int64_t>(a) < static_cast<int64_t>(b) : a < b;
}

inline float Flush(float x, bool ftz) {
  return ftz && std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x;
}

inline double ToReal(uint64_t x, Type type, bool ftz = false) {
  if (type.bits == 32) return Flush(BitCast<float>(x), ftz);
  if (type.bits == 64) return BitCast<double>(x);
  return type.kind == Type::kBfloat ? BitCast<float>(x << 16) : double{BitCast<_Float16>(x)};
}

// NaN becomes the GPU's one NaN. Here and in floats.cc, `volatile` keeps the compiler from moving
// a rounding across a change of the rounding mode.
inline uint64_t FromReal(double x, Type type, bool ftz = false) {
  if (type.bits == 64) return BitCast<uint64_t>(x);
  if (std::isnan(x)) return Mask(type.bits - 1);
  const volatile float rounded = static_cast<float>(x);
  if (type.bits == 32) return BitCast<uint32_t>(Flush(rounded, ftz));
  if (type.kind == Type::kFloat) return BitCast<uint16_t>(static_cast<_Float16>(x));
  const uint32_t bits = BitCast<uint32_t>(float{rounded});
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace simulated_gpu::ptx

#endif  // TF_OPTIM_TESTS_SIMULATED_GPU_PTX_TYPES_H_
