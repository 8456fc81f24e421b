/* As much of libcuda as Triton's launcher needs. It runs nothing, and reports each launch. */

#include <cuda.h>
#include <string.h>

typedef void Listener(const unsigned long long *settings, void **parameters);
Listener *listener;

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **parameters, void **extra) {
  unsigned long long dependent = 0;
  for (unsigned i = 0; i < c->numAttrs; i++) {
    if (c->attrs[i].id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      return CUDA_ERROR_INVALID_VALUE;
    dependent = c->attrs[i].value.programmaticStreamSerializationAllowed;
  }
  if (extra || (size_t)c->hStream == 13) return CUDA_ERROR_INVALID_HANDLE;
  unsigned long long settings[] = {
      (size_t)f,    (size_t)c->hStream, c->gridDimX,  c->gridDimY,       c->gridDimZ,
      c->blockDimX, c->blockDimY,       c->blockDimZ, c->sharedMemBytes, dependent};
  if (listener) listener(settings, parameters);
  return CUDA_SUCCESS;
}

/* The address comes first, and then all else that describes the tensor. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *shape, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  memset(map, 0, sizeof *map);
  cuuint64_t *next = map->opaque;
  *next++ = (size_t)address;
  *next++ = type | swizzle << 8 | promotion << 12 | fill << 16;
  for (unsigned i = 0; i < rank; i++) {
    *next++ = shape[i] << 16 | box[i];
    *next++ = i + 1 < rank ? strides[i] : 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name) {
  static size_t count;
  *f = (CUfunction)(++count << 40);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute name, CUdeviceptr address) {
  *(CUdeviceptr *)out = address;
  return CUDA_SUCCESS;
}

#define GIVES(name, out, value, ...) \
  CUresult name(__VA_ARGS__) { *out = value; return CUDA_SUCCESS; }

GIVES(cuGetErrorString, out, "a fake error", CUresult error, const char **out)
GIVES(cuCtxGetCurrent, out, (CUcontext)1, CUcontext *out)
GIVES(cuDeviceGet, out, 0, CUdevice *out, int index)
GIVES(cuDriverGetVersion, out, 13000, int *out)
GIVES(cuDeviceGetAttribute, out, 227 * 1024, int *out, CUdevice_attribute name, CUdevice device)
GIVES(cuFuncGetAttribute, out, 1024, int *out, CUfunction_attribute name, CUfunction f)
GIVES(cuModuleLoadData, out, (CUmodule)1, CUmodule *out, const void *image)

#define SUCCEEDS(name, ...) CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }

SUCCEEDS(cuFuncSetAttribute, CUfunction f, CUfunction_attribute name, int value)
SUCCEEDS(cuFuncSetCacheConfig, CUfunction f, CUfunc_cache config)
SUCCEEDS(cuModuleUnload, CUmodule module)
SUCCEEDS(cuCtxSetCurrent, CUcontext context)
SUCCEEDS(cuCtxGetDevice, CUdevice *device)
SUCCEEDS(cuCtxGetLimit, size_t *value, CUlimit limit)
SUCCEEDS(cuCtxSetLimit, CUlimit limit, size_t value)
SUCCEEDS(cuDevicePrimaryCtxRetain, CUcontext *context, CUdevice device)
SUCCEEDS(cuPointerGetAttributes, unsigned count, CUpointer_attribute *names, void **out, CUdeviceptr address)
SUCCEEDS(cuStreamIsCapturing, CUstream stream, CUstreamCaptureStatus *status)
