// What XLA asks of NVML about the links between GPUs.
#include <cstdio>

#include "tests/simulated_gpu/driver/state.h"

extern "C" {

constexpr int kNvmlNotSupported = 3;  // XLA logs it, and goes on

int nvmlInit_v2() { return 0; }
int nvmlInitWithFlags() { return 0; }
int nvmlShutdown() { return 0; }
const char* nvmlErrorString(int) { return "a simulated GPU has no NVLink"; }

int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  std::snprintf(version, size, "570.86.10");
  return 0;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = simulated_gpu::GetSettings().architectures.size();
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
  *device = device;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned, void** device) {
  *device = device;
  return 0;
}

int nvmlDeviceGetCurrPcieLinkGeneration(void*, unsigned* generation) {
  *generation = 4;
  return 0;
}

int nvmlDeviceGetCurrPcieLinkWidth(void*, unsigned* lanes) {
  *lanes = 16;
  return 0;
}

int nvmlDeviceGetNvLinkState() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkCapability() { return kNvmlNotSupported; }
int nvmlDeviceGetGpuFabricInfoV() { return kNvmlNotSupported; }
int nvmlDeviceGetFieldValues() { return kNvmlNotSupported; }

}  // extern "C"
