/* Stands in for NVIDIA's management library: a machine with two GPUs. MOCK_NVML in the environment changes it:
   `lost` loses the second, `mig` splits it in two, `shared` gives each another process, and `exclusive` that mode. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };

static const char *uuids[] = {"GPU-aaaa1111", "GPU-bbbb2222", "MIG-cccc3333", "MIG-dddd4444"};
static const unsigned long long gib[] = {16, 32, 10, 20};
typedef const char **Handle;

static int is(const char *state) { return getenv("MOCK_NVML") && !strcmp(getenv("MOCK_NVML"), state); }
static int is_split(Handle handle) { return is("mig") && handle == uuids + 1; }

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return SUCCESS; }
int nvmlDeviceGetUUID(Handle handle, char *text, unsigned size) { snprintf(text, size, "%s", *handle); return SUCCESS; }
int nvmlDeviceGetComputeMode(Handle handle, int *mode) { *mode = is("exclusive") ? 3 : 0; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    *handle = uuids + index;
    return is("lost") && index == 1 ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *handle) {
    for (*handle = uuids; *handle < uuids + 4; ++*handle)
        if (!strcmp(**handle, uuid)) return SUCCESS;
    return NOT_FOUND;
}

int nvmlDeviceGetMaxMigDeviceCount(Handle handle, unsigned *count) {
    *count = 7;
    return is_split(handle) ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Handle card, unsigned index, Handle *handle) {
    if (index >= 2) return NOT_FOUND;
    *handle = uuids + 2 + index;
    return SUCCESS;
}

int nvmlDeviceGetName(Handle handle, char *text, unsigned size) {
    snprintf(text, size, "Mock %d", (int)(handle - uuids));
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Handle handle, unsigned long long *total_free_used) {
    total_free_used[0] = total_free_used[1] = gib[handle - uuids] << 30;
    total_free_used[2] = 0;
    return is_split(handle) ? NO_PERMISSION : SUCCESS; /* as in a container */
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned *count, void *processes) {
    *count = is("shared");
    return *count && !processes ? INSUFFICIENT_SIZE : SUCCESS;
}
