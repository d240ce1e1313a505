// Each GPU's primary context, and each thread's stack of current ones.
#include "tests/simulated_gpu/driver/state.h"

using namespace simulated_gpu;

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER(kInit);
  *context = ContextOfDevice(device);
  if (*context == nullptr) return CUDA_ERROR_INVALID_DEVICE;
  (*context)->active = true;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  ENTER(kInit);
  const CUctx_st* context = ContextOfDevice(device);
  if (context == nullptr) return CUDA_ERROR_INVALID_DEVICE;
  *flags = context->flags;
  *active = context->active;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
  ENTER(kInit);
  CUctx_st* context = ContextOfDevice(device);
  if (context == nullptr) return CUDA_ERROR_INVALID_DEVICE;
  context->flags = flags;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = CurrentContext();
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (CurrentContext()) ContextStack().pop_back();
  if (context) ContextStack().push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER(kInit);
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  ContextStack().push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER(kContext);
  if (context) *context = CurrentContext();
  ContextStack().pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  ENTER(kContext);
  *device = HandleOf(CurrentContext()->ordinal);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  ENTER(kInit);
  if (context == nullptr) context = CurrentContext();
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  *id = context->id;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  ENTER(kContext);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return CUDA_SUCCESS;
}
