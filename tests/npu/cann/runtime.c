// The part of CANN's runtime that must answer. Device memory is host memory, work is done at once,
// and each wait is counted. build.py adds every other name as a function that does nothing.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NO_CONTEXT = 107002, STREAM_IS_CAPTURED = 107027 };
enum { ALIGNMENT = 512, CORES = 24 };

long mock_waits;     // for a stream or the whole device; a wait for one event is not among them
long mock_launches;  // of aclnn operators
static int device = -1;
static void *captured_stream, *captured_graph;

void *mock_handle(void) {
  static uintptr_t last = 4096;
  return (void *)__atomic_add_fetch(&last, 64, __ATOMIC_RELAXED);
}

static int host_waits(void) {
  mock_waits++;
  return captured_stream ? STREAM_IS_CAPTURED : OK;
}

#define GIVES(name, parameters, value) \
  int name parameters {                \
    *out = value;                      \
    return OK;                         \
  }
#define WRITES(name, parameters, text) \
  int name parameters {                \
    strcpy(out, text);                 \
    return OK;                         \
  }
#define WAITS(name) \
  int name(void) { return host_waits(); }
#define ALLOCATES(name) \
  int name(void **out, size_t bytes) { return posix_memalign(out, ALIGNMENT, bytes + ALIGNMENT); }

// The machine. build.py defines CHIP and CANN.
const char *aclrtGetSocName(void) { return CHIP; }
const char *aclGetRecentErrMsg(void) { return "the mock of CANN refused it"; }
WRITES(aclsysGetCANNVersion, (int package, char *out), CANN)
WRITES(aclsysGetVersionStr, (char *package, char *out), strcasecmp(package, "driver") ? CANN : "25.5.0")
WRITES(aclGetCompileopt, (int option, char *out), "disable")
size_t aclGetCompileoptSize(void) { return sizeof "disable"; }
GIVES(drvGetDevNum, (uint32_t *out), 1)
GIVES(aclrtGetDeviceCount, (uint32_t *out), 1)
GIVES(aclrtGetLogicDevIdByUserDevId, (int id, int *out), id)
GIVES(aclrtDeviceCanAccessPeer, (int *out), 1)
GIVES(aclrtGetDeviceInfo, (int id, int fact, int64_t *out), CORES)
GIVES(aclGetDeviceCapability, (int id, int fact, int64_t *out), CORES)
GIVES(aclrtGetDeviceResLimit, (int id, int kind, uint32_t *out), CORES)
GIVES(aclrtGetResInCurrentThread, (int kind, uint32_t *out), CORES)
GIVES(aclrtGetSysParamOpt, (int option, int64_t *out), 0)
GIVES(aclGetCannAttributeList, (void **list, size_t *out), 0)
GIVES(aclGetCannAttribute, (int attribute, int *out), 1)

// The current device.
GIVES(aclrtGetPrimaryCtxState, (int id, uint32_t *flags, int *out), device >= 0)

int aclrtSetDevice(int id) {
  device = id;
  return OK;
}

int aclrtGetDevice(int *out) {
  if (device < 0) return NO_CONTEXT;
  *out = device;
  return OK;
}

int aclrtGetCurrentContext(void **out) {
  *out = &device;
  return device < 0 ? NO_CONTEXT : OK;
}

// Memory. Little is free, since a worker sizes its cache from that.
ALLOCATES(aclrtMalloc)
ALLOCATES(aclrtMallocAlign32)
ALLOCATES(aclrtMallocHost)
ALLOCATES(aclrtMallocHostWithCfg)

int aclrtGetMemInfo(int kind, size_t *available, size_t *total) {
  *available = 256ul << 20;
  *total = 4ul << 30;
  return OK;
}

int aclrtFree(void *memory) {
  free(memory);
  return OK;
}

int aclrtFreeHost(void *memory) { return aclrtFree(memory); }

// Captured work does not run.
int aclrtMemcpyAsync(void *target, size_t room, const void *source, size_t bytes) {
  if (!captured_stream) memmove(target, source, bytes);
  return OK;
}

int aclrtMemsetAsync(void *target, size_t room, int value, size_t bytes) {
  if (!captured_stream) memset(target, value, bytes);
  return OK;
}

int aclrtMemcpyAsyncWithCondition(void *target, size_t room, const void *source, size_t bytes) {
  return aclrtMemcpyAsync(target, room, source, bytes);
}

int aclrtMemcpy(void *target, size_t room, const void *source, size_t bytes) {
  aclrtMemcpyAsync(target, room, source, bytes);
  return host_waits();
}

int aclrtMemset(void *target, size_t room, int value, size_t bytes) {
  memset(target, value, bytes);
  return OK;
}

// Streams and events, which are always complete.
GIVES(aclrtCreateStream, (void **out), mock_handle())
GIVES(aclrtCreateStreamWithConfig, (void **out), mock_handle())
GIVES(aclrtCreateEventWithFlag, (void **out), mock_handle())
GIVES(aclrtCreateEventExWithFlag, (void **out), mock_handle())
GIVES(aclrtStreamQuery, (void *stream, int *out), 0)
GIVES(aclrtQueryEventStatus, (void *event, int *out), 1)
GIVES(aclrtQueryEventWaitStatus, (void *event, int *out), 0)
GIVES(aclrtEventElapsedTime, (float *out), 1)
WAITS(aclrtSynchronizeStream)
WAITS(aclrtSynchronizeStreamWithTimeout)
WAITS(aclrtSynchronizeDevice)
WAITS(aclrtSynchronizeDeviceWithTimeout)

// Graphs.
GIVES(aclmdlRIGetId, (void *graph, uint32_t *out), (uintptr_t)graph)
GIVES(aclmdlRICaptureTaskGrpEnd, (void *stream, void **out), mock_handle())

int aclmdlRICaptureBegin(void *stream) {
  captured_stream = stream;
  captured_graph = mock_handle();
  return OK;
}

int aclmdlRICaptureGetInfo(void *stream, int *is_active, void **graph) {
  *is_active = captured_stream && stream == captured_stream;
  if (graph) *graph = captured_graph;
  return OK;
}

int aclmdlRICaptureEnd(void *stream, void **graph) {
  captured_stream = NULL;
  *graph = captured_graph;
  return OK;
}
