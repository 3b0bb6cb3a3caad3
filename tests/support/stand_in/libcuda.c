/* cuda-python finds every function of the driver through this one. The rest is in driver.py. */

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
