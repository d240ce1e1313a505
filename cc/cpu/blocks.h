// Moves a tile of narrow state to and from float32 by blocks, with the bits of cc/core/storage.h.
//
// Beside float32 weights these are loops of their own, shared by all rules. Inside the rule's loop
// the same instructions take as long, because a core cannot hold enough of them while it waits for
// a root and a division.
#ifndef TF_OPTIM_CPU_BLOCKS_H_
#define TF_OPTIM_CPU_BLOCKS_H_

#include "cc/core/rules/rule.h"
#include "cc/cpu/block_codecs.h"
#include "cc/cpu/lanes.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

constexpr int kGroupsPerTile = kLongTile / kTile;

template <class T>
TF_OPTIM_INLINE T* TileOf(const Buffer& buffer, const Tile& tile) {
  return static_cast<T*>(buffer.data) + tile.offset;
}

// Calls f(at) for the first position of each block in [begin, end), and between() once in every
// kQuickTurn elements.
template <class Between, class F>
TF_OPTIM_INLINE void ForEachBlock(int64_t begin, int64_t end, Between&& between, F&& f) {
  for (int64_t at = begin; at < end; at += kQuickTurn) {
    between();
    TF_OPTIM_UNROLL
    for (int block = 0; block < kQuickTurn; block += kBlock) f(at + block);
  }
}

TF_OPTIM_INLINE void StoreWidened(Halves bits, float* x) {
  StoreVector(Widen(bits, 0), x);
  StoreVector(Widen(bits, 1), x + kWordsPerVector);
}

TF_OPTIM_INLINE Halves LoadRounded(const float* x, const BlockNoise& noise) {
  return noise.Round(LoadVector<Floats>(x), LoadVector<Floats>(x + kWordsPerVector));
}

// A tile of an int8 slot between its two roundings.
struct RoundedTile {
  alignas(64) uint16_t blocks[kLongTile];
  int lowest[kGroupsPerTile], highest[kGroupsPerTile];
  int base[kGroupsPerTile], shift[kGroupsPerTile];
};

TF_OPTIM_STAGE void EncodeGenerally(uint16_t* blocks, int size, Noise noise, Buffer to) {
  for (int at = 0; at < size; at += kBlock) {
    StoreHalves(LoadVector<Halves>(blocks + at), blocks + at);
  }
  StoreNarrow<CpuLanes>(blocks, {0, size, 0, 0, 0, true, true}, noise, to);
}

// Takes one int8 slot's tile through the two loops that encode it.
template <bool kSigned>
class Int8Encoder {
 public:
  TF_OPTIM_INLINE Int8Encoder(const Tile& tile, const Buffer& to, RoundedTile& own)
      : bytes_(TileOf<uint8_t>(to, tile)), ranges_(to.ranges + tile.group), own_(own) {
    for (int group = 0; group < kGroupsPerTile; ++group) own.lowest[group] = own.highest[group] = 0;
  }

  TF_OPTIM_INLINE void Round(int64_t at, const float* block, const BlockNoise& noise) {
    const Halves bits = LoadRounded(block, noise);
    StoreVector(bits, own_.blocks + at);
    Include(bits);
  }

  TF_OPTIM_INLINE void Include(Halves bits) { extremes_.Include(Magnitudes<kSigned>(bits)); }

  TF_OPTIM_INLINE void EndRounding(int group) {
    own_.lowest[group] = extremes_.Lowest();
    own_.highest[group] = extremes_.Highest();
    extremes_ = {};
  }

  // For all the groups in one vector. Returns false if one needs the general encoder.
  TF_OPTIM_INLINE bool ChooseRanges() {
    int odd = 0;
#pragma GCC unroll 1
    for (int group = 0; group < kGroupsPerTile; ++group) {
      const int lowest = own_.lowest[group], highest = own_.highest[group];
      const auto covering = Minifloat<kSigned>::Covering(lowest, highest);
      own_.base[group] = covering.base;
      own_.shift[group] = covering.shift;
      odd |= !BlockMinifloat<kSigned>::Suits(covering, lowest, highest);
    }
    return !odd;
  }

  TF_OPTIM_INLINE void BeginEncoding(int group) {
    const Minifloat<kSigned> covering = {own_.base[group], own_.shift[group]};
    ranges_[group] = covering.Pack();
    codec_ = BlockMinifloat<kSigned>(covering);
  }

  TF_OPTIM_INLINE void Encode(int64_t at, Halves noise) const {
    StoreBytes(codec_.Encode(LoadVector<Halves>(own_.blocks + at), noise), bytes_ + at);
  }

  TF_OPTIM_INLINE void EncodeInOrder(int64_t at, Halves noise) const {
    StoreBytesInOrder(codec_.Encode(LoadVector<Halves>(own_.blocks + at), noise), bytes_ + at);
  }

  TF_OPTIM_INLINE void EncodeOdd(int size, Noise noise) const {
    EncodeGenerally(own_.blocks, size, noise, {bytes_, ranges_, DType::kUInt8, kSigned});
  }

 protected:
  uint8_t* bytes_;
  int16_t* ranges_;

 private:
  RoundedTile& own_;
  Extremes extremes_;
  BlockMinifloat<kSigned> codec_{{}};
};

// The second of those loops.
template <class Between, class... Encoders>
TF_OPTIM_INLINE void EncodeRounded(const Tile& tile, Noise noise, Between&& between,
                                   Encoders&... encoders) {
  const int size = tile.size;
  if (!(encoders.ChooseRanges() && ...)) return (encoders.EncodeOdd(size, noise), ...);
  Halves low = BlockNoise(noise).Low();
  for (int begin = 0; begin < size; begin += kTile) {
    (encoders.BeginEncoding(begin / kTile), ...);
    ForEachBlock(begin, Min(begin + kTile, size), between, [&](int64_t at) TF_OPTIM_INLINE_LAMBDA {
      (encoders.Encode(at, low >> 8), ...);
      low += static_cast<uint16_t>(BlockNoise::kStep);
    });
  }
}

class CpuBlocks {
 public:
  // Whether a tile can be taken by blocks. It is the same on every instruction set.
  static TF_OPTIM_INLINE bool Fit(const Tile& tile) { return tile.size % kQuickTurn == 0; }

  // LoadSlot, for a narrow slot.
  static TF_OPTIM_STAGE void Load(const Buffer& from, const Tile& tile, float* x) {
    if (from.dtype == DType::kBFloat16) {
      const uint16_t* stored = TileOf<uint16_t>(from, tile);
      ForEachBlock(
          0, tile.size, [] {}, [&](int64_t at) { StoreWidened(LoadHalves(stored + at), x + at); });
    } else if (from.is_signed) {
      LoadInt8<true>(from, tile, x);
    } else {
      LoadInt8<false>(from, tile, x);
    }
  }

  // StoreSlot, for each narrow slot.
  static TF_OPTIM_STAGE void Store(float* const* values, const Tile& tile, uint32_t key,
                                   const Tensor& t) {
    const Noise noise(key, kSlotStream, tile.offset);
    Cursor cursor = EncoderCursor(t, tile);
    RoundedTile rounded[2];
    for (int k = 0, count; k < t.slot_count; k += count) {
      const Buffer* to = t.slots + k;
      const auto store_int8 = [&](auto... encoders) TF_OPTIM_INLINE_LAMBDA {
        count = sizeof...(encoders);
        StoreInt8(values + k, tile, noise, cursor, encoders...);
      };
      count = 1;
      if (to->dtype == DType::kFloat32) continue;
      if (to->dtype == DType::kBFloat16) {
        StoreBFloat16(values[k], tile, noise, cursor, *to);
      } else if (!to->is_signed) {
        store_int8(Int8Encoder<false>(tile, *to, rounded[0]));
      } else if (k + 1 < t.slot_count && to[1].dtype == DType::kUInt8 && !to[1].is_signed) {
        // Two moments, such as Adam's, share their loops and the making of the noise.
        store_int8(Int8Encoder<true>(tile, to[0], rounded[0]),
                   Int8Encoder<false>(tile, to[1], rounded[1]));
      } else {
        store_int8(Int8Encoder<true>(tile, *to, rounded[0]));
      }
    }
  }

  // Decode16, by the processor's own conversion. Returns false if it has none.
  static TF_OPTIM_INLINE bool LoadFloat16([[maybe_unused]] const Buffer& from,
                                          [[maybe_unused]] const Tile& tile,
                                          [[maybe_unused]] float* x) {
#ifdef __F16C__
    const uint16_t* stored = TileOf<uint16_t>(from, tile);
    for (int at = 0, size = tile.size; at < size; at += 8) {
      _mm256_storeu_ps(x + at, _mm256_cvtph_ps(LoadVector<__m128i>(stored + at)));
    }
    return true;
#else
    return false;
#endif
  }

  // LoadNarrow and StoreNarrow, for an int8 slot.
  static TF_OPTIM_STAGE void LoadBits(const Buffer& from, const Tile& tile, uint16_t* bits) {
    const auto store = [=](int64_t at, Halves block)
                           TF_OPTIM_INLINE_LAMBDA { StoreVector(block, bits + at); };
    from.is_signed ? DecodeInt8<true>(from, tile, LoadBytesInOrder, store)
                   : DecodeInt8<false>(from, tile, LoadBytesInOrder, store);
  }

  static TF_OPTIM_STAGE void StoreBits(RoundedTile& own, const Tile& tile, uint32_t key,
                                       const Buffer& to) {
    const Noise noise(key, kSlotStream, tile.offset);
    to.is_signed ? StoreBitsAs<true>(own, tile, noise, to)
                 : StoreBitsAs<false>(own, tile, noise, to);
  }

  // Moves a bfloat16 average towards `p`, in one loop.
  static TF_OPTIM_STAGE void Average(const float* p, float rate, const Tile& tile, uint32_t key,
                                     const Buffer& average) {
    uint16_t* stored = TileOf<uint16_t>(average, tile);
    const int64_t next = tile.offset + (tile.ahead != 0 ? tile.ahead : kLongTile);
    uintptr_t line = AddressOf(average, next);
    BlockNoise noise(Noise(key, kAverageStream, tile.offset));
    const auto request = [&] {
      PrefetchLine(line);
      line += kQuickTurn * sizeof *stored;
    };
    ForEachBlock(0, tile.size, request, [&](int64_t at) TF_OPTIM_INLINE_LAMBDA {
      const Halves bits = LoadHalves(stored + at);
      const auto part = [&](int k) TF_OPTIM_INLINE_LAMBDA {
        const Floats weights = LoadVector<Floats>(p + at + k * kWordsPerVector);
        return Lerp(Floats(Widen(bits, k)), weights, rate);
      };
      StoreHalves(noise.RoundWithCare(part(0), part(1)), stored + at);
      noise.Advance();
    });
  }

 private:
  template <bool kSigned, class Read, class Write>
  static TF_OPTIM_INLINE void DecodeInt8(const Buffer& from, const Tile& tile, Read&& read,
                                         Write&& write) {
    const uint8_t* stored = TileOf<uint8_t>(from, tile);
    const int16_t* range = from.ranges + tile.group;
    for (int begin = 0, size = tile.size; begin < size; begin += kTile) {
      const BlockMinifloat<kSigned> codec(Minifloat<kSigned>::Unpack(*range++));
      const auto decode = [&](int64_t at) TF_OPTIM_INLINE_LAMBDA {
        write(at, codec.Decode(read(stored + at)));
      };
      ForEachBlock(begin, Min(begin + kTile, size), [] {}, decode);
    }
  }

  template <bool kSigned>
  static TF_OPTIM_INLINE void LoadInt8(const Buffer& from, const Tile& tile, float* x) {
    DecodeInt8<kSigned>(from, tile, LoadBytes,
                        [=](int64_t at, Halves block)
                            TF_OPTIM_INLINE_LAMBDA { StoreWidened(block, x + at); });
  }

  // Unlike the other encoders, it finds the elements in the order of memory.
  template <bool kSigned>
  static TF_OPTIM_INLINE void StoreBitsAs(RoundedTile& own, const Tile& tile, Noise noise,
                                          const Buffer& to) {
    Int8Encoder<kSigned> encoder(tile, to, own);
    const int size = tile.size;
    for (int begin = 0; begin < size; begin += kTile) {
      ForEachBlock(
          begin, Min(begin + kTile, size), [] {},
          [&](int64_t at)
              TF_OPTIM_INLINE_LAMBDA { encoder.Include(LoadVector<Halves>(own.blocks + at)); });
      encoder.EndRounding(begin / kTile);
    }
    if (!encoder.ChooseRanges()) return StoreNarrow<CpuLanes>(own.blocks, tile, noise, to);
    Halves low;
    for (int k = 0; k < kBlock; ++k) low[k] = noise.LowAt(k);
    for (int begin = 0; begin < size; begin += kTile) {
      encoder.BeginEncoding(begin / kTile);
      ForEachBlock(
          begin, Min(begin + kTile, size), [] {},
          [&](int64_t at) TF_OPTIM_INLINE_LAMBDA {
            encoder.EncodeInOrder(at, low >> 8);
            low += static_cast<uint16_t>(BlockNoise::kStep);
          });
    }
  }

  static TF_OPTIM_INLINE void StoreBFloat16(const float* x, const Tile& tile, Noise first,
                                            Cursor& cursor, const Buffer& to) {
    uint16_t* stored = TileOf<uint16_t>(to, tile);
    BlockNoise noise(first);
    const auto turn = [&] { cursor.Turn(); };
    ForEachBlock(0, tile.size, turn, [&](int64_t at) TF_OPTIM_INLINE_LAMBDA {
      StoreHalves(LoadRounded(x + at, noise), stored + at);
      noise.Advance();
    });
  }

  template <class... Encoders>
  static TF_OPTIM_INLINE void StoreInt8(float* const* values, const Tile& tile, Noise first,
                                        Cursor& cursor, Encoders&... encoders) {
    const float* x[] = {values[0], values[sizeof...(encoders) - 1]};
    const auto turn = [&] { cursor.Turn(); };
    BlockNoise noise(first);
    for (int begin = 0, size = tile.size; begin < size; begin += kTile) {
      ForEachBlock(begin, Min(begin + kTile, size), turn, [&](int64_t at) TF_OPTIM_INLINE_LAMBDA {
        int k = 0;
        (encoders.Round(at, x[k++] + at, noise), ...);
        noise.Advance();
      });
      (encoders.EndRounding(begin / kTile), ...);
    }
    EncodeRounded(tile, first, turn, encoders...);
  }
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CPU_BLOCKS_H_
