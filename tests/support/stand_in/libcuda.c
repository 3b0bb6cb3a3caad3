/* cuda-python finds every function of the driver through the first. The rest is in driver.py. */

extern int PyGILState_Ensure(void);
extern void PyGILState_Release(int);
extern int PyRun_SimpleStringFlags(const char *, void *);

void *(*stand_in_find)(const char *);

int cuGetProcAddress_v2(const char *name, void **found, int version, long long flags, int *status) {
    if (!stand_in_find) {
        int state = PyGILState_Ensure();
        PyRun_SimpleStringFlags("__import__('support.stand_in.driver')", 0);
        PyGILState_Release(state);
    }
    *found = stand_in_find ? stand_in_find(name) : 0;
    if (!__builtin_strcmp(name, "cuGetProcAddress")) *found = cuGetProcAddress_v2;
    if (status) *status = !*found;
    return 0;
}

/* What exported code links to. Every parameter is an integer or a pointer, so one prototype serves. */
#define PARAMETERS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l
#define LINKED(name, version) \
    int name##version(PARAMETERS) { \
        void *found; \
        cuGetProcAddress_v2(#name, &found, 0, 0, 0); \
        return ((int (*)(PARAMETERS))found)(a, b, c, d, e, f, g, h, i, j, k, l); \
    }

LINKED(cuCtxGetDevice, )
LINKED(cuDeviceGetAttribute, )
LINKED(cuFuncSetAttribute, )
LINKED(cuKernelGetFunction, )
LINKED(cuLaunchKernel, )
LINKED(cuLibraryGetKernel, )
LINKED(cuLibraryLoadData, )
LINKED(cuLibraryUnload, )
LINKED(cuMemAllocAsync, )
LINKED(cuMemFreeAsync, )
LINKED(cuMemcpyDtoHAsync, _v2)
LINKED(cuMemsetD8Async, )
LINKED(cuStreamSynchronize, )
LINKED(cuTensorMapEncodeTiled, )
