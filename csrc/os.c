/* Everything that differs between Linux, Android and macOS. */
#include "os.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#if defined(__GLIBC__)
#include <malloc.h>
#endif
#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#define HUGE_PAGE ((size_t)2 << 20)

#if defined(__APPLE__)

int pt_os_open(const char *path, bool *direct) {
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    *direct = fd >= 0 && fcntl(fd, F_NOCACHE, 1) == 0;
    return fd;
}

void pt_os_drop_pages(int fd, uint64_t offset, uint64_t bytes) {
    (void)fd, (void)offset, (void)bytes; /* macOS has no call for this */
}

#else

int pt_os_open(const char *path, bool *direct) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    /* Some file systems accept the flag and then refuse the read. */
    _Alignas(PT_PAGE) uint8_t page[PT_PAGE];
    *direct = fd >= 0 && pread(fd, page, sizeof page, 0) >= 0;
    if (*direct) return fd;
    if (fd >= 0) close(fd);
    fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM); /* no read-ahead */
    return fd;
}

void pt_os_drop_pages(int fd, uint64_t offset, uint64_t bytes) {
    posix_fadvise(fd, (off_t)offset, (off_t)bytes, POSIX_FADV_DONTNEED);
}

#endif

int pt_os_read(int fd, struct iovec *parts, int count, uint64_t offset, size_t needed) {
    for (const uint64_t end = offset + needed; offset < end;) {
        const ssize_t got = preadv(fd, parts, count, (off_t)offset);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return got < 0 ? errno : EIO;
        offset += (uint64_t)got;
        size_t left = (size_t)got;
        for (; count > 0 && left >= parts->iov_len; parts++, count--) left -= parts->iov_len;
        if (count > 0) {
            parts->iov_base = (uint8_t *)parts->iov_base + left;
            parts->iov_len -= left;
        }
    }
    return 0;
}

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static size_t mapped_bytes(size_t bytes) { return pt_round_up(bytes ? bytes : 1, page_bytes()); }

/* A write that changes nothing. A read first would map the shared page of zeros, and fault twice. */
static void *touch(void *argument) {
    const struct iovec *part = argument;
    for (size_t at = 0; at < part->iov_len; at += PT_PAGE)
        __atomic_fetch_or((volatile uint8_t *)part->iov_base + at, 0, __ATOMIC_RELAXED);
    return NULL;
}

/* Faulting the cache in is a third of start-up, so a large block is shared among threads. */
static void touch_in_parts(uint8_t *memory, size_t bytes) {
    enum { HELPERS = 3 };
    const size_t share = bytes / (HELPERS + 1) / HUGE_PAGE * HUGE_PAGE;
    struct iovec parts[HELPERS];
    pthread_t helpers[HELPERS];
    size_t started = 0;
    for (; started < HELPERS && share; started++) {
        parts[started] = (struct iovec){memory + started * share, share};
        if (pthread_create(&helpers[started], NULL, touch, &parts[started])) break;
    }
    touch(&(struct iovec){memory + started * share, bytes - started * share});
    while (started) pthread_join(helpers[--started], NULL);
}

/* Where huge pages are the system's default, writing a byte would otherwise take a whole one. */
static void advise_huge_pages(uint8_t *memory, size_t bytes, bool wanted) {
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#else
    (void)memory, (void)bytes, (void)wanted;
#endif
}

void *pt_os_reserve(size_t bytes) {
    /* Only aligned ranges get huge pages, so map extra and cut both ends off. The tail stays in
     * small pages: rounding it up would spend the user's budget. */
    bytes = mapped_bytes(bytes);
    uint8_t *raw =
        mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (raw == MAP_FAILED) return NULL;
    const size_t lead = pt_round_up((uintptr_t)raw, HUGE_PAGE) - (uintptr_t)raw;
    uint8_t *memory = raw + lead;
    if (lead) munmap(raw, lead);
    munmap(memory + bytes, HUGE_PAGE - lead);
    advise_huge_pages(memory, bytes, false);
    return memory;
}

void pt_os_commit(uint8_t *part, size_t bytes) {
    if (!bytes) return;
    const size_t lead = (uintptr_t)part % page_bytes();
    bytes = mapped_bytes(lead + bytes);
    advise_huge_pages(part - lead, bytes, true);
    touch_in_parts(part - lead, bytes);
}

void pt_os_release(uint8_t *part, size_t bytes) {
    const size_t lead = pt_round_up((uintptr_t)part, page_bytes()) - (uintptr_t)part;
    const size_t whole = (bytes - pt_min(lead, bytes)) / page_bytes() * page_bytes();
    if (!whole) return;
    advise_huge_pages(part + lead, whole, false);
#if defined(__APPLE__) /* its advice only marks the pages */
    mmap(part + lead, whole, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0);
#else
    madvise(part + lead, whole, MADV_DONTNEED);
#endif
}

void *pt_os_map(size_t bytes) {
    uint8_t *memory = pt_os_reserve(bytes);
    if (memory) pt_os_commit(memory, bytes);
    return memory;
}

void pt_os_unmap(void *memory, size_t bytes) {
    if (memory) munmap(memory, mapped_bytes(bytes));
}

void pt_os_trim(void) {
#if defined(__GLIBC__)
    malloc_trim(0);
#endif
}

uint64_t pt_os_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

void pt_os_relax(unsigned spins) {
    /* Reader threads share the cores with us, and must not wait behind a spinning thread. */
    if (spins % 64 == 63) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void pt_os_confine(pthread_t thread, const int32_t *processors, size_t count) {
#if defined(__APPLE__)
    (void)thread, (void)processors, (void)count; /* macOS places threads by itself */
#else
    cpu_set_t set;
    CPU_ZERO(&set);
    for (size_t i = 0; i < count; i++) CPU_SET((size_t)processors[i], &set);
#if defined(__ANDROID__)
    sched_setaffinity(pthread_gettid_np(thread), sizeof set, &set);
#else
    pthread_setaffinity_np(thread, sizeof set, &set);
#endif
#endif
}

#if defined(__aarch64__) && defined(__APPLE__)

static bool has_feature(const char *name) {
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname(name, &present, &size, NULL, 0) == 0 && present;
}

bool pt_os_has_neon_dot(void) { return has_feature("hw.optional.arm.FEAT_DotProd"); }

bool pt_os_has_neon_i8mm(void) { return has_feature("hw.optional.arm.FEAT_I8MM"); }

#elif defined(__aarch64__)

bool pt_os_has_neon_dot(void) { return getauxval(AT_HWCAP) & (1ul << 20); /* HWCAP_ASIMDDP */ }

bool pt_os_has_neon_i8mm(void) { return getauxval(AT_HWCAP2) & (1ul << 13); /* HWCAP2_I8MM */ }

#endif

bool pt_os_has_crc32c(void) {
#if defined(__x86_64__)
    return __builtin_cpu_supports("sse4.2");
#elif defined(__aarch64__) && defined(__APPLE__)
    return true;
#elif defined(__aarch64__)
    return getauxval(AT_HWCAP) & (1ul << 7); /* HWCAP_CRC32 */
#else
    return false;
#endif
}
