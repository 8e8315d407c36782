/* Several reads in one system call, where the system has that. One thread owns a queue. */
#ifndef PT_READ_QUEUE_H
#define PT_READ_QUEUE_H

#include "pinfer.h"

enum { PT_QUEUE_DEPTH = 3 };

/* With 0, reads are made one after the other. */
typedef unsigned long pt_read_queue;

typedef struct {
    int fd;
    uint8_t *to;
    uint64_t offset;
    size_t bytes, needed; /* the file may end after the needed ones */
} pt_read_request;

pt_read_queue pt_read_queue_open(void);
void pt_read_queue_close(pt_read_queue queue);
/* Makes up to PT_QUEUE_DEPTH reads, and returns once all have ended, as pt_os_read does. */
int pt_read_queue_run(pt_read_queue queue, const pt_read_request *requests, size_t count);

#endif
