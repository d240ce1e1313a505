// The small pieces of PTX's syntax.
#ifndef TF_OPTIM_TESTS_SIMULATED_GPU_PTX_TEXT_H_
#define TF_OPTIM_TESTS_SIMULATED_GPU_PTX_TEXT_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace simulated_gpu::ptx {

inline bool StartsWith(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

inline bool Contains(std::string_view text, std::string_view part) {
  return text.find(part) != text.npos;
}

std::string Trim(const std::string& text);

// Without its first and last characters, which are brackets.
inline std::string Inside(const std::string& text) { return text.substr(1, text.size() - 2); }

// Splits at the commas that are outside brackets, and trims each part.
std::vector<std::string> Split(const std::string& text);

bool IsNumber(const std::string& text);
// A float comes back as its bits.
uint64_t ParseNumber(const std::string& text);

// Such as `.global .align 4 .b8 table[2] = {1, 2}`.
struct Declaration {
  explicit Declaration(std::string text);

  // Takes room at the end of a space of `used` bytes, and returns the offset.
  uint32_t PlaceIn(uint32_t& used) const;

  std::string name;
  std::vector<std::string> initializer;
  uint32_t alignment = 1, element_bytes = 0, bytes = 0;
};

}  // namespace simulated_gpu::ptx

#endif  // TF_OPTIM_TESTS_SIMULATED_GPU_PTX_TEXT_H_
