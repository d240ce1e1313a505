#include "tests/simulated_gpu/ptx/module.h"

#include "tests/simulated_gpu/driver/memory.h"
#include "tests/simulated_gpu/ptx/text.h"

namespace simulated_gpu {

Module* LoadModule(const void* image) { return new ptx::PtxModule(ptx::PtxIn(image)); }

namespace ptx {
namespace {

// Drops the comments, and the directives that end with their line and not with a semicolon.
std::string Stripped(std::string_view source) {
  std::string text;
  text.reserve(source.size());
  for (size_t start = 0, end; start < source.size(); start = end + 1) {
    end = std::min(source.find('\n', start), source.size());
    std::string_view line = source.substr(start, end - start);
    line = line.substr(0, line.find("//"));
    line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
    bool dropped = line.empty();
    for (const char* word : {".version", ".target", ".address_size", ".file", ".loc\t", ".loc "}) {
      dropped = dropped || StartsWith(line, word);
    }
    if (!dropped) (text += line) += '\n';
  }
  return text;
}

size_t ClosingBrace(const std::string& text, size_t opening) {
  size_t at = opening;
  for (int depth = 1; depth > 0; depth += (text[at] == '{') - (text[at] == '}')) {
    if (++at == text.size()) Fail("a brace is not closed");
  }
  return at;
}

}  // namespace

PtxModule::PtxModule(const std::string& source) : text_(Stripped(source)) {
  for (size_t start = 0, end; (end = text_.find_first_of(";{=", start)) != text_.npos;) {
    if (text_[end] == '=') end = text_.find(';', end);
    if (end == text_.npos) Fail("an initializer does not end");
    const std::string head = text_.substr(start, end - start);
    if (text_[end] == '{') {
      const size_t opening = end;
      end = ClosingBrace(text_, opening);
      AddFunction(head, std::string_view(text_).substr(opening + 1, end - opening - 1));
    } else if (!Contains(head, ".func") && !Contains(head, ".pragma")) {
      declarations[Declaration(head).name] = head;
    }
    start = end + 1;
  }
}

void PtxModule::AddFunction(const std::string& head, std::string_view body) {
  for (std::string_view keyword : {".entry", ".func"}) {
    if (!Contains(head, keyword)) continue;
    const std::string rest = Trim(head.substr(head.find(keyword) + keyword.size()));
    const std::string after_results = Trim(rest.substr(rest[0] == '(' ? rest.find(')') + 1 : 0));
    functions[after_results.substr(0, after_results.find_first_of("( \n\t"))] = {rest, body};
    return;
  }
}

const Kernel* PtxModule::FindKernel(const std::string& name) {
  if (!functions.count(name)) return nullptr;
  if (!programs_.count(name)) programs_.emplace(name, Decode(*this, name));
  return &programs_.at(name);
}

std::optional<Range> PtxModule::FindGlobal(const std::string& name) {
  if (globals_.count(name)) return globals_.at(name);
  if (!declarations.count(name)) return std::nullopt;
  const Declaration declaration(declarations.at(name));
  const uint64_t address = Allocate(std::max(declaration.bytes, 1u));
  char* bytes = BytesForKernel(address, declaration.bytes);
  std::memset(bytes, 0, declaration.bytes);
  for (const std::string& element : declaration.initializer) {
    const uint64_t value = IsNumber(element) ? ParseNumber(element) : 0;  // an address becomes null
    std::memcpy(bytes, &value, declaration.element_bytes);
    bytes += declaration.element_bytes;
  }
  return globals_[name] = {address, declaration.bytes};
}

}  // namespace ptx
}  // namespace simulated_gpu
