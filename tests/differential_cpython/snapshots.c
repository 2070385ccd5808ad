// A thread that Python does not know of, which takes snapshots for as long as the process lives.
// Without lastgasp it only sleeps, so that every run has the same threads.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// Shared by the processes of one run. It is mapped, since a descriptor would show in the tests.
static struct { _Atomic uint64_t taken, failed; } *counts;
static int (*snapshot)(const char *reason, char *path, size_t size);

static void *take_snapshots(void *unused) {
    for (;;) {
        nanosleep(&(struct timespec){.tv_nsec = 400 * 1000 * 1000}, NULL);
        if (!snapshot) continue;
        if (snapshot("throughout", NULL, 0) < 0) counts->failed++;
        else counts->taken++;
    }
    return unused;
}

// A failure shows as a lack of snapshots. Some tests start interpreters that have reason to fail here.
void start_snapshots(const char *counts_path) {
    int file = open(counts_path, O_RDWR | O_CLOEXEC);
    counts = mmap(NULL, sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (counts != MAP_FAILED) snapshot = dlsym(RTLD_DEFAULT, "lastgasp_snapshot");

    // The tests' signals are meant for Python's own threads.
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&thread, NULL, take_snapshots, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}
