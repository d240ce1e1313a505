// Turns the text of a kernel, and of each function that it calls, into a Program.
#include <cstdio>
#include <unordered_map>

#include "tests/simulated_gpu/ptx/module.h"
#include "tests/simulated_gpu/ptx/step.h"
#include "tests/simulated_gpu/ptx/text.h"

namespace simulated_gpu::ptx {
namespace {

using Scope = std::unordered_map<std::string, Value>;

std::optional<Mod> ModifierNamed(const std::string& word) {
#define PTX_ENTRY(name) {#name, Mod::name},
  static const auto& known = *new std::unordered_map<std::string, Mod>{PTX_MODIFIERS(PTX_ENTRY)};
#undef PTX_ENTRY
  auto found = known.find(word);
  if (found == known.end()) found = known.find(word + "_");
  return found == known.end() ? std::nullopt : std::optional(found->second);
}

// An instruction that has no handler fails only if it is reached.
Handler HandlerFor(const Instruction& instruction) {
  const auto& arithmetic = instruction.type.is_float() ? FloatHandlers() : IntegerHandlers();
  for (const Handlers* table : {&arithmetic, &ConversionHandlers(), &ComparisonHandlers(),
                                &BitHandlers(), &MemoryHandlers(), &ControlHandlers()}) {
    if (const auto found = table->find(instruction.name); found != table->end()) {
      return found->second;
    }
  }
  return [](Step&) { Fail("unsupported instruction"); };
}

// Reads such as `ld.global.v4.f32`.
void ReadMnemonic(const std::string& mnemonic, Instruction& instruction) {
  for (size_t start = 0, end; start < mnemonic.size(); start = end + 1) {
    end = std::min(mnemonic.find('.', start), mnemonic.size());
    std::string word = mnemonic.substr(start, end - start);
    word = word.substr(0, word.find("::"));
    if (start == 0) {
      instruction.name = word;
    } else if (const Type type = TypeNamed(word); type.kind != Type::kNone) {
      (instruction.type.kind == Type::kNone ? instruction.type : instruction.source_type) = type;
    } else if (const std::optional<Mod> modifier = ModifierNamed(word)) {
      instruction.modifiers.set(static_cast<int>(*modifier));
    }
  }
}

class Decoder {
 public:
  explicit Decoder(PtxModule& module) : module_(module) {}

  Program Run(const std::string& kernel) {
    uint32_t parameter_bytes = 0;
    program_.parameters = Declare(kernel, parameter_bytes, kParameterSpace).parameters;
    const std::string& head = module_.functions.at(kernel).head;
    if (const size_t bounds = head.find(".maxntid"); bounds != head.npos) {
      uint32_t x = 1, y = 1, z = 1;
      std::sscanf(head.c_str() + bounds, ".maxntid %u , %u , %u", &x, &y, &z);
      program_.most_threads = x * y * z;
    }
    for (size_t k = 0; k < order_.size(); ++k) ReadFunction(std::string(order_[k]));
    for (const auto& [at, callee] : calls_) program_.code[at].targets = {frames_.at(callee).start};
    return std::move(program_);
  }

 private:
  // Each function has one fixed frame in local memory, so recursion does not work.
  struct Frame {
    std::vector<Range> parameters, results;
    Scope names;
    int start = 0;
  };

  const Frame& Declare(const std::string& function, uint32_t& used, uint64_t space) {
    if (frames_.count(function)) return frames_.at(function);
    order_.push_back(function);
    Frame& frame = frames_[function];
    const std::string& head = module_.functions.at(function).head;
    const auto read_list = [&](size_t opening, std::vector<Range>& ranges) {
      const size_t size = head.find(')', opening) - opening + 1;
      for (const std::string& text : Split(Inside(head.substr(opening, size)))) {
        const Declaration declaration(text);
        ranges.push_back({declaration.PlaceIn(used), declaration.bytes});
        frame.names[declaration.name].constant = space + ranges.back().start;
      }
    };
    if (head[0] == '(') read_list(0, frame.results);
    if (const size_t at = head.find('(', 1); at != head.npos) read_list(at, frame.parameters);
    return frame;
  }

  int NextIndex() const { return static_cast<int>(program_.code.size()); }

  void ReadFunction(const std::string& name) {
    Frame& frame = frames_.at(name);
    frame.start = NextIndex();
    scopes_ = {frame.names};
    int reg = 0;
    for (const char* special : kSpecialRegisters) scopes_[0][special].reg = reg++;
    ReadBody(module_.functions.at(name).body);
    ReadInstruction("ret");
    for (const auto& [at, label] : branches_) {
      const auto table = branch_tables_.find(label);
      for (const auto& one : table == branch_tables_.end() ? std::vector{label} : table->second) {
        program_.code[at].targets.push_back(labels_.at(one));
      }
    }
    branches_.clear();
  }

  void ReadBody(std::string_view body) {
    std::string label;
    for (size_t at = 0, end; (at = body.find_first_not_of(" \t\r\n;", at)) != body.npos;
         at = end + 1) {
      end = at;
      if (body[at] == '{') {
        scopes_.emplace_back();
        continue;
      }
      if (body[at] == '}') {
        scopes_.pop_back();
        continue;
      }
      while (end < body.size() && (std::isalnum(body[end]) || std::strchr("_$ ", body[end]))) ++end;
      if (body.substr(end, 1) == ":") {
        label = Trim(std::string(body.substr(at, end - at)));
        labels_[label] = NextIndex();
        continue;
      }
      end = std::min(body.find(';', at), body.size());
      const std::string statement = Trim(std::string(body.substr(at, end - at)));
      if (StartsWith(statement, ".branchtargets")) {
        branch_tables_[label] = Split(statement.substr(std::strlen(".branchtargets")));
      } else if (statement[0] == '.') {
        ReadDirective(statement);
      } else {
        ReadInstruction(statement);
      }
    }
  }

  void ReadDirective(const std::string& text) {
    Scope& scope = scopes_.back();
    if (StartsWith(text, ".reg") && !Contains(text, "<")) {
      for (const std::string& part : Split(text)) {
        scope[part.substr(part.find_last_of(" \t") + 1)] = {program_.registers++};
      }
    } else if (StartsWith(text, ".shared")) {
      const Declaration declaration(text);
      scope[declaration.name] = {-1, declaration.PlaceIn(program_.shared_bytes)};
    } else if (StartsWith(text, ".local") || StartsWith(text, ".param")) {
      const Declaration declaration(text);
      const uint64_t space = StartsWith(text, ".param") ? kLocalSpace : 0;
      scope[declaration.name] = {-1, space + declaration.PlaceIn(program_.local_bytes)};
    }
  }

  void ReadInstruction(std::string text) {
    Instruction instruction;
    instruction.text = text;
    if (text[0] == '@') {
      const size_t end = text.find_first_of(" \t");
      instruction.guard = ReadValue(text.substr(1, end - 1));
      text = Trim(text.substr(end));
    }
    const size_t end = std::min(text.find_first_of(" \t\n({"), text.size());
    ReadMnemonic(text.substr(0, end), instruction);
    std::vector<std::string> parts = Split(text.substr(end));
    if (instruction.name == "call") {
      ReadCall(parts, instruction);
    } else {
      if (instruction.name == "bra" || instruction.name == "brx") {
        branches_[NextIndex()] = parts.back();
        parts.pop_back();
      }
      for (const std::string& part : parts) instruction.operands.push_back(ReadOperand(part));
    }
    instruction.handler = HandlerFor(instruction);
    program_.code.push_back(std::move(instruction));
  }

  // The parts are `(result), callee, (arguments)`, and the first and last may be absent.
  void ReadCall(const std::vector<std::string>& parts, Instruction& call) {
    const size_t has_result = parts[0][0] == '(';
    const std::string& callee = parts[has_result];
    if (!module_.functions.count(callee)) {
      call.name = "call of an external function";  // such as vprintf; it has no handler
      return;
    }
    calls_[NextIndex()] = callee;
    const Frame& frame = Declare(callee, program_.local_bytes, kLocalSpace);
    const auto offset_of = [&](const std::string& name) {
      return static_cast<uint32_t>(ReadValue(name).constant);
    };
    if (has_result) {
      const auto [start, size] = frame.results.at(0);
      call.results.push_back({uint32_t(start), offset_of(Trim(Inside(parts[0]))), uint32_t(size)});
    }
    if (parts.size() == has_result + 1) return;
    for (const std::string& argument : Split(Inside(parts[has_result + 1]))) {
      const auto [start, size] = frame.parameters.at(call.arguments.size());
      call.arguments.push_back({offset_of(argument), uint32_t(start), uint32_t(size)});
    }
  }

  Operand ReadOperand(std::string text) {
    Operand operand;
    if (text[0] == '{') {
      for (const std::string& part : Split(Inside(text))) {
        operand.members.push_back(ReadValue(part));
      }
      return operand;
    }
    if (text[0] == '[') text = Inside(text);
    const size_t sign = text.find_first_of("|+");
    static_cast<Value&>(operand) = ReadValue(Trim(text.substr(0, sign)));
    if (sign == text.npos) return operand;
    const std::string rest = Trim(text.substr(sign + 1));
    if (text[sign] == '|') {
      operand.second = ReadValue(rest);
    } else {
      operand.constant += ParseNumber(rest);
    }
    return operand;
  }

  Value ReadValue(const std::string& text) {
    if (IsNumber(text)) return {-1, ParseNumber(text)};
    if (text[0] == '!') return {ReadValue(Trim(text.substr(1))).reg, 0, true};
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->find(text); found != scope->end()) return found->second;
    }
    // A name that is not known yet is a new register, so `.reg %r<9>` needs no parsing.
    if (!module_.declarations.count(text)) return scopes_[0][text] = {program_.registers++};
    return scopes_[0][text] = {-1, AddressOf(text)};
  }

  // Of a variable that the module declares.
  uint64_t AddressOf(const std::string& name) {
    const std::string& text = module_.declarations.at(name);
    if (!Contains(text, ".shared")) return module_.FindGlobal(name)->start;
    if (Contains(text, ".extern")) return kDynamicSharedStart;
    if (!shared_.count(name)) shared_[name] = Declaration(text).PlaceIn(program_.shared_bytes);
    return shared_.at(name);
  }

  PtxModule& module_;
  Program program_;
  std::map<std::string, Frame> frames_;
  std::vector<std::string> order_;  // it grows as calls are found
  std::map<int, std::string> calls_;
  std::map<std::string, uint32_t> shared_;

  // Of the function that is being read.
  std::vector<Scope> scopes_;
  std::map<std::string, int> labels_;
  std::map<int, std::string> branches_;
  std::map<std::string, std::vector<std::string>> branch_tables_;
};

}  // namespace

Program Decode(PtxModule& module, const std::string& kernel) { return Decoder(module).Run(kernel); }

}  // namespace simulated_gpu::ptx
