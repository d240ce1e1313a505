// The instructions that the lanes of a warp execute together.
#include "tests/simulated_gpu/ptx/step.h"

namespace simulated_gpu::ptx {
namespace {

// The lanes that take part in a collective, and the first source operand of each.
struct Meeting {
  bool Includes(int lane) const { return members >> lane & 1; }

  template <class Predicate>
  uint32_t MembersWhere(Predicate holds) const {
    uint32_t found = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      if (Includes(lane) && holds(offered[lane])) found |= 1u << lane;
    }
    return found;
  }

  uint32_t members = 0;
  uint64_t offered[kWarpSize] = {};
};

void Shuffle(Step& s, int lane, const Meeting& meeting) {
  const int operand = s[2] & 31, clamp = s[3] & 31, segment = s[3] >> 8 & 31;
  const int bound = (lane & segment) | (clamp & ~segment);
  const int source = s.Has(Mod::up)     ? lane - operand
                     : s.Has(Mod::down) ? lane + operand
                     : s.Has(Mod::bfly) ? lane ^ operand
                                        : (lane & segment) | (operand & ~segment);
  const bool in_range = s.Has(Mod::up) ? source >= bound : source <= bound;
  s.SetMasked(meeting.offered[in_range ? source : lane]);
  s.SetSecond(in_range);
}

void Vote(Step& s, int, const Meeting& meeting) {
  const uint32_t ayes = meeting.MembersWhere([](uint64_t x) { return x & 1; });
  if (s.Has(Mod::ballot)) return s.Set(ayes);
  if (s.Has(Mod::any)) return s.Set(ayes != 0);
  s.Set(ayes == meeting.members || (!s.Has(Mod::all) && ayes == 0));
}

void Match(Step& s, int, const Meeting& meeting) {
  const uint32_t alike =
      meeting.MembersWhere([&](uint64_t x) { return Extend(x, s.type) == s.Extended(1); });
  const bool holds = !s.Has(Mod::all) || alike == meeting.members;
  s.Set(holds ? alike : 0);
  s.SetSecond(holds);
}

void ReduceLanes(Step& s, int own, const Meeting& meeting) {
  uint64_t result = s.Extended(1);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if (lane == own || !meeting.Includes(lane)) continue;
    result = Reduce(s, result, Extend(meeting.offered[lane], s.type));
  }
  s.SetMasked(result);
}

using Collective = void (*)(Step&, int lane, const Meeting&);

Collective CollectiveNamed(const std::string& name) {
  if (name == "shfl") return Shuffle;
  if (name == "vote") return Vote;
  if (name == "match") return Match;
  if (name == "redux") return ReduceLanes;
  if (name == "activemask") return [](Step& s, int, const Meeting& m) { s.Set(m.members); };
  return [](Step&, int, const Meeting&) {};  // a barrier
}

// Nothing if a lane that the leader waits for has not arrived.
std::optional<Meeting> Gather(const Step& leader, Thread* lanes, int count) {
  const std::string& name = leader.instruction.name;
  const bool takes_whoever_came = name == "activemask";
  const uint64_t expected = takes_whoever_came ? ~0u : leader.Last();
  Meeting meeting;
  for (int lane = 0; lane < count; ++lane) {
    if (!(expected >> lane & 1) || lanes[lane].state == Thread::kFinished) continue;
    const Step step(leader.block, lanes[lane]);
    if (lanes[lane].state == Thread::kWaitsForWarp && step.instruction.name == name) {
      meeting.members |= 1u << lane;
      meeting.offered[lane] = step[1];
    } else if (!takes_whoever_came) {
      return std::nullopt;
    }
  }
  return meeting;
}

}  // namespace

bool MeetInWarp(Block& block, Thread* lanes, int count) {
  bool met = false;
  for (int first = 0; first < count; ++first) {
    if (lanes[first].state != Thread::kWaitsForWarp) continue;
    const Step leader(block, lanes[first]);
    const std::optional<Meeting> meeting = Gather(leader, lanes, count);
    if (!meeting || !meeting->Includes(first)) continue;
    const Collective collective = CollectiveNamed(leader.instruction.name);
    for (int lane = 0; lane < count; ++lane) {
      if (!meeting->Includes(lane)) continue;
      Step step(block, lanes[lane]);
      collective(step, lane, *meeting);
      lanes[lane].state = Thread::kRunning;
    }
    met = true;
  }
  return met;
}

}  // namespace simulated_gpu::ptx
