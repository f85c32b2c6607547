"""The FFI handler: it spreads a kernel's tasks over XLA's own thread pool.

The caller and its helpers claim tasks from atomic counters, so the caller never waits for a helper that has
not started. Such a helper may start after the call has returned: it finds no task, and touches only the job
record, which the last thread to leave frees.
"""

import mmap
import sys

import numpy as np

from jaxcnn.kernels.runtime.ffi import (
    API,
    BFLOAT16,
    BUFFER,
    CALL_FRAME,
    COUNT_THREADS,
    CREATE_ERROR,
    DESTROY_ERROR,
    EXTENSION,
    MAJOR_VERSION,
    METADATA,
    METADATA_EXTENSION,
    METADATA_QUERY,
    MINOR_VERSION,
    RESOURCE_EXHAUSTED,
    SCHEDULE,
    WORD,
)
from jaxcnn.kernels.simd.memory import (
    Ints,
    Words,
    address_of,
    at,
    call,
    caller_of,
    fetch_add,
    libc,
    local,
    routine,
)

MOST_BUFFERS = 20
LINE = 64  # bytes in a cache line
HUGE_PAGE = 2**21
ASK_FOR_HUGE_PAGES = mmap.MADV_HUGEPAGE if sys.platform == "linux" else 0

# A call's first operand starts with a header; the kernel's plan follows.
HEADER = np.dtype([("tasks", np.int32), ("scratch", np.int32)])
HEADER_SIZE = HEADER.itemsize
# A job is this record, then the counters below, each on a cache line of its own.
JOB = np.dtype(
    [(name, WORD) for name in ("frame", "kernel", "tasks", "members", "scratch", "workers", "key")]
)
HOLDERS, ARRIVED, DONE, CLAIMED = range(4)  # CLAIMED is one counter for each worker's share of the tasks
WORKSPACE = np.dtype([("memo", WORD), ("arguments", WORD, 3 + MOST_BUFFERS)])
CELL = np.dtype([("value", WORD)])
OUT_OF_MEMORY = np.frombuffer(b"jaxcnn ran out of memory. Use a smaller batch.\0", np.uint8)

calloc, free = libc("calloc", 2), libc("free", 1)
madvise, sched_yield = libc("madvise", 3), libc("sched_yield", 0)
aligned_alloc = libc("aligned_alloc", 2)
get_specific, set_specific = libc("pthread_getspecific", 1), libc("pthread_setspecific", 2)
call_kernel = caller_of(3 + MOST_BUFFERS)  # a C function ignores arguments beyond those that it declares


@routine
def counter(job: int, which: int) -> Words:
    return at(job + (1 + which) * LINE, Words)


@routine
def buffer_at(frame_address: int, index: int) -> int:
    """The address of a call's buffer record: operands come first, then results."""
    frame = at(frame_address, CALL_FRAME)
    if index < frame.args.size:
        return at(frame.args.args, Words)[index]
    return at(frame.rets.rets, Words)[index - frame.args.size]


@routine
def bytes_from(buffer_address: int, first_axis: int) -> int:
    buffer = at(buffer_address, BUFFER)
    size = 2 if buffer.dtype == BFLOAT16 else 4
    for axis in range(first_axis, buffer.rank):
        size *= at(buffer.dims, Words)[axis]
    return size


@routine
def find_member(frame_address: int, member: int, addresses: Words) -> None:
    """Point at one member's part of each buffer. vmap adds leading axes, of size one where it shares."""
    frame = at(frame_address, CALL_FRAME)
    mapped_axes = at(buffer_at(frame_address, 0), BUFFER).rank - 1
    sizes = at(at(buffer_at(frame_address, frame.args.size), BUFFER).dims, Words)
    for index in range(frame.args.size + frame.rets.size):
        record = buffer_at(frame_address, index)
        address, rest = at(record, BUFFER).data, member
        for axis in range(mapped_axes - 1, -1, -1):
            if at(at(record, BUFFER).dims, Words)[axis] > 1:
                address += rest % sizes[axis] * bytes_from(record, axis + 1)
            rest //= sizes[axis]
        addresses[index] = address


@routine
def own_scratch(key: int, size: int) -> int:
    """This thread's scratch memory, or null. It is kept between calls, since fresh pages are slow."""
    memory = get_specific(key)
    if not memory or at(memory, Words)[0] < size:
        free(memory)
        unit = HUGE_PAGE if size >= HUGE_PAGE // 16 else LINE  # small calls should not cost each thread 2 MB
        size = (size + LINE + unit - 1) // unit * unit
        memory = aligned_alloc(unit, size)
        set_specific(key, memory)
        if not memory:
            return 0
        if ASK_FOR_HUGE_PAGES and unit == HUGE_PAGE:
            madvise(memory, size, ASK_FOR_HUGE_PAGES)
        at(memory, Words)[0] = size - LINE
    return memory + LINE


@routine
def run_tasks(job_address: int, scratch: int) -> None:
    """Work through this thread's share of the tasks, then help with the others'."""
    job, space = at(job_address, JOB), local(WORKSPACE)
    memo = address_of(space)
    arguments = at(memo, Words) + 1
    arguments[1], arguments[2] = memo, scratch
    total, member, done = job.tasks * job.members, -1, 0
    arrival = fetch_add(counter(job_address, ARRIVED), 1)
    for turn in range(job.workers):
        share = (arrival + turn) % job.workers
        while True:
            task = total * share // job.workers + fetch_add(counter(job_address, CLAIMED + share), 1)
            if task >= total * (share + 1) // job.workers:
                break
            if task // job.tasks != member:
                member = task // job.tasks
                find_member(job.frame, member, arguments + 3)
                arguments[3] += HEADER_SIZE
                at(memo, Ints)[0] = -1
            arguments[0] = task % job.tasks
            call_kernel(job.kernel, arguments)
            done += 1
    fetch_add(counter(job_address, DONE), done)


@routine
def release(job: int) -> None:
    if fetch_add(counter(job, HOLDERS), -1) == 1:
        free(job)


@routine
def succeeded(api: int, error: int) -> int:
    if error:
        args = local(DESTROY_ERROR)
        args.struct_size, args.error = DESTROY_ERROR_SIZE, error
        call(at(api, API).XLA_FFI_Error_Destroy, (address_of(args),))
    return error == 0


DESTROY_ERROR_SIZE, CREATE_ERROR_SIZE = DESTROY_ERROR.itemsize, CREATE_ERROR.itemsize
SCHEDULE_SIZE, COUNT_THREADS_SIZE = SCHEDULE.itemsize, COUNT_THREADS.itemsize


@routine
def pool_size(frame_address: int) -> int:
    frame, args, threads = at(frame_address, CALL_FRAME), local(COUNT_THREADS), local(CELL)
    args.struct_size, args.ctx, args.num_threads = COUNT_THREADS_SIZE, frame.ctx, address_of(threads)
    error = call(at(frame.api, API).XLA_FFI_ThreadPool_NumThreads, (address_of(args),))
    return max(threads.value, 1) if succeeded(frame.api, error) else 1


@routine
def ask_for_huge_pages(frame_address: int) -> None:
    """XLA maps its temporaries anew on each run, and faulting them in 4 KiB at a time is slow."""
    frame = at(frame_address, CALL_FRAME)
    for index in range(frame.args.size, frame.args.size + frame.rets.size):
        record = buffer_at(frame_address, index)
        start, size = at(record, BUFFER).data, bytes_from(record, 0)
        if size >= HUGE_PAGE // 4:
            first = start // HUGE_PAGE * HUGE_PAGE
            madvise(first, -((first - start - size) // HUGE_PAGE) * HUGE_PAGE, ASK_FOR_HUGE_PAGES)


def help_out(job: int) -> None:
    """What a pool thread runs. If it gets no scratch memory, it leaves the tasks to the others."""
    scratch = own_scratch(at(job, JOB).key, at(job, JOB).scratch)
    if scratch:
        run_tasks(job, scratch)
    release(job)


def handle(frame_address: int, kernel: int, helper: int, cores: int, key: int) -> int:
    """Run `kernel` for an XLA call frame, and return null or an XLA error."""
    frame = at(frame_address, CALL_FRAME)
    if frame.extension_start and at(frame.extension_start, EXTENSION).type == METADATA_EXTENSION:
        metadata = at(at(frame.extension_start, METADATA_QUERY).metadata, METADATA)
        metadata.api_version.major_version = MAJOR_VERSION
        metadata.api_version.minor_version = MINOR_VERSION
        metadata.traits = metadata.state_type_id = 0
        return 0

    plan, result = at(buffer_at(frame_address, 0), BUFFER), buffer_at(frame_address, frame.args.size)
    header, members = at(plan.data, HEADER), 1
    for axis in range(plan.rank - 1):
        members *= at(at(result, BUFFER).dims, Words)[axis]
    workers = max(min(header.tasks * members, pool_size(frame_address), cores), 1)
    job_address, scratch = calloc(1 + CLAIMED + workers, LINE), own_scratch(key, 4 * header.scratch)
    if not (job_address and scratch):
        free(job_address)
        error = local(CREATE_ERROR)
        error.struct_size, error.errc = CREATE_ERROR_SIZE, RESOURCE_EXHAUSTED
        error.message = OUT_OF_MEMORY.ctypes.data
        return call(at(frame.api, API).XLA_FFI_Error_Create, (address_of(error),))

    if ASK_FOR_HUGE_PAGES:
        ask_for_huge_pages(frame_address)
    job = at(job_address, JOB)
    job.frame, job.kernel, job.tasks, job.members = frame_address, kernel, header.tasks, members
    job.scratch, job.workers, job.key = 4 * header.scratch, workers, key
    counter(job_address, HOLDERS)[0] = workers
    request = local(SCHEDULE)
    request.struct_size, request.ctx, request.task, request.data = (
        SCHEDULE_SIZE,
        frame.ctx,
        helper,
        job_address,
    )
    for _ in range(workers - 1):
        if not succeeded(
            frame.api, call(at(frame.api, API).XLA_FFI_ThreadPool_Schedule, (address_of(request),))
        ):
            release(job_address)
    run_tasks(job_address, scratch)
    while fetch_add(counter(job_address, DONE), 0) < job.tasks * members:
        sched_yield()
    release(job_address)
    return 0
