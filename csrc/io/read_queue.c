#include "io/read_queue.h"

#include "os.h"

/* Android kills an app for a system call that is not on its list, so it does without. */
#if defined(__linux__) && !defined(__ANDROID__)

#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

pt_read_queue pt_read_queue_open(void) {
    aio_context_t context = 0;
    return syscall(SYS_io_setup, (long)PT_QUEUE_DEPTH, &context) ? 0 : context;
}

void pt_read_queue_close(pt_read_queue queue) {
    if (queue) syscall(SYS_io_destroy, queue);
}

static void read_together(pt_read_queue queue, const pt_read_request *requests, size_t count, bool *done) {
    struct iocb blocks[PT_QUEUE_DEPTH], *pointers[PT_QUEUE_DEPTH];
    for (size_t i = 0; i < count; i++) {
        blocks[i] = (struct iocb){.aio_data = i, .aio_lio_opcode = IOCB_CMD_PREAD, .aio_fildes = (uint32_t)requests[i].fd,
                                  .aio_buf = (uintptr_t)requests[i].to, .aio_nbytes = requests[i].bytes,
                                  .aio_offset = (int64_t)requests[i].offset};
        pointers[i] = &blocks[i];
    }
    /* With these arguments, only a signal makes the wait fail. */
    for (long under_way = syscall(SYS_io_submit, queue, (long)count, pointers); under_way > 0;) {
        struct io_event events[PT_QUEUE_DEPTH];
        const long ended = syscall(SYS_io_getevents, queue, under_way, under_way, events, NULL);
        for (long i = 0; i < ended; i++, under_way--)
            done[events[i].data] = events[i].res >= (int64_t)requests[events[i].data].needed;
    }
}

#else

pt_read_queue pt_read_queue_open(void) { return 0; }

void pt_read_queue_close(pt_read_queue queue) { (void)queue; }

static void read_together(pt_read_queue queue, const pt_read_request *requests, size_t count, bool *done) {
    (void)queue, (void)requests, (void)count, (void)done;
}

#endif

/* A read that was refused, failed or fell short is made again alone, which also finds its error. */
int pt_read_queue_run(pt_read_queue queue, const pt_read_request *requests, size_t count) {
    bool done[PT_QUEUE_DEPTH] = {false};
    if (queue && count > 1) read_together(queue, requests, count, done);
    int error = 0;
    for (size_t i = 0; i < count && !error; i++) {
        const pt_read_request *one = &requests[i];
        if (!done[i]) error = pt_os_read(one->fd, &(struct iovec){one->to, one->bytes}, 1, one->offset, one->needed);
    }
    return error;
}
