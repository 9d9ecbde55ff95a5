/* The memory of a case, on the host and on the device. */
#include "job.h"

#include <stdlib.h>
#include <string.h>

#include "device.h"

enum { GUARD_BYTES = 1024, ALIGNMENT = 256 };

/* Around an input the guard is NaN, unless AddressSanitizer is there to catch the read itself. */
static int64_t guard_bytes(Role role) {
#ifdef __SANITIZE_ADDRESS__
    if (role != ROLE_OUTPUT)
        return 0;
#endif
    return role == ROLE_HOST || device.bare ? 0 : GUARD_BYTES;
}

Array *job_array(Job *job, const char *name, Role role, tlf_tensor layout, int64_t shift) {
    Array *array = &job->arrays[job->array_count++];
    *array = (Array){.name = name, .role = role, .host = layout};
    array->lead = guard_bytes(role) + shift * dtype_size(layout.dtype);
    array->bytes = array->lead + view_span_bytes(&layout) + guard_bytes(role);
    return array;
}

Array *job_subarray(Job *job, const Array *parent, int dim, int64_t begin, int64_t end) {
    Array *array = &job->arrays[job->array_count++];
    *array = *parent;
    array->parent = parent;
    array->host = view_slice(parent->host, dim, begin, end);
    array->lead += begin * parent->host.strides[dim] * dtype_size(parent->host.dtype);
    return array;
}

void array_spread(Array *array, int64_t stride) {
    tlf_tensor entry = view_select(array->host, 0);
    int64_t bytes = array->lead + view_span_bytes(&entry) + guard_bytes(array->role);
    bytes = round_up(max64(bytes, 1), ALIGNMENT);
    array->host.strides[0] = bytes / dtype_size(entry.dtype);
    array->bytes = bytes * array->host.shape[0];
    array->far_stride = max64(stride, array->host.strides[0]);
}

/* How a buffer lies on the device: in one piece, unless it is spread. */
typedef struct {
    int64_t count, bytes, step;
} Pieces;

static Pieces pieces_of(const Array *array) {
    if (!array->far_stride)
        return (Pieces){1, array->bytes, 0};
    int64_t count = array->host.shape[0];
    return (Pieces){count, array->bytes / count, array->far_stride * dtype_size(array->host.dtype)};
}

static int64_t device_bytes(const Array *array) {
    Pieces pieces = pieces_of(array);
    return (pieces.count - 1) * pieces.step + pieces.bytes;
}

static bool owns_device_memory(const Array *array) {
    return !array->parent && array->role != ROLE_HOST;
}

tlf_tensor array_tensor(const Array *array, int set) {
    if (!array)
        return (tlf_tensor){0};
    tlf_tensor tensor = array->host;
    if (set != HOST_SET) {
        const Array *owner = array->parent ? array->parent : array;
        tensor.data = owner->device + set * owner->set_bytes + array->lead;
        if (array->far_stride)
            tensor.strides[0] = array->far_stride;
    }
    return array->squeezed ? view_select(tensor, 0) : tensor;
}

static void *keep(Job *job, void *memory) {
    return job->allocations[job->allocation_count++] = memory;
}

void *job_allocate(Job *job, int64_t count, size_t size) {
    return keep(job, allocate_zeros((size_t)count, size));
}

Expectation *job_expect(Job *job, const Array *array, int64_t rows, int64_t cols) {
    Expectation *e = &job->expectations[job->expectation_count++];
    *e = (Expectation){.array = array, .rows = rows, .cols = cols, .precision = job->precision};
    e->first = job_allocate(job, rows, sizeof *e->first);
    e->want = job_allocate(job, rows * cols, sizeof *e->want);
    e->tolerance = job_allocate(job, rows * cols, sizeof *e->tolerance);
    return e;
}

int64_t *job_sample_rows(Job *job, int64_t total, double row_cost, int64_t *count) {
    enum { FEWEST = 48 };
    double budget = device.is_gpu ? 3e8 : 1e8;
    *count = min64(total, max64(FEWEST, (int64_t)(budget / fmax(row_cost, 1))));
    int64_t *rows = job_allocate(job, *count, sizeof *rows);
    for (int64_t i = 1; i < *count; i++) {
        int64_t begin = i * total / *count, end = (i + 1) * total / *count;
        rows[i] = i == *count - 1 ? total - 1 : rng_int(&job->rng, begin, end - 1);
    }
    return rows;
}

const char *job_begin(Job *job, const Case *c) {
    *job = (Job){.op = c->op, .params = c->params, .exec = device.exec, .mark = device_mark()};
    job->rng = rng_stream(c->seed, 0);
    job->state = job_allocate(job, 1, c->op->state_size);
    return c->op->describe(job);
}

void job_place(Job *job, int sets) {
    device_release(job->mark);
    job->sets = sets;
    for (Array *array = job->arrays; array < job->arrays + job->array_count; array++) {
        if (!owns_device_memory(array))
            continue;
        int64_t bytes = device_bytes(array);
        array->set_bytes = array->role == ROLE_SOURCE ? 0 : round_up(bytes, ALIGNMENT);
        array->device = device_allocate((size_t)((sets - 1) * array->set_bytes + bytes));
        if (device.bare && array->role == ROLE_SOURCE) /* a query reads it before the upload */
            device_fill(array->device, 0, (size_t)bytes);
    }
}

int64_t job_bytes_per_set(const Job *job) {
    int64_t bytes = 0;
    for (const Array *array = job->arrays; array < job->arrays + job->array_count; array++)
        bytes += owns_device_memory(array) ? device_bytes(array) : 0;
    return bytes;
}

tlf_status job_query(Job *job, const char *variant, tlf_call_info *info) {
    job->exec.variant = variant;
    *info = (tlf_call_info){.struct_size = sizeof *info};
    return job->op->query ? job->op->query(job, info) : TLF_OK;
}

/* Makes NaN of all that an input's fill will not reach: its guards, and any gaps. */
static void poison_surroundings(const Array *array) {
    int64_t span = view_span_bytes(&array->host), end = array->lead + span;
    bool dense = span == view_elements(&array->host) * dtype_size(array->host.dtype);
    memset(array->buffer, NAN_BYTE, (size_t)(dense ? array->lead : end));
    memset(array->buffer + end, NAN_BYTE, (size_t)(array->bytes - end));
}

void job_generate(Job *job) {
    for (Array *array = job->arrays; array < job->arrays + job->array_count; array++) {
        if (array->role == ROLE_DERIVED)
            continue;
        array->buffer =
            array->parent ? array->parent->buffer : keep(job, allocate((size_t)array->bytes));
        array->host.data = array->buffer + array->lead;
        if (!array->parent && array->role != ROLE_OUTPUT)
            poison_surroundings(array);
    }
    if (job->refusal)
        return;
    job->op->fill(job);
    if (!job->op->may_round)
        job->op->expect(job);
}

int job_planned_precision(Job *job) {
    tlf_call_info info;
    bool answers = job->op->may_round && job_query(job, job->exec.variant, &info) == TLF_OK;
    return answers ? info.precision : TLF_EXACT;
}

void job_set_precision(Job *job, int precision) {
    if (!job->op->may_round)
        return;
    job->precision = precision;
    for (int i = 0; i < job->expectation_count; i++)
        if (job->expectations[i].precision == job->precision)
            return;
    job->op->expect(job);
}

static void upload(const Array *array) {
    Pieces pieces = pieces_of(array);
    for (int64_t i = 0; i < pieces.count; i++)
        device_write(array->device + i * pieces.step, array->buffer + i * pieces.bytes,
                     (size_t)pieces.bytes);
}

/* Copies set 0 to the others, doubling the number of copies at each step. */
static void replicate(const Array *array, int sets) {
    for (int done = 1; done < sets; done *= 2) {
        int64_t more = min64(done, sets - done);
        device_copy(array->device + done * array->set_bytes, array->device,
                    (size_t)((more - 1) * array->set_bytes + device_bytes(array)));
    }
}

tlf_status job_upload(Job *job) {
    const Array *end = job->arrays + job->array_count;
    for (const Array *array = job->arrays; array < end; array++) {
        if (array->role == ROLE_DERIVED)
            device_fill(array->device, NAN_BYTE, (size_t)array->bytes);
        else if (owns_device_memory(array) && array->role != ROLE_OUTPUT)
            upload(array);
    }
    tlf_status status = job->op->derive ? job->op->derive(job) : TLF_OK;
    for (const Array *array = job->arrays; array < end; array++) {
        if (!array->parent && (array->role == ROLE_INPUT || array->role == ROLE_DERIVED))
            replicate(array, job->sets);
    }
    device_wait();
    return status;
}

tlf_status job_open(Job *job, size_t workspace_bytes, int64_t workspace_guard) {
    job->open_mark = device_mark();
    tlf_status status = job->op->open ? job->op->open(job) : TLF_OK;
    if (workspace_bytes) {
        char *block = device_allocate(workspace_bytes + 2 * (size_t)workspace_guard);
        job->exec.workspace = block + workspace_guard;
        job->exec.workspace_bytes = workspace_bytes;
        job->workspace_guard = workspace_guard;
    }
    return status;
}

void job_poison(Job *job, int byte) {
    for (const Array *array = job->arrays; array < job->arrays + job->array_count; array++) {
        Pieces pieces = pieces_of(array);
        for (int64_t i = 0; array->role == ROLE_OUTPUT && i < pieces.count; i++)
            device_fill(array->device + i * pieces.step, byte,
                        (size_t)((job->sets - 1) * array->set_bytes + pieces.bytes));
    }
    if (job->exec.workspace)
        device_fill((char *)job->exec.workspace - job->workspace_guard, byte,
                    job->exec.workspace_bytes + 2 * (size_t)job->workspace_guard);
}

void job_download(Job *job, int set) {
    device_wait();
    for (const Array *array = job->arrays; array < job->arrays + job->array_count; array++) {
        Pieces pieces = pieces_of(array);
        for (int64_t i = 0; array->role == ROLE_OUTPUT && i < pieces.count; i++)
            device_read(array->buffer + i * pieces.bytes,
                        array->device + set * array->set_bytes + i * pieces.step,
                        (size_t)pieces.bytes);
    }
}

void job_close(Job *job) {
    device_wait();
    if (job->op->close)
        job->op->close(job);
    device_release(job->open_mark);
    job->exec = device.exec;
}

void job_end(Job *job) {
    device_release(job->mark);
    while (job->allocation_count)
        free(job->allocations[--job->allocation_count]);
}
