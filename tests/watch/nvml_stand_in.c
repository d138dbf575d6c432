/* A stand-in for libnvidia-ml.so.1, with two GPUs. The structs are those of nvml.h.
 *
 * Each value is a file named "<gpu>.<key>" in the folder $STAND_IN, read at every call. A missing
 * file means "not supported", "E<n>" returns error n, and "hang" blocks until the file changes.
 * "<gpu>.all" applies to every call on that GPU. -DOLD builds the calls of an R455 driver instead.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
typedef unsigned long long u64;
typedef void *Device; /* its index, plus 1 */

static int file_text(intptr_t gpu, const char *key, char *text) {
    char path[1024];
    snprintf(path, sizeof path, "%s/%d.%s", getenv("STAND_IN"), (int)gpu - 1, key);
    for (;; usleep(10000)) {
        FILE *file = fopen(path, "r");
        if (!file) return NOT_SUPPORTED;
        text[fread(text, 1, 79, file)] = 0;
        fclose(file);
        if (strcmp(text, "hang")) return text[0] == 'E' ? atoi(text + 1) : OK;
    }
}

static int text_of(Device gpu, const char *key, char *text) {
    int status = file_text((intptr_t)gpu, "all", text);
    return status == OK || status == NOT_SUPPORTED ? file_text((intptr_t)gpu, key, text) : status;
}

static int number(Device gpu, const char *key, unsigned suffix, long long *value) {
    char name[64], text[80];
    snprintf(name, sizeof name, key, suffix);
    int status = text_of(gpu, name, text);
    *value = status == OK ? strtoll(text, NULL, 0) : 0;
    return status;
}

#define READ(key, suffix, target) \
    long long value; int status = number(gpu, key, suffix, &value); target = value; return status

int nvmlInitWithFlags(unsigned flags) { char text[80]; return file_text(1, "init", text); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int status) { return "Stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return file_text(1, "driver", text); }
int nvmlSystemGetCudaDriverVersion(int *out) { Device gpu = (Device)1; READ("cuda", 0, *out); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *gpu) { *gpu = (Device)(intptr_t)(index + 1); return OK; }
int nvmlDeviceGetIndex(Device gpu, unsigned *index) { *index = (intptr_t)gpu - 1; return OK; }
int nvmlDeviceGetHandleByUUID(const char *uuid, Device *gpu) {
    char text[80];
    for (intptr_t each = 1; each <= 2; each++)
        if (file_text(each, "uuid", text) == OK && !strcmp(text, uuid)) { *gpu = (Device)each; return OK; }
    return NOT_FOUND;
}
int nvmlDeviceGetName(Device gpu, char *text, unsigned size) { return text_of(gpu, "name", text); }
int nvmlDeviceGetUUID(Device gpu, char *text, unsigned size) { return text_of(gpu, "uuid", text); }
int nvmlDeviceGetCudaComputeCapability(Device gpu, int *major, int *minor) { *minor = 0; READ("major", 0, *major); }
int nvmlDeviceGetTemperatureThreshold(Device gpu, unsigned kind, unsigned *out) { READ("threshold%u", kind, *out); }
int nvmlDeviceGetClockInfo(Device gpu, unsigned kind, unsigned *out) { READ("clock%u", kind, *out); }
int nvmlDeviceGetMaxClockInfo(Device gpu, unsigned kind, unsigned *out) { READ("max_clock%u", kind, *out); }
int nvmlDeviceGetFanSpeed(Device gpu, unsigned *out) { READ("fan", 0, *out); }
int nvmlDeviceGetPowerUsage(Device gpu, unsigned *out) { READ("power_mw", 0, *out); }
int nvmlDeviceGetEnforcedPowerLimit(Device gpu, unsigned *out) { READ("limit_mw", 0, *out); }
int nvmlDeviceGetUtilizationRates(Device gpu, unsigned out[2]) { READ("busy", 0, out[0]); }

struct Process { unsigned pid; u64 memory; unsigned instance, compute_instance; };
/* The processes are numbered from 1, so those that draw are among those that compute. */
static int processes(Device gpu, const char *key, unsigned *count, struct Process *list) {
    long long running;
    int status = number(gpu, key, 0, &running);
    if (status == OK && running > *count) status = INSUFFICIENT_SIZE;
    for (unsigned each = 0; status == OK && each < running; each++) list[each].pid = each + 1;
    *count = running;
    return status;
}
#ifdef OLD
#define RUNNING(kind) nvmlDeviceGet##kind##RunningProcesses_v2
#else
#define RUNNING(kind) nvmlDeviceGet##kind##RunningProcesses_v3
/* A GPU whose UUID starts with MIG- is a part of the first. */
int nvmlDeviceIsMigDeviceHandle(Device gpu, unsigned *out) {
    char text[80];
    *out = text_of(gpu, "uuid", text) == OK && !strncmp(text, "MIG-", 4);
    return OK;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device part, Device *gpu) { *gpu = (Device)1; return OK; }
#endif
int RUNNING(Compute)(Device gpu, unsigned *count, struct Process *list) { return processes(gpu, "processes", count, list); }
int RUNNING(Graphics)(Device gpu, unsigned *count, struct Process *list) { return processes(gpu, "drawing", count, list); }

#ifdef OLD
int nvmlDeviceGetTemperature(Device gpu, unsigned sensor, unsigned *out) { READ("temperature", 0, *out); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Device gpu, u64 *out) { READ("reasons", 0, *out); }
int nvmlDeviceGetViolationStatus(Device gpu, unsigned policy, u64 out[2]) { READ("violation%u", policy, out[1]); }
int nvmlDeviceGetMemoryInfo(Device gpu, struct { u64 total, free, used; } *out) {
    long long used;
    int status = number(gpu, "used", 0, &used);
    out->total = 24576ULL << 20, out->used = used, out->free = out->total - used;
    return status;
}
#else
int nvmlDeviceGetTemperatureV(Device gpu, struct { unsigned version, sensor; int degrees; } *out) {
    READ("temperature", 0, out->degrees);
}
int nvmlDeviceGetMarginTemperature(Device gpu, struct { unsigned version; int degrees; } *out) {
    READ("margin", 0, out->degrees);
}
int nvmlDeviceGetCurrentClocksEventReasons(Device gpu, u64 *out) { READ("reasons", 0, *out); }
int nvmlDeviceGetMemoryInfo_v2(Device gpu, struct { unsigned version; u64 total, reserved, free, used; } *out) {
    long long used;
    int status = number(gpu, "used", 0, &used);
    out->total = 24576ULL << 20, out->reserved = 400ULL << 20, out->used = used;
    out->free = out->total - out->reserved - used;
    return status;
}
struct Field { uint32_t id, scope; int64_t time, latency; unsigned type, status; long long value; };
int nvmlDeviceGetFieldValues(Device gpu, int count, struct Field *fields) {
    for (struct Field *field = fields; field < fields + count; field++) {
        field->status = number(gpu, "field%u", field->id, &field->value);
        field->type = field->id == 82 ? 1 : 3; /* unsigned int, unsigned long long */
        if (field->status != OK) field->value = 12345; /* rubbish, which must not be believed */
    }
    char text[80];
    int status = file_text((intptr_t)gpu, "all", text);
    return status == NOT_SUPPORTED ? OK : status;
}
#endif
