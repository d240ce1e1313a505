#include "tests/simulated_gpu/ptx/text.h"

#include <cstdlib>
#include <sstream>

#include "tests/simulated_gpu/ptx/types.h"

namespace simulated_gpu::ptx {

std::string Trim(const std::string& text) {
  constexpr char kSpace[] = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  return first == text.npos ? "" : text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::vector<std::string> Split(const std::string& text) {
  std::vector<std::string> parts;
  size_t start = 0;
  int depth = 0;
  for (size_t k = 0; k < text.size(); ++k) {
    depth += (std::strchr("{[(", text[k]) != nullptr) - (std::strchr("}])", text[k]) != nullptr);
    if (text[k] != ',' || depth > 0) continue;
    parts.push_back(Trim(text.substr(start, k - start)));
    start = k + 1;
  }
  if (std::string last = Trim(text.substr(start)); !last.empty()) parts.push_back(last);
  return parts;
}

bool IsNumber(const std::string& text) { return std::isdigit(text[0]) || text[0] == '-'; }

uint64_t ParseNumber(const std::string& text) {
  const bool is_float = text.size() > 2 && text[0] == '0' && std::strchr("fFdD", text[1]);
  return std::strtoull(text.c_str() + (is_float ? 2 : 0), nullptr, is_float ? 16 : 0);
}

Declaration::Declaration(std::string text) {
  if (const size_t equals = text.find('='); equals != text.npos) {
    std::string values;
    for (char c : text.substr(equals + 1)) {
      if (c != '{' && c != '}') values += c;
    }
    initializer = Split(values);
    text.resize(equals);
  }
  uint64_t count = 1;
  for (size_t bracket; (bracket = text.rfind('[')) != text.npos; text.resize(bracket)) {
    count *= std::atoll(text.c_str() + bracket + 1);
  }
  std::string spaced;  // as in `.ptr.align`, a word can follow another with no space
  for (char c : text) spaced += c == '.' ? " ." : std::string(1, c);
  std::istringstream words(spaced);
  bool is_pointer = false;  // then the alignment is that of what it points to
  for (std::string word; words >> word;) {
    if (word == ".ptr") {
      is_pointer = true;
    } else if (word == ".align") {
      words >> word;
      if (!is_pointer) alignment = std::stoi(word);
    } else if (word[0] != '.') {
      name = word;
    } else if (const Type type = TypeNamed(word.substr(1)); type.kind != Type::kNone) {
      element_bytes = type.bits / 8;
    }
  }
  alignment = std::max(alignment, element_bytes);
  bytes = element_bytes * count;
}

uint32_t Declaration::PlaceIn(uint32_t& used) const {
  const uint32_t offset = (used + alignment - 1) / alignment * alignment;
  used = offset + bytes;
  return offset;
}

}  // namespace simulated_gpu::ptx
