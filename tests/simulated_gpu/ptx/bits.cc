// Moves, logic, shifts and bit fields.
#include "tests/simulated_gpu/ptx/step.h"

namespace simulated_gpu::ptx {
namespace {

// It also unpacks a register into `{a, b}`, and packs one from them.
void Move(Step& s) {
  const std::vector<Value>& targets = s.instruction.operands[0].members;
  const std::vector<Value>& sources = s.instruction.operands[1].members;
  if (targets.empty() && sources.empty()) return s.SetMasked(s[1]);
  const int width = s.type.bits / static_cast<int>(targets.size() + sources.size());
  uint64_t whole = s[1];
  for (size_t k = 0; k < targets.size(); ++k) s.Write(targets[k], whole >> k * width & Mask(width));
  for (size_t k = 0; k < sources.size(); ++k) {
    whole |= (s.thread.Read(sources[k]) & Mask(width)) << k * width;
  }
  if (targets.empty()) s.Set(whole);
}

uint64_t ShiftedRight(const Step& s, uint32_t count) {
  if (s.type.is_signed()) return static_cast<int64_t>(s.Extended(1)) >> std::min(count, 63u);
  return count < 64 ? s.Extended(1) >> count : 0;
}

uint64_t Concatenated(const Step& s) { return s[2] << 32 | s.Word(1); }

void FunnelShift(Step& s) {
  const uint32_t count = s.Has(Mod::clamp) ? std::min(s.Word(3), 32u) : s.Word(3) & 31;
  s.SetMasked(s.Has(Mod::l) ? Concatenated(s) << count >> 32 : Concatenated(s) >> count);
}

// -1 if no bit is set.
int HighestBit(uint64_t x) { return x ? 63 - __builtin_clzll(x) : -1; }

void FindBit(Step& s) {
  const uint64_t x = s.Extended(1);
  const int position = HighestBit(s.type.is_signed() && static_cast<int64_t>(x) < 0 ? ~x : x);
  const bool as_shift = position >= 0 && s.Has(Mod::shiftamt);
  s.Set(static_cast<uint32_t>(as_shift ? s.type.bits - 1 - position : position));
}

void ReverseBits(Step& s) {
  uint64_t reversed = 0;
  for (int k = 0; k < s.type.bits; ++k) reversed = reversed << 1 | (s[1] >> k & 1);
  s.Set(reversed);
}

void ExtractField(Step& s) {
  const int length = std::min(s.Word(3) & 255, 64u);
  s.SetMasked(length ? Extend(ShiftedRight(s, s.Word(2) & 255), {s.type.kind, length}) : 0);
}

void InsertField(Step& s) {
  const uint32_t start = s.Word(3) & 255;
  if (start >= 64) return s.SetMasked(s[2]);
  const uint64_t field = Mask(s.Word(4) & 255) << start;
  s.SetMasked((s[2] & ~field) | (s[1] << start & field));
}

void MakeMask(Step& s) {
  s.SetMasked(s.Word(1) > 31 ? 0 : Mask(std::min(s.Word(2), 32u)) << s.Word(1));
}

void PermuteBytes(Step& s) {
  uint64_t result = 0;
  for (int k = 0; k < 4; ++k) {
    const uint32_t selector = s.Word(3) >> 4 * k;
    const uint64_t byte = Concatenated(s) >> 8 * (selector & 7) & 255;
    const bool spreads_sign = selector & 8;
    result |= (spreads_sign ? (byte >> 7) * 255 : byte) << 8 * k;
  }
  s.Set(result);
}

void ApplyTruthTable(Step& s) {
  uint64_t result = 0;
  for (int row = 0; row < 8; ++row) {
    if (s[4] >> row & 1) {
      result |= (row & 4 ? s[1] : ~s[1]) & (row & 2 ? s[2] : ~s[2]) & (row & 1 ? s[3] : ~s[3]);
    }
  }
  s.SetMasked(result);
}

}  // namespace

const Handlers& BitHandlers() {
  static const auto& table = *new Handlers{
      {"mov", Move},
      {"and", [](Step& s) { s.SetMasked(s[1] & s[2]); }},
      {"or", [](Step& s) { s.SetMasked(s[1] | s[2]); }},
      {"xor", [](Step& s) { s.SetMasked(s[1] ^ s[2]); }},
      {"not", [](Step& s) { s.SetMasked(~s[1]); }},
      {"lop3", ApplyTruthTable},
      {"shl", [](Step& s) { s.SetMasked(s.Word(2) < 64 ? s[1] << s.Word(2) : 0); }},
      {"shr", [](Step& s) { s.SetMasked(ShiftedRight(s, s.Word(2))); }},
      {"shf", FunnelShift},
      {"popc", [](Step& s) { s.Set(__builtin_popcountll(s.Extended(1))); }},
      {"clz", [](Step& s) { s.Set(s.type.bits - 1 - HighestBit(s.Extended(1))); }},
      {"bfind", FindBit},
      {"brev", ReverseBits},
      {"bfe", ExtractField},
      {"bfi", InsertField},
      {"bmsk", MakeMask},
      {"prmt", PermuteBytes},
  };
  return table;
}

}  // namespace simulated_gpu::ptx
