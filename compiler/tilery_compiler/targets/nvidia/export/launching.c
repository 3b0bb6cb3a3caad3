/* Loads kernels, and launches them through the driver. A failure of the driver's is negated. */

#define TRY(call) \
    do { \
        CUresult result = (call); \
        if (result != CUDA_SUCCESS) return -(int)result; \
    } while (0)

/* A size or a stride of a tensor map, in elements: the argument at `place`, or else `value`. */
struct extent {
    int place;
    int64_t value;
};

struct recipe {
    int base;
    CUtensorMapDataType type;
    unsigned element_bytes, rank;
    struct extent sizes[5], strides[4];
    cuuint32_t box[5];
    CUtensorMapSwizzle swizzle;
    CUtensorMapFloatOOBfill fill;
};

struct kernel {
    const char *entry;
    /* In pieces that C's limit on literals allows. The last is NULL. */
    const char *const *ptx;
    unsigned threads, shared_bytes;
    /* The blocks of a program; and those on a multiprocessor, if they are persistent. */
    int cluster, resident;
    int parameter_count, map_count;
    const struct recipe *recipes;
    bool asserts;
    /* Set once. A library belongs to no context, and so serves every device. */
    _Atomic(CUlibrary) *library;
};

struct launch {
    /* NULL if there is nothing to run. */
    const struct kernel *kernel;
    number grid[3];
    number *arguments;
};

/* A launch that nothing is left to refuse. */
struct prepared {
    _Alignas(128) CUtensorMap maps[MOST_MAPS];
    void *parameters[MOST_PARAMETERS];
    CUfunction function;
    int32_t grid[3];
    unsigned blocks[3];
};

static int load(const struct kernel *kernel, CUlibrary *library) {
    if ((*library = atomic_load(kernel->library))) return TILERY_OK;
    size_t length = 0;
    for (const char *const *piece = kernel->ptx; *piece; piece++) length += strlen(*piece);
    char *text = malloc(length + 1), *end = text;
    if (!text) return TILERY_ERROR_MEMORY;
    for (const char *const *piece = kernel->ptx; *piece; end += strlen(*piece++))
        memcpy(end, *piece, strlen(*piece));
    *end = 0;
    CUresult loaded = cuLibraryLoadData(library, text, NULL, NULL, 0, NULL, NULL, 0);
    free(text);
    TRY(loaded);
    CUlibrary first = NULL;
    if (!atomic_compare_exchange_strong(kernel->library, &first, *library)) {
        /* Another thread was quicker. */
        TRY(cuLibraryUnload(*library));
        *library = first;
    }
    return TILERY_OK;
}

static int64_t elements(struct extent extent, const number *arguments) {
    return extent.place < 0 ? extent.value : arguments[extent.place].whole;
}

static int encode(const struct recipe *recipe, const number *arguments, CUtensorMap *map) {
    const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
    cuuint64_t sizes[5] = {0}, strides[4] = {0}, reach = 0;
    for (unsigned axis = 0; axis < recipe->rank; axis++) {
        /* No map can be empty. The kernel then stays outside the array. */
        int64_t size = elements(recipe->sizes[axis], arguments);
        sizes[axis] = size < 1 ? 1 : (cuuint64_t)size;
        cuuint64_t step = recipe->element_bytes;
        if (axis) {
            step *= (cuuint64_t)elements(recipe->strides[axis - 1], arguments);
            strides[axis - 1] = step;
        }
        reach += (sizes[axis] - 1) * step;
    }
    TRY(cuTensorMapEncodeTiled(
        map, recipe->type, recipe->rank, (void *)(uintptr_t)arguments[recipe->base].whole, sizes,
        strides, recipe->box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, recipe->swizzle,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, recipe->fill));
    if (reach >= SMALL_BYTES) return TILERY_OK;
    /* NVIDIA's workaround for a fault in its drivers for Blackwell. */
    CUdevice device;
    int generation;
    TRY(cuCtxGetDevice(&device));
    TRY(cuDeviceGetAttribute(&generation, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    if (IS_BLACKWELL(generation))
        ((unsigned char *)map)[WRONG_BIT / 8] &= (unsigned char)~(1u << WRONG_BIT % 8);
    return TILERY_OK;
}

static int count_blocks(const struct launch *launch, struct prepared *prepared) {
    const struct kernel *kernel = launch->kernel;
    const int64_t limits[3] = {GRID_LIMIT_0 / kernel->cluster, GRID_LIMIT_1, GRID_LIMIT_2};
    int64_t programs = 1;
    for (int axis = 0; axis < 3; axis++) {
        if (launch->grid[axis].whole > limits[axis]) return TILERY_ERROR_RANGE;
        programs *= prepared->grid[axis] = (int32_t)launch->grid[axis].whole;
        prepared->blocks[axis] = kernel->resident ? 1 : (unsigned)prepared->grid[axis];
    }
    if (kernel->resident) {
        if (programs > limits[0]) return TILERY_ERROR_RANGE;
        CUdevice device;
        int count;
        TRY(cuCtxGetDevice(&device));
        TRY(cuDeviceGetAttribute(&count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
        int64_t most = count * kernel->resident / kernel->cluster;
        if (most > 0) prepared->blocks[0] = (unsigned)(programs < most ? programs : most);
    }
    /* The PTX names the size of its clusters. */
    prepared->blocks[0] *= (unsigned)kernel->cluster;
    return TILERY_OK;
}

static int prepare(const struct launch *launch, struct prepared *prepared, CUdeviceptr *report) {
    const struct kernel *kernel = launch->kernel;
    int status = count_blocks(launch, prepared);
    if (status) return status;
    void **parameter = prepared->parameters;
    for (int place = 0; place < kernel->parameter_count; place++) {
        if (!launch->arguments[place].is_defined) return TILERY_ERROR_RANGE;
        *parameter++ = &launch->arguments[place].whole;
    }

    CUlibrary library;
    CUkernel entry;
    if ((status = load(kernel, &library))) return status;
    TRY(cuLibraryGetKernel(&entry, library, kernel->entry));
    TRY(cuKernelGetFunction(&prepared->function, entry));
    if (kernel->shared_bytes > USUAL_SHARED_BYTES) {
        TRY(cuFuncSetAttribute(
            prepared->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            (int)kernel->shared_bytes));
    }
    for (int place = 0; place < kernel->map_count && !status; place++) {
        status = encode(&kernel->recipes[place], launch->arguments, &prepared->maps[place]);
        *parameter++ = &prepared->maps[place];
    }
    for (int axis = 0; axis < 3 && kernel->resident; axis++) *parameter++ = &prepared->grid[axis];
    *parameter = report;
    return status;
}

/* Waits only for a kernel that asserts. */
static int enqueue(
    const struct launch *launch, struct prepared *prepared, CUdeviceptr report, CUstream stream) {
    const struct kernel *kernel = launch->kernel;
    if (kernel->asserts) TRY(cuMemsetD8Async(report, 0, REPORT_BYTES, stream));
    TRY(cuLaunchKernel(
        prepared->function, prepared->blocks[0], prepared->blocks[1], prepared->blocks[2],
        kernel->threads, 1, 1, kernel->shared_bytes, stream, prepared->parameters, NULL));
    if (!kernel->asserts) return TILERY_OK;
    uint32_t failed = 0;
    TRY(cuMemcpyDtoHAsync(&failed, report + FAILURE_OFFSET, sizeof failed, stream));
    TRY(cuStreamSynchronize(stream));
    return failed ? TILERY_ERROR_ASSERTION : TILERY_OK;
}

static int allocate(CUdeviceptr *memory, int64_t bytes, CUstream stream) {
    CUresult allocated = bytes ? cuMemAllocAsync(memory, (size_t)bytes, stream) : CUDA_SUCCESS;
    return allocated == CUDA_ERROR_OUT_OF_MEMORY ? TILERY_ERROR_MEMORY : -(int)allocated;
}

/* Writes nothing until every launch is prepared. Frees `memory`, which starts with any report. */
static int run(const struct launch *launches, int count, CUdeviceptr memory, CUstream stream) {
    struct prepared prepared[MOST_LAUNCHES];
    int status = TILERY_OK;
    for (int n = 0; n < count && !status; n++)
        if (launches[n].kernel) status = prepare(&launches[n], &prepared[n], &memory);
    for (int n = 0; n < count && !status; n++)
        if (launches[n].kernel) status = enqueue(&launches[n], &prepared[n], memory, stream);
    CUresult freed = memory ? cuMemFreeAsync(memory, stream) : CUDA_SUCCESS;
    return status ? status : -(int)freed;
}
