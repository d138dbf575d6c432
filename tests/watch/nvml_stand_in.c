/* A stand-in for libnvidia-ml.so.1, with two cards. The structs are those of nvml.h.
 *
 * Each value is a file named "<card>.<key>" in the folder $STAND_IN, read at every call. A missing
 * file means "not supported", "E<n>" returns error n, and "hang" blocks until the file changes.
 * "<card>.all" applies to every call on that card. -DOLD builds the calls of an R510 driver instead.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
typedef unsigned long long u64;
typedef void *Card; /* its index, plus 1 */

static int file_text(intptr_t card, const char *key, char *text) {
    char path[1024];
    snprintf(path, sizeof path, "%s/%d.%s", getenv("STAND_IN"), (int)card - 1, key);
    for (;; usleep(10000)) {
        FILE *file = fopen(path, "r");
        if (!file) return NOT_SUPPORTED;
        text[fread(text, 1, 79, file)] = 0;
        fclose(file);
        if (strcmp(text, "hang")) return text[0] == 'E' ? atoi(text + 1) : OK;
    }
}

static int text_of(Card card, const char *key, char *text) {
    int status = file_text((intptr_t)card, "all", text);
    return status == OK || status == NOT_SUPPORTED ? file_text((intptr_t)card, key, text) : status;
}

static int number(Card card, const char *key, unsigned suffix, long long *value) {
    char name[64], text[80];
    snprintf(name, sizeof name, key, suffix);
    int status = text_of(card, name, text);
    *value = status == OK ? strtoll(text, NULL, 0) : 0;
    return status;
}

#define READ(key, suffix, target) \
    long long value; int status = number(card, key, suffix, &value); target = value; return status

int nvmlInitWithFlags(unsigned flags) { char text[80]; return file_text(1, "init", text); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int status) { return "Stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return file_text(1, "driver", text); }
int nvmlSystemGetCudaDriverVersion(int *out) { Card card = (Card)1; READ("cuda", 0, *out); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card *card) { *card = (Card)(intptr_t)(index + 1); return OK; }
int nvmlDeviceGetIndex(Card card, unsigned *index) { *index = (intptr_t)card - 1; return OK; }
int nvmlDeviceGetHandleByUUID(const char *uuid, Card *card) {
    char text[80];
    for (intptr_t each = 1; each <= 2; each++)
        if (file_text(each, "uuid", text) == OK && !strcmp(text, uuid)) { *card = (Card)each; return OK; }
    return NOT_FOUND;
}
int nvmlDeviceGetName(Card card, char *text, unsigned size) { return text_of(card, "name", text); }
int nvmlDeviceGetUUID(Card card, char *text, unsigned size) { return text_of(card, "uuid", text); }
int nvmlDeviceGetCudaComputeCapability(Card card, int *major, int *minor) { *minor = 0; READ("major", 0, *major); }
int nvmlDeviceGetTemperatureThreshold(Card card, unsigned kind, unsigned *out) { READ("threshold%u", kind, *out); }
int nvmlDeviceGetClockInfo(Card card, unsigned kind, unsigned *out) { READ("clock%u", kind, *out); }
int nvmlDeviceGetMaxClockInfo(Card card, unsigned kind, unsigned *out) { READ("max_clock%u", kind, *out); }
int nvmlDeviceGetFanSpeed(Card card, unsigned *out) { READ("fan", 0, *out); }
int nvmlDeviceGetPowerUsage(Card card, unsigned *out) { READ("power_mw", 0, *out); }
int nvmlDeviceGetEnforcedPowerLimit(Card card, unsigned *out) { READ("limit_mw", 0, *out); }
int nvmlDeviceGetUtilizationRates(Card card, unsigned out[2]) { READ("busy", 0, out[0]); }

int nvmlDeviceGetComputeRunningProcesses_v3(Card card, unsigned *count, void *list) {
    long long running;
    int status = number(card, "processes", 0, &running);
    if (status == OK && running > *count) status = INSUFFICIENT_SIZE;
    *count = running;
    return status;
}

#ifdef OLD
int nvmlDeviceGetTemperature(Card card, unsigned sensor, unsigned *out) { READ("temperature", 0, *out); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Card card, u64 *out) { READ("reasons", 0, *out); }
int nvmlDeviceGetViolationStatus(Card card, unsigned policy, u64 out[2]) { READ("violation%u", policy, out[1]); }
int nvmlDeviceGetMemoryInfo(Card card, struct { u64 total, free, used; } *out) {
    long long used;
    int status = number(card, "used", 0, &used);
    out->total = 24576ULL << 20, out->used = used, out->free = out->total - used;
    return status;
}
#else
int nvmlDeviceGetTemperatureV(Card card, struct { unsigned version, sensor; int degrees; } *out) {
    READ("temperature", 0, out->degrees);
}
int nvmlDeviceGetMarginTemperature(Card card, struct { unsigned version; int degrees; } *out) {
    READ("margin", 0, out->degrees);
}
int nvmlDeviceGetCurrentClocksEventReasons(Card card, u64 *out) { READ("reasons", 0, *out); }
int nvmlDeviceGetMemoryInfo_v2(Card card, struct { unsigned version; u64 total, reserved, free, used; } *out) {
    long long used;
    int status = number(card, "used", 0, &used);
    out->total = 24576ULL << 20, out->reserved = 400ULL << 20, out->used = used;
    out->free = out->total - out->reserved - used;
    return status;
}
struct Field { uint32_t id, scope; int64_t time, latency; unsigned type, status; long long value; };
int nvmlDeviceGetFieldValues(Card card, int count, struct Field *fields) {
    for (struct Field *field = fields; field < fields + count; field++) {
        field->status = number(card, "field%u", field->id, &field->value);
        field->type = field->id == 82 ? 1 : 3; /* unsigned int, unsigned long long */
        if (field->status != OK) field->value = 12345; /* rubbish, which must not be believed */
    }
    char text[80];
    int status = file_text((intptr_t)card, "all", text);
    return status == NOT_SUPPORTED ? OK : status;
}
#endif
