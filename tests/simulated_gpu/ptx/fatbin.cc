// Finds the PTX in a fatbin, in which TensorFlow's kernels come. NVIDIA does not document the
// layout.
#include <dlfcn.h>

#include "tests/simulated_gpu/ptx/module.h"

namespace simulated_gpu::ptx {
namespace {

constexpr uint32_t kWrapperMagic = 0x466243b1, kElfMagic = 0x464c457f, kFatbinMagic = 0xba55ed50;
constexpr uint16_t kPtxEntry = 1;
constexpr uint64_t kLz4 = 0x2000, kZstandard = 0x8000;

// What the runtime is given.
struct Wrapper {
  uint32_t magic, version;
  const char* fatbin;
};

struct FatbinHeader {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t entry_bytes;
};

struct EntryHeader {
  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t padded_bytes;
  uint32_t compressed_bytes, unused[5];
  uint64_t flags, reserved, full_bytes;
};

template <class T>
T Read(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

// Loaded by name, so that the build needs no headers of theirs.
template <class Signature>
Signature* Decompressor(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW);
  if (handle == nullptr) Fail(std::string("a compressed fatbin needs ") + library);
  return reinterpret_cast<Signature*>(dlsym(handle, name));
}

std::string Contents(const EntryHeader& entry, const char* data) {
  if (!(entry.flags & (kLz4 | kZstandard))) return {data, strnlen(data, entry.padded_bytes)};
  std::string text(entry.full_bytes, '\0');
  if (entry.flags & kLz4) {
    Decompressor<int(const char*, char*, int, int)>("liblz4.so.1", "LZ4_decompress_safe")(
        data, text.data(), entry.compressed_bytes, text.size());
  } else {
    Decompressor<size_t(char*, size_t, const char*, size_t)>("libzstd.so.1", "ZSTD_decompress")(
        text.data(), text.size(), data, entry.compressed_bytes);
  }
  return text.c_str();
}

}  // namespace

std::string PtxIn(const void* image) {
  const char* bytes = static_cast<const char*>(image);
  if (Read<uint32_t>(bytes) == kWrapperMagic) bytes = Read<Wrapper>(bytes).fatbin;
  if (Read<uint32_t>(bytes) == kElfMagic) Fail("machine code cannot be interpreted");
  if (Read<uint32_t>(bytes) != kFatbinMagic) return bytes;
  const auto header = Read<FatbinHeader>(bytes);
  bytes += header.header_bytes;
  for (const char* end = bytes + header.entry_bytes; bytes < end;) {
    const auto entry = Read<EntryHeader>(bytes);
    if (entry.kind == kPtxEntry) return Contents(entry, bytes + entry.header_bytes);
    bytes += entry.header_bytes + entry.padded_bytes;
  }
  Fail("the fatbin has no PTX");
}

}  // namespace simulated_gpu::ptx
