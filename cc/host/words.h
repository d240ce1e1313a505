// Reads the words of a plan or a program.
#ifndef TF_OPTIM_HOST_WORDS_H_
#define TF_OPTIM_HOST_WORDS_H_

#include <algorithm>
#include <charconv>
#include <string_view>

#include "cc/host/array.h"

namespace tf_optim {

// Removes and returns the text before the first `separator`, or all of it.
inline std::string_view Take(std::string_view& text, char separator) {
  const size_t end = std::min(text.find(separator), text.size());
  const std::string_view head = text.substr(0, end);
  text.remove_prefix(std::min(end + 1, text.size()));
  return head;
}

// `source` and `key` say where the number stands, for the error.
inline int64_t NumberIn(std::string_view source, std::string_view key, std::string_view text,
                        int64_t lowest, int64_t highest) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < lowest ||
      value > highest) {
    Refuse(source, ": ", key, " needs an integer from ", lowest, " to ", highest, ", got '", text,
           "'");
  }
  return value;
}

}  // namespace tf_optim

#endif  // TF_OPTIM_HOST_WORDS_H_
