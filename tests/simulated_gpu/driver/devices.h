#ifndef TF_OPTIM_TESTS_SIMULATED_GPU_DRIVER_DEVICES_H_
#define TF_OPTIM_TESTS_SIMULATED_GPU_DRIVER_DEVICES_H_

#include "tests/simulated_gpu/driver/state.h"

namespace simulated_gpu {

constexpr char kDeviceName[] = "Simulated GPU";
constexpr size_t kDeviceBytes = size_t{2} << 30;

int Attribute(const CUctx_st& gpu, CUdevice_attribute attribute);

}  // namespace simulated_gpu

#endif  // TF_OPTIM_TESTS_SIMULATED_GPU_DRIVER_DEVICES_H_
