// Moves a tile between its stored format and float32.
#ifndef TF_OPTIM_CORE_STORAGE_H_
#define TF_OPTIM_CORE_STORAGE_H_

#include "cc/core/codecs.h"
#include "cc/core/compiled.h"
#include "cc/core/random.h"
#include "cc/core/types.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

struct Tile {
  int64_t offset;  // of the first element in the flattened variable
  int size;
  int64_t group;   // of int8 state
  int64_t cursor;  // the first entry of RowIds that can fall into this tile
  int64_t ahead;   // distance to a tile that comes soon; 0 leaves prefetching to the hardware
  bool open;       // by its gate
  bool live;       // false on a lazy variable's idle rows
};

// Whether L::Blocks has faster codecs, with the same results, for the tiles that fit them.
template <class L>
constexpr bool kHasBlocks = false;

TF_OPTIM_INLINE Buffer Float32Buffer(void* data) { return {data, nullptr, DType::kFloat32, true}; }

template <class L, class Codec>
TF_OPTIM_STAGE void Decode16(const Buffer& from, const Tile& tile, float* x) {
  L::Read(static_cast<const uint16_t*>(from.data) + tile.offset, tile.size, x,
          [](uint16_t code) { return Codec::Decode(code); });
}

template <class L, class Codec>
TF_OPTIM_STAGE void Encode16(const float* x, const Tile& tile, Noise noise, const Buffer& to) {
  L::Write(static_cast<uint16_t*>(to.data) + tile.offset, tile.size, [=](int i, int pos) {
    return static_cast<uint16_t>(Codec::Encode(x[i], noise.At(pos)));
  });
}

template <class L, class Codec>
TF_OPTIM_STAGE void Round16(float* x, int size, Noise noise) {
  L::Each(0, size,
          [=](int i, int pos) { x[i] = Codec::Decode(Codec::Encode(x[i], noise.At(pos))); });
}

// Calls visit(part, at) for each piece of kTile, such as a group of int8 state, which starts at
// position `at`.
template <class L, class Visit>
TF_OPTIM_INLINE void ForEachGroup(const Tile& tile, Visit&& visit) {
  if constexpr (L::kInPlace) {
    Tile part = tile;
    for (int at = 0; at < tile.size; at += kTile, part.offset += kTile, ++part.group) {
      part.size = Min(tile.size - at, kTile);
      visit(part, at);
    }
  } else {
    visit(tile, 0);
  }
}

template <class L, class Codec>
TF_OPTIM_STAGE void Expand(const Buffer& from, const Tile& tile, uint16_t* bits) {
  const auto scales = Codec::Unpack(from.ranges[tile.group]).GetScales();
  L::Read(static_cast<const uint8_t*>(from.data) + tile.offset, tile.size, bits,
          [=](uint8_t code) { return Codec::Decode(code, scales); });
}

template <class L, class Codec>
TF_OPTIM_STAGE void Compress(const uint16_t* bits, const Tile& tile, Noise noise,
                             const Buffer& to) {
  uint16_t highest = 0;
  uint16_t below_lowest = 0xffff;  // subtracting 1 wraps the zeros around, out of the minimum
  L::Each(0, tile.size, [&](int i, int) {
    const uint16_t magnitude = bits[i] & 0x7fff;
    highest = Max(highest, magnitude);
    below_lowest = Min<uint16_t>(below_lowest, magnitude - 1);
  });
  const Codec codec = Codec::Covering((L::Min(below_lowest) + 1) & 0xffff, L::Max(highest));
  const auto scales = codec.GetScales();
  L::Write(static_cast<uint8_t*>(to.data) + tile.offset, tile.size,
           [=](int i, int pos) { return Codec::Encode(bits[i], noise.LowAt(pos), scales); });
  L::Sync();  // every lane has read the old range
  if (L::Leader()) to.ranges[tile.group] = codec.Pack();
}

// Returns a tile of weights, gradients or averages as float32: the stored memory itself where
// that can serve, and otherwise `x`.
template <class L>
TF_OPTIM_INLINE float* Load(const Buffer& from, const Tile& tile, float* x) {
  if (from.dtype == DType::kFloat32) {
    float* stored = static_cast<float*>(from.data) + tile.offset;
    if (L::kInPlace) return stored;
    L::Read(stored, tile.size, x, [](float value) { return value; });
  } else if (kCompiled.bfloat16 && from.dtype == DType::kBFloat16) {
    Decode16<L, BFloat16>(from, tile, x);
  } else if (kCompiled.float16) {
    if constexpr (kHasBlocks<L>) {
      if (L::Blocks::Fit(tile) && L::Blocks::LoadFloat16(from, tile, x)) return x;
    }
    Decode16<L, Float16>(from, tile, x);
  }
  return x;
}

// Writes back what Load returned, or any other array.
template <class L>
TF_OPTIM_INLINE void Store(const float* x, const Tile& tile, uint32_t key, uint32_t stream,
                           const Buffer& to) {
  if (to.dtype == DType::kFloat32) {
    float* stored = static_cast<float*>(to.data) + tile.offset;
    if (L::kInPlace && x == stored) return;
    L::Write(stored, tile.size, [=](int i, int) { return x[i]; });
  } else if (kCompiled.bfloat16 && to.dtype == DType::kBFloat16) {
    Encode16<L, BFloat16>(x, tile, Noise(key, stream, tile.offset), to);
  } else if (kCompiled.float16) {
    Encode16<L, Float16>(x, tile, Noise(key, stream, tile.offset), to);
  }
}

// Gives `x` the values that Store would leave in memory.
template <class L>
TF_OPTIM_INLINE void RoundAsStored(float* x, const Tile& tile, uint32_t key, uint32_t stream,
                                   DType dtype) {
  if (kCompiled.bfloat16 && dtype == DType::kBFloat16) {
    Round16<L, BFloat16>(x, tile.size, Noise(key, stream, tile.offset));
  } else if (kCompiled.float16 && dtype == DType::kFloat16) {
    Round16<L, Float16>(x, tile.size, Noise(key, stream, tile.offset));
  }
}

// Load and Store for a bfloat16 or int8 slot, as the bits of bfloat16.
template <class L>
TF_OPTIM_INLINE uint16_t* LoadNarrow(const Buffer& from, const Tile& tile, uint16_t* bits) {
  if (!kCompiled.int8_slots || from.dtype == DType::kBFloat16) {
    uint16_t* stored = static_cast<uint16_t*>(from.data) + tile.offset;
    if (L::kInPlace) return stored;
    L::Read(stored, tile.size, bits, [](uint16_t value) { return value; });
  } else {
    ForEachGroup<L>(tile, [&](const Tile& part, int at) TF_OPTIM_INLINE_LAMBDA {
      if (from.is_signed) return Expand<L, Minifloat<true>>(from, part, bits + at);
      Expand<L, Minifloat<false>>(from, part, bits + at);
    });
  }
  return bits;
}

template <class L>
TF_OPTIM_INLINE void StoreNarrow(const uint16_t* bits, const Tile& tile, Noise noise,
                                 const Buffer& to) {
  if (!kCompiled.int8_slots || to.dtype == DType::kBFloat16) {
    uint16_t* stored = static_cast<uint16_t*>(to.data) + tile.offset;
    if (L::kInPlace && bits == stored) return;
    L::Write(stored, tile.size, [=](int i, int) { return bits[i]; });
  } else {
    ForEachGroup<L>(tile, [&](const Tile& part, int at) TF_OPTIM_INLINE_LAMBDA {
      if (to.is_signed) return Compress<L, Minifloat<true>>(bits + at, part, noise.From(at), to);
      Compress<L, Minifloat<false>>(bits + at, part, noise.From(at), to);
    });
  }
}

// Load and Store for a slot of any format, as float32.
template <class L>
TF_OPTIM_INLINE float* LoadSlot(const Buffer& from, const Tile& tile, float* x) {
  if (!kCompiled.narrow_slots || from.dtype == DType::kFloat32) {
    return Load<L>(Float32Buffer(from.data), tile, x);
  }
  if constexpr (kHasBlocks<L>) {
    if (L::Blocks::Fit(tile)) {
      L::Blocks::Load(from, tile, x);
      return x;
    }
  }
  alignas(64) uint16_t storage[L::kSize];
  const uint16_t* bits = LoadNarrow<L>(from, tile, storage);
  L::Each(0, tile.size, [=](int i, int) { x[i] = BFloat16::Decode(bits[i]); });
  return x;
}

template <class L>
TF_OPTIM_INLINE void StoreSlot(const float* x, const Tile& tile, uint32_t key, uint32_t stream,
                               const Buffer& to) {
  if (!kCompiled.narrow_slots || to.dtype == DType::kFloat32) {
    return Store<L>(x, tile, key, stream, Float32Buffer(to.data));
  }
  const Noise noise(key, stream, tile.offset);
  alignas(64) uint16_t bits[L::kSize];
  L::Each(0, tile.size,
          [&](int i, int pos) { bits[i] = BFloat16::EncodeSlot(x[i], noise.At(pos)); });
  StoreNarrow<L>(bits, tile, noise, to);
}

// NVRTC will not unroll a loop around the int8 encoder. Its index would then force the Tensor and
// the tiles out of registers.
template <class L, int k>
TF_OPTIM_INLINE void StoreSlotsFrom(float* const* values, const Tile& tile, uint32_t key,
                                    const Tensor& t) {
  if (k < t.slot_count) StoreSlot<L>(values[k], tile, key, kSlotStream, t.slots[k]);
  if constexpr (k + 1 < kMaxSlots) StoreSlotsFrom<L, k + 1>(values, tile, key, t);
}

template <class L>
TF_OPTIM_INLINE void StoreSlots(float* const* values, const Tile& tile, uint32_t key,
                                const Tensor& t) {
  if constexpr (kHasBlocks<L>) {
    bool narrow = false;
    for (int k = 0; k < t.slot_count; ++k) narrow |= t.slots[k].dtype != DType::kFloat32;
    if (!narrow) return;
    if (L::Blocks::Fit(tile)) return L::Blocks::Store(values, tile, key, t);
  }
  StoreSlotsFrom<L, 0>(values, tile, key, t);
}

TF_OPTIM_INLINE int ElementBytes(const Buffer& buffer) {
  return buffer.dtype == DType::kFloat32 ? 4 : buffer.dtype == DType::kUInt8 ? 1 : 2;
}

template <class L>
TF_OPTIM_INLINE void PrefetchAhead(const Buffer& from, const Tile& tile) {
  if (tile.ahead == 0) return;
  const int bytes = ElementBytes(from);
  L::Prefetch(from.data, (tile.offset + tile.ahead) * bytes, tile.size * bytes);
}

// For an array that a pass reads on its own.
template <class L>
TF_OPTIM_INLINE void PrefetchAlone(const Buffer& from, const Tile& tile) {
  if constexpr (L::kInPlace) {
    if (tile.ahead == 0) L::PrefetchStream(from, tile);
  }
}

template <class L>
TF_OPTIM_INLINE bool IsAligned(const Buffer& buffer, const Tile& tile) {
  const int bytes = ElementBytes(buffer);
  return L::IsAligned(reinterpret_cast<uintptr_t>(buffer.data) + tile.offset * bytes, bytes,
                      tile.size);
}

// One array's tile, read in two steps. A GPU issues the loads of all the arrays that it needs, and
// only then takes and decodes any of them, so that it waits for memory once. A CPU does it all in
// the second step, as Load and LoadSlot do.
template <class L>
class Request {
 public:
  template <class Lanes>
  TF_OPTIM_INLINE void Issue(const Buffer& from, const Tile& tile) {
    if constexpr (!L::kInPlace) {
      if (from.dtype == DType::kFloat32) {
        Lanes::Fetch(static_cast<const float*>(from.data) + tile.offset, tile.size, words_);
      } else if (!kCompiled.int8_slots || from.dtype != DType::kUInt8) {
        Lanes::Fetch(static_cast<const uint16_t*>(from.data) + tile.offset, tile.size, words_);
      } else {
        Lanes::Fetch(static_cast<const uint8_t*>(from.data) + tile.offset, tile.size, words_);
        range_ = from.ranges[tile.group];
      }
    }
  }

  TF_OPTIM_INLINE float* Take(const Buffer& from, const Tile& tile, float* x) {
    PrefetchAhead<L>(from, tile);
    if constexpr (L::kInPlace) {
      return Load<L>(from, tile, x);
    } else {
      return Load<typename L::Fetched>(Held(from), Alone(tile), x);
    }
  }

  TF_OPTIM_INLINE float* TakeSlot(const Buffer& from, const Tile& tile, float* x) {
    if constexpr (L::kInPlace) {
      return LoadSlot<L>(from, tile, x);
    } else {
      return LoadSlot<typename L::Fetched>(Held(from), Alone(tile), x);
    }
  }

 private:
  // What was fetched, as an array of one tile.
  TF_OPTIM_INLINE Buffer Held(const Buffer& b) { return {words_, &range_, b.dtype, b.is_signed}; }
  static TF_OPTIM_INLINE Tile Alone(const Tile& tile) {
    return {0, tile.size, 0, 0, 0, true, true};
  }

  uint32_t words_[L::kInPlace ? 1 : L::kSize];
  int16_t range_;
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_STORAGE_H_
