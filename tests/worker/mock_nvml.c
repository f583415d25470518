/* Stands in for NVIDIA's management library: a machine with two GPUs. */
#include <stdio.h>

static const char *uuids[] = {"GPU-aaaa1111", "GPU-bbbb2222"};

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, const char ***handle) { *handle = uuids + index; return 0; }
int nvmlDeviceGetUUID(const char **handle, char *text, unsigned size) { snprintf(text, size, "%s", *handle); return 0; }

int nvmlDeviceGetName(const char **handle, char *text, unsigned size) {
    snprintf(text, size, "Mock %d", (int)(handle - uuids));
    return 0;
}

int nvmlDeviceGetMemoryInfo(const char **handle, unsigned long long *total_free_used) {
    total_free_used[0] = total_free_used[1] = (16ULL << 30) * (1 + (handle - uuids));
    total_free_used[2] = 0;
    return 0;
}
